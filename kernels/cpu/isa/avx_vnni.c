#include "../program.h"
#ifdef HAS_AVX_VNNI

#define TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))
#include "x86_256.h"

INLINE vi dot_begin(int32_t correction, DotKind kind) { return (vi)_mm256_set1_epi32(correction); }
INLINE vi dot_step(vi sum, vi codes, const int8_t *x, DotKind kind) {
  return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)splat_quad(x));
}
INLINE vi dot_end(vi sum, DotKind kind) { return sum; }

#include "../algorithms/all.h"
const InstructionSet avx_vnni_set = {"avx_vnni", ALL_KERNELS};
#endif
