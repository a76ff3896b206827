// What AVX2 and AVX-VNNI have in common.
#pragma once
#include <immintrin.h>

#define LANES 8
#define ACCUMULATORS 12
#include "types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_load_half(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void vf_store_half(void *to, vf x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vi vi_load_bytes(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE void vi_store_bytes(void *to, vi x) {
  __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storel_epi64(to, _mm_packs_epi16(words, words));
}

INLINE vi vi_lookup(const void *table, vi indices) {
  return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)indices);
}
