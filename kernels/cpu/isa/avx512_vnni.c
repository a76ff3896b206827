#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vnni,avx2,fma,f16c")))
#define LANES 16
#define ACCUMULATORS 24
#define WIDE_TILES 1
#include "types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vf_load_half(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void vf_store_half(void *to, vf x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vi vi_load_bytes(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void vi_store_bytes(void *to, vi x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }

INLINE vi vi_lookup(const void *table, vi indices) {
  return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)indices);
}

INLINE vi dot_begin(int32_t correction, DotKind kind) { return (vi)_mm512_set1_epi32(correction); }
INLINE vi dot_step(vi sum, vi codes, const int8_t *x, DotKind kind) {
  // GCC does not fold the broadcast into the instruction, which makes a tile half as long again.
  __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(*(const int8_t(*)[4])x));
  return sum;
}
INLINE void wide_step(vi *first, vi *second, vi codes, vi next_codes, const int8_t *x) {
  vi inputs;
  __asm__ volatile("vpbroadcastd %3, %2\n vpdpbusd %2, %4, %0\n vpdpbusd %2, %5, %1"
                   : "+v"(*first), "+v"(*second), "=&v"(inputs)
                   : "m"(*(const int8_t(*)[4])x), "v"(codes), "v"(next_codes));
}
INLINE vi dot_end(vi sum, DotKind kind) { return sum; }

#include "../algorithms/all.h"
const InstructionSet avx512_vnni_set = {"avx512_vnni", ALL_KERNELS};
#endif
