#if defined(__x86_64__)

#define TARGET __attribute__((target("avx2,fma,f16c")))
// Decodes 7 to 16% faster than one stream on Zen 3. On Zen 4, which has VNNI, it is slower by about as much.
#define STREAMS 3
#define FETCH_DISTANCE 384
#define SHORT_SUMS 1
#include "x86_256.h"

INLINE vi widen(__m256i pairs) { return (vi)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

INLINE vi dot_begin(int32_t correction, DotKind kind) {
  return (vi)_mm256_set1_epi32(kind == DOT_BYTES ? 0 : correction);
}

// Short sums are widened once, at the end; they may wrap around on the way. A single pair of 8-bit products would
// overflow, so those codes are centred and their signs moved to the activations.
INLINE vi dot_step(vi sum, vi codes, const int8_t *x, DotKind kind) {
  __m256i weights = (__m256i)codes, inputs = (__m256i)splat_quad(x);
  if (kind == DOT_BYTES) {
    __m256i centred = _mm256_xor_si256(weights, _mm256_set1_epi8(-128));
    weights = _mm256_abs_epi8(centred);
    inputs = _mm256_sign_epi8(inputs, centred);
  }
  __m256i pairs = _mm256_maddubs_epi16(weights, inputs);
  sum = kind == DOT_SHORT ? (vi)_mm256_add_epi16((__m256i)sum, pairs) : sum + widen(pairs);
  __asm__("" : "+x"(sum)); // Keeps the compiler from regrouping the sums, which spills them.
  return sum;
}

INLINE vi dot_end(vi sum, DotKind kind) { return kind == DOT_SHORT ? widen((__m256i)sum) : sum; }

#include "../algorithms/all.h"
const InstructionSet avx2_set = {"avx2", ALL_KERNELS};
#endif
