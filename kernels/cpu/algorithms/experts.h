// Mixtures of experts: choose some for each token, multiply by their matrices, and weigh the results.
#pragma once
#include "linear.h"
#include "rowwise.h"

// The best experts come first; of two equal scores, the lower number. `weights` gets their scores.
INLINE void rank_experts(const Route *op, const float *logits, float *numbers, float *weights, int64_t chosen) {
  int64_t filled = 0;
  for (int64_t expert = 0; expert < op->logits.width; expert++) {
    const float score = op->sigmoid_bias ? sigmoid(logits[expert]) + op->sigmoid_bias[expert] : logits[expert];
    if (filled == chosen && !(score > weights[chosen - 1]))
      continue;
    int64_t slot = filled < chosen ? filled++ : chosen - 1;
    for (; slot > 0 && score > weights[slot - 1]; slot--) {
      weights[slot] = weights[slot - 1];
      numbers[slot] = numbers[slot - 1];
    }
    weights[slot] = score;
    numbers[slot] = (float)expert;
  }
}

ROWWISE(route, Route) {
  const int64_t chosen = op->choice.width / 2;
  const float *logits = row_of(op->logits, token);
  float *numbers = row_of(op->choice, token), *weights = numbers + chosen;
  rank_experts(op, logits, numbers, weights, chosen);
  const float top = weights[0];
  float total = 0;
  for (int64_t slot = 0; slot < chosen; slot++) {
    weights[slot] = op->sigmoid_bias ? sigmoid(logits[(int64_t)numbers[slot]]) : expf(weights[slot] - top);
    total += weights[slot];
  }
  if (!op->normalize && op->sigmoid_bias)
    return;
  if (!op->normalize) {
    total = 0;
    for (int64_t expert = 0; expert < op->logits.width; expert++)
      total += expf(logits[expert] - top);
  }
  for (int64_t slot = 0; slot < chosen; slot++)
    weights[slot] /= total + 1e-20f;
}

// Sorts the tokens by expert, so that each expert's matrix is read once.
KERNEL bool expert_linear(Runtime *runtime, const void *record) {
  const ExpertLinear *op = record;
  const int64_t chosen = op->choice.width / 2, rows = op->matrix.rows / op->experts, slots = runtime->count * chosen;
  Inputs inputs = {.matrix = &op->matrix, .x = op->x, .experts = op};
  size_t bytes = (size_t)op->experts * sizeof(Product) + (size_t)slots * sizeof(Pair);
  Product *products = prepare_inputs(runtime, &inputs, bytes);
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

ROWWISE(add_expert_bias, ExpertBias) {
  const int64_t chosen = op->choice.width / 2, width = op->out.width / chosen;
  for (int64_t slot = 0; slot < chosen; slot++) {
    const float *bias = op->bias + expert_number(row_of(op->choice, token)[slot], op->experts) * width;
    float *out = row_of(op->out, token) + slot * width;
    for (int64_t i = 0; i < width; i += LANES)
      vf_store_some(out + i, vf_load_some(out + i, width - i) + vf_load_some(bias + i, width - i), width - i);
  }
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
