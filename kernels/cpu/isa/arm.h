// What NEON and its i8mm extension have in common.
#pragma once
#include <arm_neon.h>

#define LANES 4
#define ACCUMULATORS 24
#include "types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vf_load_half(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE void vf_store_half(void *to, vf x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
INLINE vi vi_lookup(const void *table, vi indices) { return (vi)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices); }

INLINE vi vi_load_bytes(const void *from) {
  int32_t bytes;
  memcpy(&bytes, from, LANES);
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes)))));
}

INLINE void vi_store_bytes(void *to, vi x) {
  int16x4_t words = vmovn_s32(x);
  int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  memcpy(to, &bytes, LANES);
}

// The dot product is signed on both sides, so 8-bit codes are centred first and need no correction.
INLINE int8x16_t centred(vi codes, DotKind kind) {
  return kind == DOT_BYTES ? veorq_s8((int8x16_t)codes, vdupq_n_s8(-128)) : (int8x16_t)codes;
}

INLINE vi dot_begin(int32_t correction, DotKind kind) { return vdupq_n_s32(kind == DOT_BYTES ? 0 : correction); }
INLINE vi dot_step(vi sum, vi codes, const int8_t *x, DotKind kind) {
  int8x16_t inputs = (int8x16_t)splat_quad(x);
  int8x16_t weights = centred(codes, kind);
#if defined(__clang__) && __clang_major__ < 16 && !defined(__ARM_FEATURE_DOTPROD)
  // These versions declare the intrinsic only when the whole file is compiled for dot products.
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(inputs));
  return sum;
#else
  return vdotq_s32(sum, weights, inputs);
#endif
}
INLINE vi dot_end(vi sum, DotKind kind) { return sum; }
