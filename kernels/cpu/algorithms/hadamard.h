// The rotation of the int8 cache and of int4 weights: a fast Walsh-Hadamard transform, scaled to be its own inverse.
#pragma once
#include "vector.h"

// Each lane with the one `distance` away: their sum in the lower of the two, their difference in the higher.
#define BUTTERFLY(x, distance) (SWAP(x, distance) + vf_select((vi_lane_numbers() & distance) != 0, -x, x))

// Transforms each run of `run` floats, a power of two that divides `size`. `out` may be `x`.
INLINE void hadamard_runs(float *out, const float *x, int64_t size, int64_t run) {
  const float factor = 1.0f / sqrtf((float)run);
  const int64_t within_vector = MIN(run, LANES);
  for (int64_t i = 0; i < size; i += LANES) {
    vf mixed = vf_load_some(x + i, size - i);
    mixed = within_vector > 1 ? BUTTERFLY(mixed, 1) : mixed;
    mixed = within_vector > 2 ? BUTTERFLY(mixed, 2) : mixed;
    mixed = within_vector > 4 ? BUTTERFLY(mixed, 4) : mixed;
    mixed = within_vector > 8 ? BUTTERFLY(mixed, 8) : mixed;
    vf_store_some(out + i, run <= LANES ? mixed * factor : mixed, size - i);
  }
  for (int64_t distance = LANES; distance < run; distance *= 2) {
    const float last_factor = 2 * distance == run ? factor : 1.0f;
    for (int64_t start = 0; start < size; start += 2 * distance)
      for (int64_t i = start; i < start + distance; i += LANES) {
        vf low = vf_load(out + i), high = vf_load(out + i + distance);
        vf_store(out + i, (low + high) * last_factor);
        vf_store(out + i + distance, (low - high) * last_factor);
      }
  }
}

KERNEL void hadamard(float *out, const float *x, int64_t size, int64_t run) { hadamard_runs(out, x, size, run); }
