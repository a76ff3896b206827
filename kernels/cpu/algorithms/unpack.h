// From the bit planes of `layouts.py` to a byte for each weight, and the integer products of those.
#pragma once
#include "activations.h"

enum { PLANE_BYTES = PANEL * 4, QUADS = BLOCK / 4 };

// All that a kernel is compiled for.
typedef struct {
  int bits, level_bits;
  bool is_table;
  bool has_halves;  // Its groups are 16 wide.
  bool is_unpacked; // The codes come from a buffer, not from the matrix.
} Layout;

INLINE int part_quads(Layout layout) { return layout.has_halves ? QUADS / 2 : QUADS; }
INLINE DotKind kind_of(Layout layout) { return dot_kind(layout.level_bits, 4 * part_quads(layout)); }
INLINE int low_bits(int bits) { return bits == 3 ? 2 : bits == 5 || bits == 6 ? 4 : bits; }

// A field of each byte, moved to bit `to`.
INLINE vu bit_field(const uint8_t *planes, int quad, int bits, int to) {
  const int per_byte = 8 / bits, from = quad % per_byte * bits;
  const vu plane = (vu)vi_load(planes + quad / per_byte * PLANE_BYTES);
  const vu moved = from >= to ? plane >> (from - to) : plane << (to - from);
  return bits == 8 ? plane : moved & 0x01010101u * ((1u << bits) - 1) << to;
}

// The levels of four columns for LANES rows. A table's index is a whole nibble, which may hold several codes.
INLINE vi unpack(const uint8_t *planes, const uint8_t *centroids, int quad, Layout layout) {
  const int bits = layout.bits, low = low_bits(bits);
  if (layout.is_table)
    return vi_lookup(centroids + quad * bits % 4 / bits * 16, (vi)bit_field(planes, quad * bits / 4, 4, 0));
  if (low < bits)
    return (vi)(bit_field(planes, quad, low, 0) | bit_field(planes + low * PLANE_BYTES, quad, bits - low, low));
  return (vi)bit_field(planes, quad, bits, 0);
}

typedef vi PanelDots[PANEL_VECTORS];

// For each token, the exact products of one panel with a block, or with a half of one.
INLINE void part_dots(PanelDots *dots, const uint8_t *planes, const uint8_t *centroids, const Block *const *x,
                      int64_t block, int half, Layout layout, int tokens) {
  const DotKind kind = kind_of(layout);
  const int first = half * part_quads(layout), end = first + part_quads(layout);
  const int slot = correction_slot(layout.level_bits, layout.has_halves, half);
#if PAIRS_TOKENS
  if (tokens > 1) {
    UNROLL for (int t = 0; t < tokens; t += 2) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
      pair_begin(&dots[t][v], &dots[t + 1][v], x[t][block].corrections[slot], x[t + 1][block].corrections[slot], kind);
    UNROLL for (int quad = first; quad < end; quad += 2) UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
      const vi codes = unpack(planes + 4 * LANES * v, centroids, quad, layout);
      const vi next_codes = unpack(planes + 4 * LANES * v, centroids, quad + 1, layout);
      UNROLL for (int t = 0; t < tokens; t += 2)
        pair_step(&dots[t][v], &dots[t + 1][v], codes, next_codes, x[t][block].values + 4 * quad,
                  x[t + 1][block].values + 4 * quad, kind);
    }
    UNROLL for (int t = 0; t < tokens; t += 2) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
      pair_end(&dots[t][v], &dots[t + 1][v]);
    return;
  }
#endif
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
    dots[t][v] = dot_begin(x[t][block].corrections[slot], kind);
  UNROLL for (int quad = first; quad < end; quad++) {
    vi codes[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) codes[v] = unpack(planes + 4 * LANES * v, centroids, quad, layout);
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
      dots[t][v] = dot_step(dots[t][v], codes[v], x[t][block].values + 4 * quad, kind);
  }
}

#if WIDE_TILES
// `part_dots` for two panels, each of one vector.
INLINE void wide_dots(PanelDots *first, PanelDots *second, const uint8_t *planes, const uint8_t *next_planes,
                      const uint8_t *centroids, const Block *const *x, int64_t block, int half, Layout layout,
                      int tokens) {
  const int slot = correction_slot(layout.level_bits, layout.has_halves, half);
  UNROLL for (int t = 0; t < tokens; t++)
    *first[t] = *second[t] = dot_begin(x[t][block].corrections[slot], kind_of(layout));
  UNROLL for (int quad = half * part_quads(layout); quad < (half + 1) * part_quads(layout); quad++) {
    const vi codes = unpack(planes, centroids, quad, layout), next_codes = unpack(next_planes, centroids, quad, layout);
    UNROLL for (int t = 0; t < tokens; t++)
      wide_step(first[t], second[t], codes, next_codes, x[t][block].values + 4 * quad);
  }
}
#endif
