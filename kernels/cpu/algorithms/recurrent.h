// The layers that carry a state from token to token. Threads share out channels, heads and chunks, never tokens.
//
// A prompt goes through in runs of tokens, while a narrow tile of the state stays in the L1 cache. Each cell sees the
// same arithmetic as in decoding. The parallel form of these recurrences would round otherwise, for as many products.
#pragma once
#include "vector.h"

// The slot that gets the state from before this row, or NULL.
INLINE float *draft_state(const MemoryPool *states, const Chunk *chunk, int64_t row) {
  const int64_t draft = row - (chunk->first_row + chunk->tokens - chunk->drafts);
  return draft >= 0 ? (float *)states->blocks[chunk->draft_slots[draft]] : NULL;
}

enum { CONVOLVED_CHANNELS = 256 };

// `history` holds the last tap_count - 1 inputs, oldest first.
INLINE void convolve_row(const Convolve *op, float *history, float *saved, int64_t row, int64_t at, int64_t left) {
  const int64_t width = op->x.width, last = op->tap_count - 1;
  vf x = vf_load_some(row_of(op->x, row) + at, left), sum = {0};
  for (int64_t tap = 0; tap <= last; tap++) {
    vf input = tap < last ? vf_load_some(history + tap * width + at, left) : x;
    sum = vf_fma(input, vf_load_some(row_of(op->taps, tap) + at, left), sum);
    if (saved && tap < last)
      vf_store_some(saved + tap * width + at, input, left);
    if (tap > 0)
      vf_store_some(history + (tap - 1) * width + at, input, left);
  }
  sum += vf_load_some(op->bias + at, left);
  vf_store_some(row_of(op->out, row) + at, vf_activate(sum, op->activation), left);
}

KERNEL void convolve_channels(const void *record, const Runtime *runtime, int64_t index) {
  const Convolve op = *(const Convolve *)record;
  const int64_t end = MIN((index + 1) * CONVOLVED_CHANNELS, op.x.width);
  for (const Chunk *chunk = runtime->chunks; chunk < runtime->chunks + runtime->chunk_count; chunk++) {
    float *history = (float *)op.history->blocks[chunk->state_slot];
    for (int64_t row = chunk->first_row; row < chunk->first_row + chunk->tokens; row++) {
      float *saved = draft_state(op.history, chunk, row);
      int64_t at = index * CONVOLVED_CHANNELS;
      for (; at + LANES <= end && !saved; at += LANES)
        convolve_row(&op, history, NULL, row, at, LANES);
      for (; at < end; at += LANES)
        convolve_row(&op, history, saved, row, at, end - at);
    }
  }
}

KERNEL bool convolve(Runtime *runtime, const void *record) {
  const Convolve *op = record;
  int64_t work = runtime->count * op->tap_count * CONVOLVED_CHANNELS;
  return for_each(runtime, DIVIDE_UP(op->x.width, CONVOLVED_CHANNELS), work, convolve_channels, record);
}

// The columns of a head's state are independent, so a tile is a few vectors of them, in every row.
enum { STATE_VECTORS = LANES == 4 ? 4 : 2, TILE_COLUMNS = STATE_VECTORS * LANES, RUN_TOKENS = 72 };
typedef vf TileRow[STATE_VECTORS];

// A run of one chunk's rows, and the columns of one head that go through it.
typedef struct {
  const MemoryPool *states;
  const Chunk *chunk;
  int64_t first_row, end_row;
  int64_t head, height, width, column;
} StateRun;

INLINE float *tile_in(const StateRun *run, float *state) {
  return state + run->head * run->height * run->width + run->column;
}

INLINE float *own_state(const StateRun *run) { return (float *)run->states->blocks[run->chunk->state_slot]; }

INLINE void load_columns(const StateRun *run, TileRow to, const float *from) {
  UNROLL for (int v = 0; v < STATE_VECTORS; v++)
    to[v] = vf_load_some(from + v * LANES, run->width - run->column - v * LANES);
}

INLINE void store_columns(const StateRun *run, float *to, const TileRow from) {
  UNROLL for (int v = 0; v < STATE_VECTORS; v++)
    vf_store_some(to + v * LANES, from[v], run->width - run->column - v * LANES);
}

// Meanwhile the next head's state is fetched, a share with each tile.
KERNEL void load_tile(const StateRun *run, TileRow *tile) {
  const float *from = tile_in(run, own_state(run));
  const float *ahead = from - run->column + (run->width + run->column) * run->height;
  for (int64_t row = 0; row < run->height; row++) {
    UNROLL for (int at = 0; at < TILE_COLUMNS; at += PANEL) __builtin_prefetch(ahead + row * TILE_COLUMNS + at, 0, 2);
    load_columns(run, tile[row], from + row * run->width);
  }
}

KERNEL void store_tile(const StateRun *run, TileRow *tile, float *state) {
  for (int64_t row = 0; state && row < run->height; row++)
    store_columns(run, tile_in(run, state) + row * run->width, tile[row]);
}

// Neighbouring tasks are one head of different chunks, so that each thread gets its share of a long chunk.
INLINE StateRun first_run(const Runtime *runtime, const MemoryPool *states, int64_t task, int64_t height,
                          int64_t width) {
  const Chunk *chunk = runtime->chunks + task % runtime->chunk_count;
  return (StateRun){states, chunk, chunk->first_row, chunk->first_row, task / runtime->chunk_count, height, width, 0};
}

INLINE bool next_run(StateRun *run) {
  run->first_row = run->end_row;
  run->end_row = MIN(run->first_row + RUN_TOKENS, run->chunk->first_row + run->chunk->tokens);
  return run->first_row < run->end_row;
}

