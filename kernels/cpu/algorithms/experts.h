// Mixtures of experts: choose some for each token, multiply by their matrices, and weigh the results.
#pragma once
#include "linear.h"
#include "rowwise.h"

// The best experts come first; of two equal logits, the lower number.
ROWWISE(route, Route) {
  const int64_t experts = op->logits.width, chosen = op->choice.width / 2;
  const float *logits = row_of(op->logits, token);
  float *numbers = row_of(op->choice, token), *weights = numbers + chosen;
  int64_t filled = 0;
  for (int64_t expert = 0; expert < experts; expert++) {
    if (filled == chosen && !(logits[expert] > weights[chosen - 1]))
      continue;
    int64_t slot = filled < chosen ? filled++ : chosen - 1;
    for (; slot > 0 && logits[expert] > weights[slot - 1]; slot--) {
      weights[slot] = weights[slot - 1];
      numbers[slot] = numbers[slot - 1];
    }
    weights[slot] = logits[expert];
    numbers[slot] = (float)expert;
  }
  const float top = weights[0], *candidates = op->normalize ? weights : logits;
  float total = 0;
  for (int64_t i = 0; i < (op->normalize ? chosen : experts); i++)
    total += expf(candidates[i] - top);
  for (int64_t slot = 0; slot < chosen; slot++)
    weights[slot] = expf(weights[slot] - top) / total;
}

INLINE int64_t chosen_expert(const ExpertLinear *op, int64_t token, int64_t slot) {
  float number = row_of(op->choice, token)[slot];
  return number >= 0 && number < (float)op->experts ? (int64_t)number : 0;
}

// Sorts the tokens by expert, so that each expert's matrix is read once.
KERNEL bool expert_linear(Runtime *runtime, const void *record) {
  const ExpertLinear *op = record;
  const int64_t chosen = op->choice.width / 2, rows = op->matrix.rows / op->experts, slots = runtime->count * chosen;
  Inputs inputs;
  size_t bytes = (size_t)op->experts * sizeof(Product) + (size_t)slots * sizeof(Pair);
  Product *products = prepare_inputs(runtime, &inputs, &op->matrix, op->x, bytes);
  if (!products)
    return false;
  for (int64_t expert = 0; expert < op->experts; expert++)
    products[expert] = (Product){.matrix = &op->matrix, .base = expert * rows, .rows = rows};
  for (int64_t i = 0; i < slots; i++)
    products[chosen_expert(op, i / chosen, i % chosen)].count++;

  Pair *end = (Pair *)(products + op->experts);
  for (int64_t expert = 0; expert < op->experts; expert++)
    products[expert].pairs = end += products[expert].count;
  for (int64_t i = 0; i < slots; i++) {
    int64_t token = i / chosen, slot = i % chosen;
    Pair *pair = (Pair *)--products[chosen_expert(op, token, slot)].pairs;
    *pair = (Pair){input_of(&inputs, inputs.pieces == 1 ? token : i), row_of(op->out, token) + slot * rows};
  }

  int64_t used = 0;
  for (int64_t expert = 0; expert < op->experts; expert++)
    if (products[expert].count)
      products[used++] = products[expert];
  multiply_all(runtime, products, used);
  return true;
}

ROWWISE(combine, Combine) {
  const int64_t chosen = op->choice.width / 2, width = op->out.width;
  const float *x = row_of(op->x, token), *weights = row_of(op->choice, token) + chosen;
  for (int64_t i = 0; i < width; i += LANES) {
    vf sum = {0};
    for (int64_t slot = 0; slot < chosen; slot++)
      sum = vf_fma(vf_load_some(x + slot * width + i, width - i), vf_splat(weights[slot]), sum);
    vf_store_some(row_of(op->out, token) + i, sum, width - i);
  }
}
