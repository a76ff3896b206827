// Looks tokens up in a matrix of any format, so that a tied head is stored once.
#pragma once
#include "linear.h"

KERNEL float dense_weight(const Matrix *matrix, int64_t row, int64_t column) {
  int64_t index = (row / PANEL * matrix->columns + column) * PANEL + row % PANEL / LANES * LANES;
  return vf_load_as(matrix->format, matrix->values + index * format_bytes(matrix->format))[row % LANES];
}

INLINE int bit_field_of(const uint8_t *planes, int quad, int bits) {
  const int bit = quad * bits;
  return planes[bit / 8 * PLANE_BYTES] >> bit % 8 & ((1 << bits) - 1);
}

INLINE int code_of(const Matrix *matrix, int64_t row, int64_t column) {
  const int bits = (int)matrix->bits, quad = (int)(column % BLOCK / 4);
  const uint8_t *planes = matrix->values + (row / PANEL * matrix->blocks + column / BLOCK) * bits * PLANE_BYTES;
  planes += row % PANEL * 4 + column % 4;
  const int low = low_bits(bits);
  if (low < bits)
    return bit_field_of(planes, quad, low) | bit_field_of(planes + low * PLANE_BYTES, quad, bits - low) << low;
  return bit_field_of(planes, quad, bits);
}

KERNEL void expand_packed_row(const Matrix *matrix, int64_t row, float *out) {
  for (int64_t group = 0; group < group_count(matrix); group++) {
    float scale = 1, offset = 0;
    if (matrix->scales) {
      const uint16_t *scales = matrix->scales + (row / PANEL * group_count(matrix) + group) * scales_per_group(matrix);
      scales += row % PANEL / LANES * LANES;
      scale = vf_load_half(scales)[row % LANES];
      offset = matrix->has_offsets ? vf_load_half(scales + PANEL)[row % LANES] : 0;
    }
    for (int64_t column = group * matrix->group; column < MIN((group + 1) * matrix->group, matrix->columns); column++) {
      int code = code_of(matrix, row, column);
      int level = (matrix->format == TABLE ? matrix->centroids[code] : code) - (1 << (matrix->level_bits - 1));
      out[column] = ((float)level * scale + offset) * (float)matrix->multiplier;
    }
  }
  if (matrix->rotation)
    hadamard(out, out, matrix->columns, matrix->rotation);
}

KERNEL void embed_token(const void *record, const Runtime *runtime, int64_t token) {
  const Embed *op = record;
  float *out = row_of(op->out, token);
  if (is_packed(&op->table))
    expand_packed_row(&op->table, op->ids[token], out);
  else
    for (int64_t column = 0; column < op->table.columns; column++)
      out[column] = dense_weight(&op->table, op->ids[token], column);
}

KERNEL bool embed(Runtime *runtime, const void *record) {
  return for_each(runtime, runtime->count, ((const Embed *)record)->out.width, embed_token, record);
}