typedef struct {
  const float *query, *key;
  float query_scale, key_scale, decay, beta;
} DeltaToken;

// One pass over the tile writes a token's change, reads its result, and recalls what the next token's key finds.
KERNEL void delta_tile(const DeltaRule *op, const StateRun *run, const DeltaToken *token) {
  const int64_t height = run->height, at = run->head * run->width + run->column;
  TileRow tile[height], recalled = {{0}};
  load_tile(run, tile);
  for (int64_t k = 0; k < height; k++)
    UNROLL for (int v = 0; v < STATE_VECTORS; v++)
      recalled[v] = vf_fma(tile[k][v], vf_splat(token->key[k]), recalled[v]);
  for (int64_t row = run->first_row; row < run->end_row; row++, token++) {
    store_tile(run, tile, draft_state(run->states, run->chunk, row));
    const float *query = token->query, *key = token->key, *next_key = token[row + 1 < run->end_row].key;
    const vf decay = vf_splat(token->decay);
    TileRow change, read = {{0}};
    load_columns(run, change, row_of(op->values, row) + at);
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
      change[v] = (change[v] - recalled[v] * (token->decay * token->key_scale)) * (token->beta * token->key_scale);
      recalled[v] = (vf){0};
    }
    for (int64_t k = 0; k < height; k++) {
      const vf key_k = vf_splat(key[k]), query_k = vf_splat(query[k]), next_key_k = vf_splat(next_key[k]);
      UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
        const vf updated = tile[k][v] = vf_fma(change[v], key_k, tile[k][v] * decay);
        read[v] = vf_fma(updated, query_k, read[v]);
        recalled[v] = vf_fma(updated, next_key_k, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) read[v] *= token->query_scale;
    store_columns(run, row_of(op->out, row) + at, read);
  }
  store_tile(run, tile, own_state(run));
}

KERNEL void delta_head(const void *record, const Runtime *runtime, int64_t task) {
  const DeltaRule *op = record;
  const int64_t heads = op->decay.width, key_size = op->keys.width / op->key_heads;
  StateRun run = first_run(runtime, op->state, task, key_size, op->values.width / heads);
  const int64_t head = run.head, key_at = head / (heads / op->key_heads) * key_size;
  while (next_run(&run)) {
    DeltaToken tokens[RUN_TOKENS];
    for (int64_t row = run.first_row; row < run.end_row; row++) {
      const float *query = row_of(op->queries, row) + key_at, *key = row_of(op->keys, row) + key_at;
      tokens[row - run.first_row] = (DeltaToken){
          .query = query,
          .key = key,
          .query_scale = 1.0f / sqrtf((sum_of_squares(query, key_size) + 1e-6f) * (float)key_size),
          .key_scale = 1.0f / sqrtf(sum_of_squares(key, key_size) + 1e-6f),
          .decay = expf(op->rate[head] * softplus(row_of(op->decay, row)[head] + op->decay_bias[head])),
          .beta = sigmoid(row_of(op->beta_logits, row)[head]),
      };
    }
    for (run.column = 0; run.column < run.width; run.column += TILE_COLUMNS)
      delta_tile(op, &run, tokens);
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
  float step, decay;
} ScanToken;

KERNEL void scan_tile(const SelectiveScan *op, const StateRun *run, const ScanToken *token) {
  const int64_t height = run->height, at = run->head * run->width + run->column;
  TileRow tile[height];
  load_tile(run, tile);
  for (int64_t row = run->first_row; row < run->end_row; row++, token++) {
    store_tile(run, tile, draft_state(run->states, run->chunk, row));
    const float *b = token->b, *c = token->c;
    const vf decay = vf_splat(token->decay);
    TileRow input, read;
    load_columns(run, input, row_of(op->x, row) + at);
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
      read[v] = input[v] * op->skip[run->head];
      input[v] *= token->step;
    }
    for (int64_t n = 0; n < height; n++) {
      const vf b_n = vf_splat(b[n]), c_n = vf_splat(c[n]);
      UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
        const vf updated = tile[n][v] = vf_fma(input[v], b_n, tile[n][v] * decay);
        read[v] = vf_fma(updated, c_n, read[v]);
      }
    }
    store_columns(run, row_of(op->out, row) + at, read);
  }
  store_tile(run, tile, own_state(run));
}

KERNEL void scan_head(const void *record, const Runtime *runtime, int64_t task) {
  const SelectiveScan *op = record;
  const int64_t heads = op->time_step.width, state_size = op->b.width / op->groups;
  StateRun run = first_run(runtime, op->state, task, state_size, op->x.width / heads);
  const int64_t head = run.head, group_at = head / (heads / op->groups) * state_size;
  while (next_run(&run)) {
    ScanToken tokens[RUN_TOKENS];
    for (int64_t row = run.first_row; row < run.end_row; row++) {
      const float step = softplus(row_of(op->time_step, row)[head] + op->step_bias[head]);
      tokens[row - run.first_row] =
          (ScanToken){row_of(op->b, row) + group_at, row_of(op->c, row) + group_at, step, expf(op->rate[head] * step)};
    }
    for (run.column = 0; run.column < run.width; run.column += TILE_COLUMNS)
      scan_tile(op, &run, tokens);
  }
}

KERNEL bool selective_scan(Runtime *runtime, const void *record) {
  const SelectiveScan *op = record;
  int64_t cells = op->b.width / op->groups * op->x.width / op->time_step.width;
  int64_t work = runtime->count * cells / runtime->chunk_count;
  return for_each(runtime, op->time_step.width * runtime->chunk_count, work, scan_head, record);
}
