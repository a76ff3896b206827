// Plain C on the compiler's own vectors, for every other CPU.
#define TARGET
#define LANES 4
#define ACCUMULATORS 4
#include "types.h"

#include <math.h>

typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vw16 __attribute__((vector_size(4 * LANES)));

INLINE vf vf_fma(vf a, vf b, vf c) { return a * b + c; }

INLINE vf vf_load_half(const void *from) {
  vu16 halves;
  memcpy(&halves, from, sizeof halves);
  vu bits = __builtin_convertvector(halves, vu), magnitude = bits & 0x7fff;
  vu finite = (vu)((vf)(magnitude << 13) * 0x1p112f); // The product mends the exponent's bias, subnormals included.
  return (vf)(finite | ((vu)(magnitude >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
}

static uint16_t half_magnitude(float x) {
  if (!(x < 65520.0f))
    return isnan(x) ? 0x7e00 : 0x7c00;
  if (x < 0x1p-14f)
    return (uint16_t)lrintf(x * 0x1p24f);
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return (uint16_t)((bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

INLINE void vf_store_half(void *to, vf x) {
  for (int lane = 0; lane < LANES; lane++)
    ((uint16_t *)to)[lane] = half_magnitude(fabsf(x[lane])) | (signbit(x[lane]) ? 0x8000 : 0);
}

INLINE vi vi_load_bytes(const void *from) {
  const int8_t *bytes = from;
  return (vi){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE void vi_store_bytes(void *to, vi x) {
  for (int lane = 0; lane < LANES; lane++)
    ((int8_t *)to)[lane] = (int8_t)x[lane];
}

static vi vi_lookup(const void *table, vi indices) {
  uint8_t *bytes = (uint8_t *)&indices;
  for (int i = 0; i < 4 * LANES; i++)
    bytes[i] = ((const uint8_t *)table)[bytes[i]];
  return indices;
}

INLINE vi16 even_bytes(vi x) { return (vi16)((vw16)x << 8) >> 8; }
INLINE vi16 odd_bytes(vi x) { return (vi16)x >> 8; }

// 8-bit codes are centred first, so that a pair of products fits in 16 bits; they then need no correction.
INLINE vi dot_begin(int32_t correction, DotKind kind) { return (vi){0} + (kind == DOT_BYTES ? 0 : correction); }
INLINE vi dot_step(vi sum, vi codes, const int8_t *x, DotKind kind) {
  vi inputs = splat_quad(x);
  vi weights = kind == DOT_BYTES ? (vi)((vu)codes ^ 0x80808080) : codes;
  vi pairs = (vi)(even_bytes(weights) * even_bytes(inputs) + odd_bytes(weights) * odd_bytes(inputs));
  return sum + (pairs >> 16) + ((vi)((vu)pairs << 16) >> 16);
}
INLINE vi dot_end(vi sum, DotKind kind) { return sum; }

#include "../algorithms/all.h"
const InstructionSet portable_set = {"portable", ALL_KERNELS};
