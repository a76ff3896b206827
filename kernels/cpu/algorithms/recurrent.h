// The layers that carry a state from token to token. Threads share out channels, heads and chunks, never tokens.
#pragma once
#include "vector.h"

// `history` holds the last tap_count - 1 inputs, oldest first.
INLINE void convolve_chunk(const Convolve *op, const Chunk *chunk, int64_t at) {
  const Rows history = {(float *)op->history->blocks[chunk->state_slot], op->x.width, op->x.width};
  const int64_t left = op->x.width - at, last = op->tap_count - 1;
  for (int64_t token = chunk->first_row; token < chunk->first_row + chunk->tokens; token++) {
    vf x = vf_load_some(row_of(op->x, token) + at, left), sum = {0};
    for (int64_t tap = 0; tap <= last; tap++) {
      vf input = tap < last ? vf_load_some(row_of(history, tap) + at, left) : x;
      sum = vf_fma(input, vf_load_some(row_of(op->taps, tap) + at, left), sum);
      if (tap > 0)
        vf_store_some(row_of(history, tap - 1) + at, input, left);
    }
    sum += vf_load_some(op->bias + at, left);
    vf_store_some(row_of(op->out, token) + at, vf_activate(sum, op->activation), left);
  }
}

KERNEL void convolve_channels(const void *record, const Runtime *runtime, int64_t index) {
  for (int64_t c = 0; c < runtime->chunk_count; c++)
    convolve_chunk(record, runtime->chunks + c, index * LANES);
}

KERNEL bool convolve(Runtime *runtime, const void *record) {
  const Convolve *op = record;
  int64_t work = runtime->count * op->tap_count * LANES;
  return for_each(runtime, DIVIDE_UP(op->x.width, LANES), work, convolve_channels, record);
}

// Columns of a head's state are independent, so a few vectors of them go through the whole update at once.
enum { STATE_VECTORS = 4 };

typedef struct {
  const float *query, *key;
  float query_scale, key_scale, decay, beta;
  int64_t key_size, value_size;
} DeltaToken;

INLINE void delta_columns(const DeltaToken *token, float *state, const float *value, float *out, int64_t left) {
  vf change[STATE_VECTORS] = {{0}}, read[STATE_VECTORS] = {{0}};
  for (int64_t k = 0; k < token->key_size; k++)
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
      vf old = vf_load_some(state + k * token->value_size + v * LANES, left - v * LANES);
      change[v] = vf_fma(old, vf_splat(token->key[k]), change[v]);
    }
  UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
    vf recalled = change[v] * (token->decay * token->key_scale);
    change[v] = (vf_load_some(value + v * LANES, left - v * LANES) - recalled) * (token->beta * token->key_scale);
  }
  for (int64_t k = 0; k < token->key_size; k++)
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
      float *cell = state + k * token->value_size + v * LANES;
      vf updated = vf_fma(change[v], vf_splat(token->key[k]), vf_load_some(cell, left - v * LANES) * token->decay);
      vf_store_some(cell, updated, left - v * LANES);
      read[v] = vf_fma(updated, vf_splat(token->query[k]), read[v]);
    }
  UNROLL for (int v = 0; v < STATE_VECTORS; v++)
      vf_store_some(out + v * LANES, read[v] * token->query_scale, left - v * LANES);
}

