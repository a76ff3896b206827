// Rounds a row of activations to int8, in the form that the packed products read.
#pragma once
#include "vector.h"

typedef struct {
  int8_t values[BLOCK];
  float scale;
  int32_t corrections[2]; // One for the block, or one for each half where groups are 16 wide.
} Block;

// The width of what a code stands for; see `largest_centroid` in `layouts.py`.
INLINE int level_bits(int bits, bool is_table) { return !is_table ? bits : bits <= 2 ? 7 : 8; }
INLINE int zero_level(const Matrix *matrix) { return 1 << (level_bits((int)matrix->bits, matrix->format == TABLE) - 1); }

// A rounded row is its blocks, then the sum of each group of weights' activations, which the offsets multiply.
INLINE int64_t group_count(const Matrix *matrix) { return matrix->blocks * BLOCK / matrix->group; }
INLINE int64_t rounded_row_bytes(const Matrix *matrix) {
  return ROUND_UP(matrix->blocks * (int64_t)sizeof(Block) + group_count(matrix) * (int64_t)sizeof(float), CACHE_LINE);
}

// Compares the bits as integers, so that a NaN wins and reaches the logits instead of being rounded away.
INLINE float largest_magnitude(const float *x, int64_t size, int64_t left, float floor) {
  vi largest = (vi)vf_splat(floor);
  for (int64_t i = 0; i < size; i += LANES)
    largest = vi_max(largest, (vi)vf_load_some(x + i, left - i) & 0x7fffffff);
  return ((vf)vi_splat(vi_greatest(largest)))[0];
}

KERNEL void round_activations(const Matrix *matrix, const float *row, const int32_t *order, void *rounded) {
  Block *blocks = rounded;
  float *totals = (float *)(blocks + matrix->blocks);
  const int32_t zero = zero_level(matrix);
  const int64_t columns = matrix->columns, group = matrix->group;
  const float row_largest = matrix->rounds_per_token ? largest_magnitude(row, columns, columns, 1e-5f) : 0;

  for (int64_t b = 0; b < matrix->blocks; b++) {
    const int64_t left = columns - b * BLOCK;
    float gathered[BLOCK];
    for (int64_t i = 0; order && i < MIN(BLOCK, left); i++)
      gathered[i] = row[order[b * BLOCK + i]];
    const float *x = order ? gathered : row + b * BLOCK;
    float largest = matrix->rounds_per_token ? row_largest : largest_magnitude(x, BLOCK, left, 1e-20f);
    float inverse = 127.0f / largest, scale = largest / 127.0f;
    vi halves[2] = {{0}, {0}};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
      vi values = vf_round(vf_load_some(x + i, left - i) * inverse) & vi_splat(isfinite(largest) ? -1 : 0);
      vi_store_bytes(blocks[b].values + i, values);
      halves[i / 16] += values;
    }
    blocks[b].scale = scale;
    if (group == 16) {
      for (int half = 0; half < 2; half++) {
        int32_t sum = vi_sum(halves[half]);
        blocks[b].corrections[half] = -zero * sum;
        totals[2 * b + half] = scale * (float)sum;
      }
      continue;
    }
    int32_t sum = vi_sum(halves[0] + halves[1]);
    blocks[b].corrections[0] = -zero * sum;
    if (group == 32)
      totals[b] = scale * (float)sum;
    else
      totals[b / 2] = (b % 2 ? totals[b / 2] : 0) + scale * (float)sum;
  }
}
