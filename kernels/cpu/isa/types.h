// What an instruction set's file defines before it includes this one:
//   TARGET         the function attribute that enables the set
//   LANES          32-bit lanes in a vector
//   ACCUMULATORS   vectors that a tile of sums may keep in registers
// and after it, before it includes `algorithms/all.h`:
//   vf_fma, vf_load_half, vf_store_half, vi_load_bytes, vi_store_bytes, vi_lookup, dot_begin, dot_step, dot_end
//
// A dot product takes four unsigned codes in each lane and the four signed activations at `x`, the same for all lanes.
// `correction` is minus the codes' zero point times the sum of the activations. With SHORT_SUMS, that of a DOT_SHORT
// is two 16-bit ones: for the first two activations of every quad, and for the last two.
#pragma once
#include <string.h>

#include "../program.h"

// One token reads this many distant parts of a matrix at once, and fetches this many bytes ahead in each.
#ifndef STREAMS
#define STREAMS 1
#define FETCH_DISTANCE 4096
#endif

#ifndef SHORT_SUMS
#define SHORT_SUMS 0
#endif
// Whether it has wide_step, which takes two panels' codes and loads the activations once for both.
#ifndef WIDE_TILES
#define WIDE_TILES 0
#endif
// Whether it has pair_begin, pair_step and pair_end, which take two tokens and two quads at once.
#ifndef PAIRS_TOKENS
#define PAIRS_TOKENS 0
#endif

// Whether the codes fill their bytes, and if not, whether half of a lane's sum fits 16 bits.
typedef enum { DOT_SHORT, DOT_LONG, DOT_BYTES } DotKind;

#define INLINE static inline __attribute__((always_inline)) TARGET
#define KERNEL static TARGET
#if defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(2 * LANES)));

INLINE vi splat_quad(const int8_t *values) {
  int32_t quad;
  memcpy(&quad, values, sizeof quad);
  return quad - (vi){0};
}
