// Rounds some columns of a matrix to a symmetric affine layout. `kernels/reference/gptq.py` explains the method.
#pragma once
#include "dense.h"
#include "hadamard.h"
#include "unpack.h"

enum {
  FIT_ROWS = 2 * PANEL,
  FIT_VECTORS = FIT_ROWS / LANES,
  MAX_GROUP = 64,
  TRIALS_AT_ONCE = 8, // Each is a long chain of dependent operations, so several run side by side.
};

typedef float FitPanels[FIT_ROWS / PANEL][MAX_FIT_COLUMNS][PANEL];

INLINE float *cell_of(FitPanels panels, int vector, int64_t column) {
  return panels[vector / PANEL_VECTORS][column] + vector % PANEL_VECTORS * LANES;
}

// What lies beyond the matrix counts as zeros.
INLINE void load_weights(const FitColumns *op, int64_t first_row, FitPanels weights) {
  const int64_t bytes = format_bytes(op->format), present = MIN(op->size, op->columns - op->first);
  for (int64_t row = 0; row < FIT_ROWS; row++) {
    _Alignas(CACHE_LINE) uint8_t stored[MAX_FIT_COLUMNS * sizeof(float)];
    _Alignas(CACHE_LINE) float values[MAX_FIT_COLUMNS];
    memset(stored, 0, (size_t)(op->size * bytes));
    if (first_row + row < op->rows)
      memcpy(stored, op->weights + ((first_row + row) * op->columns + op->first) * bytes, (size_t)(present * bytes));
    for (int64_t column = 0; column < op->size; column += LANES)
      vf_store(values + column, vf_load_as(op->format, stored + column * bytes));
    if (op->rotation)
      hadamard(values, values, op->size, op->rotation);
    for (int64_t column = 0; column < op->size; column++)
      weights[row / PANEL][column][row % PANEL] = values[column];
  }
}

// One group of LANES rows, rounded with one scale for each row.
typedef struct {
  vf scale, cost;
  vf errors[MAX_GROUP];
} Trial;

INLINE vf as_float16(vf x) {
  uint16_t halves[LANES];
  vf_store_half(halves, x);
  return vf_load_half(halves);
}

// `targets` already hold the errors of earlier groups. `column` is the group's first, within the block.
INLINE void run_trials(const FitColumns *op, int64_t column, const vf *weights, const vf *targets, Trial *trials) {
  const vf lowest = vf_splat(-(float)(1 << (op->bits - 1))), highest = -lowest - 1.0f;
  vf inverses[TRIALS_AT_ONCE], costs[TRIALS_AT_ONCE] = {{0}};
  UNROLL for (int t = 0; t < TRIALS_AT_ONCE; t++)
    inverses[t] = vf_select(trials[t].scale == 0, (vf){0}, 1.0f / trials[t].scale);
  for (int64_t i = 0; i < op->group; i++) {
    vf wanted[TRIALS_AT_ONCE];
    UNROLL for (int t = 0; t < TRIALS_AT_ONCE; t++) wanted[t] = targets[i];
    for (int64_t earlier = 0; op->feedback && earlier < i; earlier++) {
      const vf share = vf_splat(op->feedback[(column + i) * op->size + column + earlier]);
      UNROLL for (int t = 0; t < TRIALS_AT_ONCE; t++) wanted[t] = vf_fma(trials[t].errors[earlier], share, wanted[t]);
    }
    UNROLL for (int t = 0; t < TRIALS_AT_ONCE; t++) {
      const vf level = vf_min(highest, vf_max(wanted[t] * inverses[t], lowest)) + ROUNDER - ROUNDER;
      const vf rounded = level * trials[t].scale, miss = wanted[t] - rounded;
      trials[t].errors[i] = weights[i] - rounded;
      costs[t] = vf_fma(miss * op->importance[column + i], miss, costs[t]);
    }
  }
  UNROLL for (int t = 0; t < TRIALS_AT_ONCE; t++) trials[t].cost = costs[t];
}