// Neighbouring tasks are one head of different chunks, so that each thread gets its share of a long chunk.
KERNEL void delta_head(const void *record, const Runtime *runtime, int64_t task) {
  const DeltaRule *op = record;
  const Chunk *chunk = runtime->chunks + task % runtime->chunk_count;
  const int64_t head = task / runtime->chunk_count;
  const int64_t heads = op->decay.width, key_size = op->keys.width / op->key_heads, size = op->values.width / heads;
  const int64_t key_at = head / (heads / op->key_heads) * key_size;
  float *state = (float *)op->state->blocks[chunk->state_slot] + head * key_size * size;
  for (int64_t t = chunk->first_row; t < chunk->first_row + chunk->tokens; t++) {
    const float *query = row_of(op->queries, t) + key_at, *key = row_of(op->keys, t) + key_at;
    float step = row_of(op->decay, t)[head] + op->decay_bias[head];
    DeltaToken token = {
        .query = query,
        .key = key,
        .query_scale = 1.0f / sqrtf((sum_of_squares(query, key_size) + 1e-6f) * (float)key_size),
        .key_scale = 1.0f / sqrtf(sum_of_squares(key, key_size) + 1e-6f),
        .decay = expf(op->rate[head] * softplus(step)),
        .beta = sigmoid(row_of(op->beta_logits, t)[head]),
        .key_size = key_size,
        .value_size = size,
    };
    const float *value = row_of(op->values, t) + head * size;
    float *out = row_of(op->out, t) + head * size;
    int64_t at = 0;
    for (; at + STATE_VECTORS * LANES <= size; at += STATE_VECTORS * LANES)
      delta_columns(&token, state + at, value + at, out + at, STATE_VECTORS * LANES);
    if (at < size)
      delta_columns(&token, state + at, value + at, out + at, size - at);
  }
}

KERNEL bool delta_rule(Runtime *runtime, const void *record) {
  const DeltaRule *op = record;
  int64_t cells = op->keys.width / op->key_heads * op->values.width / op->decay.width;
  int64_t work = runtime->count * cells / runtime->chunk_count;
  return for_each(runtime, op->decay.width * runtime->chunk_count, work, delta_head, record);
}

typedef struct {
  const float *b, *c;
  float step, decay, skip;
  int64_t state_size, head_size;
} ScanToken;

INLINE void scan_columns(const ScanToken *token, float *state, const float *x, float *out, int64_t left) {
  vf input[STATE_VECTORS], read[STATE_VECTORS];
  UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
    vf value = vf_load_some(x + v * LANES, left - v * LANES);
    input[v] = value * token->step;
    read[v] = value * token->skip;
  }
  const vf decay = vf_splat(token->decay);
  for (int64_t n = 0; n < token->state_size; n++, state += token->head_size) {
    const vf b = vf_splat(token->b[n]), c = vf_splat(token->c[n]);
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
      vf updated = vf_fma(input[v], b, vf_load_some(state + v * LANES, left - v * LANES) * decay);
      vf_store_some(state + v * LANES, updated, left - v * LANES);
      read[v] = vf_fma(updated, c, read[v]);
    }
  }
  UNROLL for (int v = 0; v < STATE_VECTORS; v++) vf_store_some(out + v * LANES, read[v], left - v * LANES);
}

KERNEL void scan_head(const void *record, const Runtime *runtime, int64_t task) {
  const SelectiveScan *op = record;
  const Chunk *chunk = runtime->chunks + task % runtime->chunk_count;
  const int64_t head = task / runtime->chunk_count, heads = op->time_step.width;
  const int64_t state_size = op->b.width / op->groups, size = op->x.width / heads;
  const int64_t group_at = head / (heads / op->groups) * state_size;
  float *state = (float *)op->state->blocks[chunk->state_slot] + head * state_size * size;
  for (int64_t t = chunk->first_row; t < chunk->first_row + chunk->tokens; t++) {
    const float step = softplus(row_of(op->time_step, t)[head] + op->step_bias[head]);
    const ScanToken token = {
        .b = row_of(op->b, t) + group_at,
        .c = row_of(op->c, t) + group_at,
        .step = step,
        .decay = expf(op->rate[head] * step),
        .skip = op->skip[head],
        .state_size = state_size,
        .head_size = size,
    };
    const float *x = row_of(op->x, t) + head * size;
    float *out = row_of(op->out, t) + head * size;
    int64_t at = 0;
    for (; at + STATE_VECTORS * LANES <= size; at += STATE_VECTORS * LANES)
      scan_columns(&token, state + at, x + at, out + at, STATE_VECTORS * LANES);
    if (at < size)
      scan_columns(&token, state + at, x + at, out + at, size - at);
  }
}

KERNEL bool selective_scan(Runtime *runtime, const void *record) {
  const SelectiveScan *op = record;
  int64_t cells = op->b.width / op->groups * op->x.width / op->time_step.width;
  int64_t work = runtime->count * cells / runtime->chunk_count;
  return for_each(runtime, op->time_step.width * runtime->chunk_count, work, scan_head, record);
}
