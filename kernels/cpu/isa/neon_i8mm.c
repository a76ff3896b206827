#include "../program.h"
#ifdef HAS_I8MM

#if defined(__clang__)
#define TARGET __attribute__((target("dotprod,i8mm")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod+i8mm")))
#endif
#define PAIRS_TOKENS 1
#include "arm.h"

// smmla multiplies two tokens by two rows over eight columns. Between `pair_begin` and `pair_end`, `front` holds both
// tokens' sums for rows 0 and 1, and `back` those for rows 2 and 3. Afterwards each holds one token's, for all four.
INLINE void pair_begin(vi *front, vi *back, int32_t correction, int32_t next_correction, DotKind kind) {
  *front = *back = kind == DOT_BYTES ? (vi){0} : (vi){correction, correction, next_correction, next_correction};
}

INLINE void pair_step(vi *front, vi *back, vi codes, vi next_codes, const int8_t *x, const int8_t *next_x,
                      DotKind kind) {
  const int8x16_t inputs = vcombine_s8(vld1_s8(x), vld1_s8(next_x));
  *front = vmmlaq_s32(*front, inputs, centred(vzip1q_s32(codes, next_codes), kind));
  *back = vmmlaq_s32(*back, inputs, centred(vzip2q_s32(codes, next_codes), kind));
}

INLINE void pair_end(vi *front, vi *back) {
  const vi first = vcombine_s32(vget_low_s32(*front), vget_low_s32(*back));
  *back = vcombine_s32(vget_high_s32(*front), vget_high_s32(*back));
  *front = first;
}

#include "../algorithms/all.h"
const InstructionSet neon_i8mm_set = {"neon_i8mm", ALL_KERNELS};
#endif
