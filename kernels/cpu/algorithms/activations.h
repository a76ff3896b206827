// Rounds a row of activations to int8, in the form that the packed products read.
#pragma once
#include "hadamard.h"

typedef struct {
  int8_t values[BLOCK];
  float scale;
  int32_t corrections[3]; // See `correction_slot`.
} Block;

// Where groups are 16 wide, each half has a correction. Otherwise levels of 5 and of 6 bits have their own, beside that
// of any other width, so that the matrices of an int4 model can share their inputs.
INLINE int correction_slot(int64_t level_bits, bool has_halves, int half) {
  return has_halves ? half : level_bits == 5 || level_bits == 6 ? (int)level_bits - 4 : 0;
}

// `bits` is the width of what a code stands for, and `columns` how many of them one integer sum takes.
INLINE DotKind dot_kind(int64_t bits, int64_t columns) {
  if (bits == 8)
    return DOT_BYTES;
  return (1 << (bits - 1)) * 127 * (columns / 2) <= INT16_MAX ? DOT_SHORT : DOT_LONG;
}

// A rounded row is its blocks, then the sum of each group of weights' activations, which the offsets multiply.
INLINE int64_t group_count(const Matrix *matrix) { return matrix->blocks * BLOCK / matrix->group; }
INLINE int64_t rounded_row_bytes(const Matrix *matrix) {
  return ROUND_UP(matrix->blocks * (int64_t)sizeof(Block) + group_count(matrix) * (int64_t)sizeof(float), CACHE_LINE);
}

// Compares the bits as integers, so that a NaN wins and reaches the logits instead of being rounded away.
INLINE float largest_magnitude(const float *x, int64_t size, float floor) {
  vi largest = (vi)vf_splat(floor);
  for (int64_t i = 0; i < size; i += LANES)
    largest = vi_max(largest, (vi)vf_load_some(x + i, size - i) & 0x7fffffff);
  return ((vf)vi_splat(vi_greatest(largest)))[0];
}

// Of the first two values of every quad, and of the last two.
typedef struct { int32_t front, back; } QuadSums;

INLINE QuadSums quad_sums(vi sums) {
  sums = LANES > 8 ? sums + SWAP(sums, 8) : sums;
  sums = LANES > 4 ? sums + SWAP(sums, 4) : sums;
  sums += SWAP(sums, 1);
  return (QuadSums){sums[0], sums[2]};
}

INLINE int32_t correction(QuadSums sums, int64_t level_bits, int64_t columns) {
  const int32_t zero = 1 << (level_bits - 1);
  if (SHORT_SUMS && dot_kind(level_bits, columns) == DOT_SHORT)
    return (int32_t)((uint16_t)(-zero * sums.front) | (uint32_t)(uint16_t)(-zero * sums.back) << 16);
  return -zero * (sums.front + sums.back);
}

INLINE void round_block(const Matrix *matrix, const float *x, float row_largest, Block *blocks, int64_t index) {
  Block *block = blocks + index;
  float *totals = (float *)(blocks + matrix->blocks);
  const float largest = matrix->rounds_per_token ? row_largest : largest_magnitude(x, BLOCK, 1e-20f);
  const float inverse = 127.0f / largest;
  vi halves[2] = {{0}, {0}};
  UNROLL for (int i = 0; i < BLOCK; i += LANES) {
    vi values = vf_round(vf_load(x + i) * inverse) & vi_splat(isfinite(largest) ? -1 : 0);
    vi_store_bytes(block->values + i, values);
    halves[i / 16] += values;
  }
  block->scale = largest / 127.0f;
  if (matrix->group == 16) {
    for (int half = 0; half < 2; half++) {
      const QuadSums sums = quad_sums(halves[half]);
      block->corrections[half] = correction(sums, matrix->level_bits, BLOCK / 2);
      totals[2 * index + half] = block->scale * (float)(sums.front + sums.back);
    }
    return;
  }
  const QuadSums sums = quad_sums(halves[0] + halves[1]);
  const int first_slot_bits = correction_slot(matrix->level_bits, false, 0) ? 4 : matrix->level_bits;
  block->corrections[0] = correction(sums, first_slot_bits, BLOCK);
  block->corrections[1] = correction(sums, 5, BLOCK);
  block->corrections[2] = correction(sums, 6, BLOCK);
  const float total = block->scale * (float)(sums.front + sums.back);
  if (matrix->group == 32)
    totals[index] = total;
  else
    totals[index / 2] = (index % 2 ? totals[index / 2] : 0) + total;
}

// Blocks `first`, which is even, to `end`. `order` names the input of each column, if it is not NULL.
KERNEL void round_activations(const Matrix *stored, const float *row, const int32_t *order, Block *blocks,
                              int64_t first, int64_t end) {
  const Matrix matrix = *stored;
  const float row_largest = matrix.rounds_per_token ? largest_magnitude(row, matrix.columns, 1e-5f) : 0;
  for (int64_t pair = first; pair < end; pair += 2) {
    const int64_t column = pair * BLOCK, left = matrix.columns - column;
    const float *x = row + column;
    float changed[2 * BLOCK];
    if (order || left < 2 * BLOCK) {
      for (int64_t i = 0; i < 2 * BLOCK; i++)
        changed[i] = i >= left ? 0 : row[order ? order[column + i] : column + i];
      x = changed;
    }
    if (matrix.rotation == 2 * BLOCK)
      hadamard_runs(changed, x, 2 * BLOCK, 2 * BLOCK);
    else if (matrix.rotation)
      hadamard_runs(changed, x, 2 * BLOCK, BLOCK);
    x = matrix.rotation ? changed : x;
    for (int64_t b = pair; b < MIN(pair + 2, end); b++, x += BLOCK)
      round_block(&matrix, x, row_largest, blocks, b);
  }
}
