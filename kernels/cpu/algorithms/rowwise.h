// The operations that treat each token's row on its own.
#pragma once
#include "vector.h"

// Defines the kernel `name`, which runs the body that follows for each token. Every record here starts with Rows.
#define ROWWISE(name, Record)                                                                                          \
  INLINE void name##_body(const Record *op, const Runtime *runtime, int64_t token);                                    \
  KERNEL void name##_token(const void *record, const Runtime *runtime, int64_t token) {                                \
    name##_body(record, runtime, token);                                                                               \
  }                                                                                                                    \
  KERNEL bool name(Runtime *runtime, const void *record) {                                                             \
    return for_each(runtime, runtime->count, ((const Rows *)record)->width, name##_token, record);                     \
  }                                                                                                                    \
  INLINE void name##_body(const Record *op, const Runtime *runtime, int64_t token)

// Likewise for an operation whose columns are independent. Its body takes those from `first` to `end`.
#define ELEMENTWISE(name, Record)                                                                                      \
  INLINE void name##_body(const Record *op, int64_t token, int64_t first, int64_t end);                                \
  KERNEL void name##_span(const void *record, int64_t token, int64_t first, int64_t end) {                             \
    name##_body(record, token, first, end);                                                                            \
  }                                                                                                                    \
  KERNEL bool name(Runtime *runtime, const void *record) {                                                             \
    return for_each_span(runtime, runtime->count, ((const Rows *)record)->width, name##_span, record);                 \
  }                                                                                                                    \
  INLINE void name##_body(const Record *op, int64_t token, int64_t first, int64_t end)

ROWWISE(norm, Norm) {
  const int64_t size = op->size;
  const float *weight = op->weight;
  for (int64_t start = 0; start < op->x.width; start += size, weight += op->weight_stride) {
    const float *x = row_of(op->x, token) + start;
    float *out = row_of(op->out, token) + start;
    float inverse = 1.0f / sqrtf(sum_of_squares(x, size) / (float)size + (float)op->epsilon);
    for (int64_t i = 0; i < size; i += LANES)
      vf_store_some(out + i, vf_load_some(x + i, size - i) * inverse * vf_load_some(weight + i, size - i), size - i);
  }
}

ROWWISE(rotate, Rotate) {
  const int64_t half = op->rope_table.width / 2;
  const float *cosines = row_of(op->rope_table, token), *sines = cosines + half;
  for (int64_t start = 0; start < op->x.width; start += op->head_size) {
    float *low = row_of(op->x, token) + start, *high = low + half;
    for (int64_t i = 0; i < half; i += LANES) {
      vf a = vf_load_some(low + i, half - i), b = vf_load_some(high + i, half - i);
      vf cosine = vf_load_some(cosines + i, half - i), sine = vf_load_some(sines + i, half - i);
      vf_store_some(low + i, a * cosine - b * sine, half - i);
      vf_store_some(high + i, b * cosine + a * sine, half - i);
    }
  }
}

ELEMENTWISE(activate, Activate) {
  float *out = row_of(op->out, token), *x = row_of(op->x, token);
  for (int64_t i = first, left = end - first; left > 0; i += LANES, left -= LANES)
    vf_store_some(out + i, vf_activate(vf_load_some(x + i, left), op->activation), left);
}

INLINE void gate_runs(const Gate *op, const float *gates, const float *ups, float *out, int64_t first, int64_t end) {
  const int64_t run = op->out.width / op->gate.width;
  for (int64_t column = first / run; column * run < end; column++) {
    const vf factor = vf_activate(vf_splat(gates[column]), op->activation);
    const int64_t stop = MIN(end, (column + 1) * run);
    for (int64_t i = MAX(first, column * run); i < stop; i += LANES)
      vf_store_some(out + i, factor * vf_load_some(ups + i, stop - i), stop - i);
  }
}

ELEMENTWISE(gate, Gate) {
  const float *gates = row_of(op->gate, token), *ups = row_of(op->up, token);
  float *out = row_of(op->out, token);
  const Activation activation = op->activation;
  if (op->gate.width < op->out.width) {
    gate_runs(op, gates, ups, out, first, end);
    return;
  }
  for (int64_t i = first, left = end - first; left > 0; i += LANES, left -= LANES)
    vf_store_some(out + i, vf_activate(vf_load_some(gates + i, left), activation) * vf_load_some(ups + i, left), left);
}

ELEMENTWISE(clamped_swiglu, ClampedSwiglu) {
  const float *gates = row_of(op->gate, token), *ups = row_of(op->up, token), alpha = (float)op->alpha;
  const vf limit = vf_splat((float)op->limit);
  float *out = row_of(op->out, token);
  for (int64_t i = first, left = end - first; left > 0; i += LANES, left -= LANES) {
    vf g = vf_min(limit, vf_load_some(gates + i, left)), u = vf_min(limit, vf_max(-limit, vf_load_some(ups + i, left)));
    vf_store_some(out + i, g * vf_sigmoid(alpha * g) * (u + 1.0f), left);
  }
}

ROWWISE(copy_heads, CopyHeads) {
  const int64_t out_size = op->out.width / op->heads, x_size = op->x.width / op->heads;
  float *out = row_of(op->out, token) + op->offset, *x = row_of(op->x, token);
  for (int64_t head = 0; head < op->heads; head++)
    copy_floats(out + head * out_size, x + head * x_size, MIN(out_size - op->offset, x_size));
}

ROWWISE(add, Elementwise) {
  float *out = row_of(op->out, token), *x = row_of(op->x, token), factor = (float)op->factor;
  for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES)
    vf_store_some(out + i, vf_load_some(out + i, left) + vf_load_some(x + i, left) * factor, left);
}

ROWWISE(scale, Elementwise) {
  float *out = row_of(op->out, token), *x = row_of(op->x, token), factor = (float)op->factor;
  for (int64_t i = 0, left = op->out.width; left > 0; i += LANES, left -= LANES)
    vf_store_some(out + i, vf_load_some(x + i, left) * factor, left);
}

ELEMENTWISE(softcap, Elementwise) {
  float *out = row_of(op->out, token), *x = row_of(op->x, token), cap = (float)op->factor;
  for (int64_t i = first, left = end - first; left > 0; i += LANES, left -= LANES)
    vf_store_some(out + i, vf_softcap(vf_load_some(x + i, left), cap), left);
}

KERNEL bool gather(Runtime *runtime, const void *record) {
  const Gather *op = record;
  int64_t taken = 0;
  for (const Chunk *chunk = runtime->chunks; chunk < runtime->chunks + runtime->chunk_count; chunk++)
    for (int64_t token = chunk->tokens - chunk->outputs; token < chunk->tokens; token++)
      memmove(row_of(op->out, taken++), row_of(op->x, chunk->first_row + token), (size_t)op->x.width * sizeof(float));
  return true;
}