KERNEL void best_trial(const FitColumns *op, int64_t column, const vf *weights, const vf *targets, Trial *best) {
  vf extreme = {0}; // A NaN wins, so that it spoils the scale and shows in the logits.
  for (int64_t i = 0; i < op->group; i++)
    extreme = vf_select(((vi)targets[i] & 0x7fffffff) > ((vi)extreme & 0x7fffffff), targets[i], extreme);
  for (int64_t done = 0; done < op->trial_count; done += TRIALS_AT_ONCE) {
    Trial trials[TRIALS_AT_ONCE];
    UNROLL for (int t = 0; t < TRIALS_AT_ONCE; t++) trials[t].scale = as_float16(extreme / op->trial_levels[done + t]);
    run_trials(op, column, weights, targets, trials);
    if (done == 0)
      *best = trials[0];
    for (int t = 0; t < TRIALS_AT_ONCE; t++) {
      const vi is_better = trials[t].cost < best->cost;
      best->cost = vf_select(is_better, trials[t].cost, best->cost);
      best->scale = vf_select(is_better, trials[t].scale, best->scale);
      for (int64_t i = 0; i < op->group; i++)
        best->errors[i] = vf_select(is_better, trials[t].errors[i], best->errors[i]);
    }
  }
}

// `row` is the first of LANES, and `column` the group's first within the matrix.
INLINE void store_group(const FitColumns *op, int64_t row, int64_t column, const vf *weights, const Trial *best) {
  const int bits = (int)op->bits, low = low_bits(bits), high = bits - low;
  const int64_t at = row / PANEL * op->width + column;
  const vf inverse = vf_select(best->scale == 0, (vf){0}, 1.0f / best->scale);
  vf_store_half(op->scales + at / op->group * PANEL + row % PANEL, best->scale);
  for (int64_t first = 0; first < op->group; first += BLOCK) {
    vu planes[8] = {{0}};
    for (int quad = 0; quad < QUADS; quad++) {
      vu codes = {0};
      UNROLL for (int i = 0; i < 4; i++) {
        const vf rounded = weights[first + 4 * quad + i] - best->errors[first + 4 * quad + i];
        codes |= (((vu)vf_round(rounded * inverse) + (1u << (bits - 1))) & 0xff) << 8 * i;
      }
      planes[quad * low / 8] |= (codes & 0x01010101u * ((1u << low) - 1)) << quad * low % 8;
      if (high)
        planes[low + quad * high / 8] |= (codes >> low & 0x01010101u * ((1u << high) - 1)) << quad * high % 8;
    }
    for (int plane = 0; plane < bits; plane++)
      memcpy(op->planes + ((at + first) / BLOCK * bits + plane) * PLANE_BYTES + row % PANEL * 4,
             planes + plane, sizeof(vu));
  }
}

// Each weight gives way to its error once it is rounded. Those of earlier groups are passed on in one product.
KERNEL void fit_rows(const void *record, int64_t task) {
  const FitColumns *op = record;
  _Alignas(CACHE_LINE) FitPanels cells;
  load_weights(op, task * FIT_ROWS, cells);
  for (int64_t column = 0; column < op->size; column += op->group) {
    _Alignas(CACHE_LINE) float carried[MAX_GROUP][FIT_ROWS] = {{0}};
    if (op->feedback && column) {
      Pair pairs[MAX_GROUP];
      for (int64_t i = 0; i < op->group; i++)
        pairs[i] = (Pair){op->feedback + (column + i) * op->size, carried[i]};
      const Panels errors = {(const uint8_t *)cells, sizeof cells[0], FIT_ROWS, column, NULL};
      multiply_dense(FLOAT32, errors, 0, FIT_ROWS, pairs, op->group);
    }
    for (int v = 0; v < FIT_VECTORS; v++) {
      vf weights[MAX_GROUP], targets[MAX_GROUP];
      for (int64_t i = 0; i < op->group; i++) {
        weights[i] = vf_load(cell_of(cells, v, column + i));
        targets[i] = weights[i] + vf_load(carried[i] + v * LANES);
      }
      Trial best = {0};
      best_trial(op, column, weights, targets, &best);
      store_group(op, task * FIT_ROWS + v * LANES, op->first + column, weights, &best);
      for (int64_t i = 0; i < op->group; i++)
        vf_store(cell_of(cells, v, column + i), best.errors[i]);
    }
  }
}

KERNEL bool fit_columns(Runtime *runtime, const void *record) {
  pool_for(runtime->pool, DIVIDE_UP(((const FitColumns *)record)->rows, FIT_ROWS), fit_rows, record);
  return true;
}
