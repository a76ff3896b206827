// Products of affine and table weights with int8 activations. One tile serves every width: only unpacking differs.
#pragma once
#include "dense.h"
#include "unpack.h"

enum {
  // A tile keeps both integer and float sums. Where registers are few the float ones spill, once in eight steps.
  PACKED_TOKENS = LANES == 16 ? 8 : MIN(LANES == 8 ? 6 : 4, ACCUMULATORS / PANEL_VECTORS),
  WIDE_TOKENS = 6, // In a wide tile, of two panels. Zen 5 is short of loads without it; Zen 4 is indifferent.
  WIDE_FROM_TOKENS = 18, // With fewer, its further passes over the weights cost more than it saves.
  TILE_PANELS = MAX(STREAMS, 1 + WIDE_TILES),
  TILE_VECTORS = TILE_PANELS * PANEL_VECTORS,
  BATCH_FETCH_DISTANCE = 4096,
  AHEAD_LINES = 2, // For each block.
  UNPACKED_FROM_TOKENS = 32,
  UNPACKED_TILE_TOKENS = MIN(4, PACKED_TOKENS),
  MOST_UNPACKED_BLOCKS = 512, // A quarter of a thread's stack.
};

INLINE int64_t scales_per_group(const Matrix *matrix) { return matrix->has_offsets ? 2 * PANEL : PANEL; }

typedef struct {
  const uint8_t *planes[TILE_PANELS];
  const uint16_t *scales[TILE_PANELS];
  const Block *x[PACKED_TOKENS];
  vf sums[PACKED_TOKENS][TILE_VECTORS];
} Tile;

INLINE void add_scaled(Tile *tile, PanelDots *dots, int64_t block, int64_t scale_at, Layout layout, int panel,
                       int tokens) {
  vf scales[PANEL_VECTORS];
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) scales[v] = vf_load_half(tile->scales[panel] + scale_at + v * LANES);
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
    const vf dot = __builtin_convertvector(dot_end(dots[t][v], kind_of(layout)), vf);
    vf *sum = &tile->sums[t][panel * PANEL_VECTORS + v];
    *sum = vf_fma(dot, scales[v] * tile->x[t][block].scale, *sum);
  }
}

INLINE void prefetch_block(const Tile *tile, int64_t block, int64_t scale_at, Layout layout, int panel, int distance) {
  const uint8_t *soon = tile->planes[panel] + block * layout.bits * PLANE_BYTES + distance;
  UNROLL for (int line = 0; line < layout.bits; line++) __builtin_prefetch(soon + line * CACHE_LINE);
  __builtin_prefetch(tile->scales[panel] + scale_at + distance / 4);
}

// Adds a block to the sums, half by half if each has its own scales. With a `distance`, it prefetches that far ahead.
INLINE void add_block(Tile *tile, const uint8_t *centroids, int64_t block, int64_t scale_at, int64_t scale_step,
                      Layout layout, int panels, int tokens, int distance) {
  const int64_t at = block * layout.bits * PLANE_BYTES;
  PanelDots dots[TILE_PANELS][PACKED_TOKENS];
#if WIDE_TILES
  if (panels == 2 && tokens > 1) {
    if (distance)
      UNROLL for (int p = 0; p < 2; p++) prefetch_block(tile, block, scale_at, layout, p, distance);
    UNROLL for (int half = 0; half <= layout.has_halves; half++) {
      wide_dots(dots[0], dots[1], tile->planes[0] + at, tile->planes[1] + at, centroids, tile->x, block, half, layout,
                tokens);
      UNROLL for (int p = 0; p < 2; p++)
        add_scaled(tile, dots[p], block, scale_at + half * scale_step, layout, p, tokens);
    }
    return;
  }
#endif
  // Each stream prefetches just before its own products. In one burst, they stall: int8 decodes a tenth slower on AVX2.
  UNROLL for (int p = 0; p < panels; p++) {
    if (distance)
      prefetch_block(tile, block, scale_at, layout, p, distance);
    UNROLL for (int half = 0; half <= layout.has_halves; half++) {
      part_dots(dots[p], tile->planes[p] + at, centroids, tile->x, block, half, layout, tokens);
      add_scaled(tile, dots[p], block, scale_at + half * scale_step, layout, p, tokens);
    }
  }
}

// Where a tile's work lies; its panels are `row_step` rows apart.
typedef struct {
  const Matrix *matrix;
  int64_t row, row_step, rows_left, out_at;
  const Pair *pairs;
  int64_t count;
  const uint8_t *unpacked; // The panel's codes, a byte each, if the tile is to read those.
  bool is_first_pass; // Later ones find the weights in the CPU's cache.
  const uint8_t *ahead; // For a wide tile: weights of the next task, to fetch meanwhile.
} TileJob;

INLINE void store_sums(const TileJob *job, const Tile *tile, int panels, int tokens) {
  const float multiplier = (float)job->matrix->multiplier;
  if (tokens == 1) {
    UNROLL for (int v = 0; v < panels * PANEL_VECTORS; v++) {
      int64_t offset = v / PANEL_VECTORS * job->row_step + v % PANEL_VECTORS * LANES;
      if (offset < job->rows_left)
        vf_store_some(job->pairs->y + job->out_at + offset, tile->sums[0][v] * multiplier, job->rows_left - offset);
    }
    return;
  }
  // A branch for each vector, as above, costs prefill a tenth of its speed.
  float results[PACKED_TOKENS][TILE_PANELS * PANEL];
  bool is_whole = panels * PANEL <= job->rows_left;
  UNROLL for (int t = 0; t < tokens; t++) {
    float *to = is_whole && t < job->count ? job->pairs[t].y + job->out_at : results[t];
    UNROLL for (int v = 0; v < panels * PANEL_VECTORS; v++) vf_store(to + v * LANES, tile->sums[t][v] * multiplier);
  }
  for (int t = 0; t < MIN(tokens, job->count) && !is_whole; t++)
    copy_floats(job->pairs[t].y + job->out_at, results[t], job->rows_left);
}

INLINE void packed_tile(const TileJob *job, Layout layout, int panels, int tokens) {
  static const uint16_t ones[PANEL] = {0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00,
                                       0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00};
  const Matrix *matrix = job->matrix;
  const int64_t blocks = matrix->blocks, groups = group_count(matrix);
  const int64_t scale_step = matrix->scales ? scales_per_group(matrix) : 0;
  const int group_shift = matrix->group == 64, distance = tokens == 1 ? FETCH_DISTANCE : BATCH_FETCH_DISTANCE;
  const bool prefetches = !layout.is_unpacked && (panels * tokens < PACKED_TOKENS || job->is_first_pass);
  const uint8_t *centroids = matrix->centroids;

  Tile tile;
  UNROLL for (int p = 0; p < panels; p++) {
    const int64_t offset = p * job->row_step; // Past the end, it repeats its first panel.
    const int64_t panel = (job->row + (offset < job->rows_left ? offset : 0)) / PANEL;
    tile.planes[p] = layout.is_unpacked ? job->unpacked : matrix->values + panel * blocks * layout.bits * PLANE_BYTES;
    tile.scales[p] = (matrix->scales ? matrix->scales : ones) + panel * groups * scale_step;
  }
  UNROLL for (int t = 0; t < tokens; t++) {
    tile.x[t] = job->pairs[MIN(t, job->count - 1)].x; // A short tile repeats its last input.
    UNROLL for (int v = 0; v < panels * PANEL_VECTORS; v++) tile.sums[t][v] = (vf){0};
  }

  for (int64_t block = 0; block < blocks; block++) {
    const int64_t scale_at = (layout.has_halves ? 2 * block : block >> group_shift) * scale_step;
    if (panels > 1 && tokens > 1 && job->ahead)
      UNROLL for (int line = 0; line < AHEAD_LINES; line++)
        __builtin_prefetch(job->ahead + (block * AHEAD_LINES + line) * CACHE_LINE, 0, 2);
    add_block(&tile, centroids, block, scale_at, scale_step, layout, panels, tokens, prefetches ? distance : 0);
  }

  for (int64_t group = 0; !layout.is_table && matrix->has_offsets && group < groups; group++)
    UNROLL for (int v = 0; v < panels * PANEL_VECTORS; v++) {
      const uint16_t *scales = tile.scales[v / PANEL_VECTORS] + group * scale_step;
      vf offsets = vf_load_half(scales + PANEL + v % PANEL_VECTORS * LANES);
      UNROLL for (int t = 0; t < tokens; t++) tile.sums[t][v] =
          vf_fma(offsets, vf_splat(((const float *)(tile.x[t] + blocks))[group]), tile.sums[t][v]);
    }
  store_sums(job, &tile, panels, tokens);
}

// The smallest tile that holds the job's tokens, or else the largest. Several tokens take one panel at a time, so that
// the weights are read as one stream: with two, a step of 2 to 4 tokens takes about 1.4 times as long on Zen 4.
INLINE void batch_tile(const TileJob *job, Layout layout) {
  if (PACKED_TOKENS > 2 && job->count <= 2)
    packed_tile(job, layout, 1, 2);
  else if (PACKED_TOKENS > 3 && job->count <= 3 && !PAIRS_TOKENS)
    packed_tile(job, layout, 1, 3);
  else if (PACKED_TOKENS > 4 && job->count <= 4)
    packed_tile(job, layout, 1, 4);
  else if (PACKED_TOKENS > 6 && job->count <= 6)
    packed_tile(job, layout, 1, 6);
  else
    packed_tile(job, layout, 1, PACKED_TOKENS);
}

// Tables and codes in two parts take long to unpack, and a small tile would do that again for every few tokens.
INLINE bool unpacks_once(Layout layout) {
  return LANES < 16 && (layout.is_table || low_bits(layout.bits) < layout.bits);
}

INLINE bool has_wide_tile(Layout layout) { return WIDE_TILES && layout.bits >= 4; }

// One panel times all of the job's tokens.
INLINE void unpacked_panel(TileJob job, Layout layout) {
  const int64_t blocks = job.matrix->blocks;
  const uint8_t *planes = job.matrix->values + job.row / PANEL * blocks * layout.bits * PLANE_BYTES;
  vi codes[blocks][QUADS][PANEL_VECTORS];
  for (int64_t block = 0; block < blocks; block++, planes += layout.bits * PLANE_BYTES) {
    UNROLL for (int line = 0; line < layout.bits; line++)
      __builtin_prefetch(planes + BATCH_FETCH_DISTANCE + line * CACHE_LINE);
    UNROLL for (int quad = 0; quad < QUADS; quad++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
      codes[block][quad][v] = unpack(planes + 4 * LANES * v, job.matrix->centroids, quad, layout);
  }
  job.unpacked = (const uint8_t *)codes;
  for (; job.count > 0; job.pairs += UNPACKED_TILE_TOKENS, job.count -= UNPACKED_TILE_TOKENS)
    packed_tile(&job, (Layout){8, layout.level_bits, false, layout.has_halves, true}, 1, UNPACKED_TILE_TOKENS);
}

// A name, then the first four fields of a Layout. `storage.py` chooses a table's `level_bits`.
#define EACH_LAYOUT(X) \
  X(affine4, 4, 4, false, false) \
  X(affine8, 8, 8, false, false) \
  X(affine2, 2, 2, false, false) \
  X(affine3, 3, 3, false, false) \
  X(affine5, 5, 5, false, false) \
  X(affine6, 6, 6, false, false) \
  X(affine2_halves, 2, 2, false, true) \
  X(affine3_halves, 3, 3, false, true) \
  X(affine4_halves, 4, 4, false, true) \
  X(affine5_halves, 5, 5, false, true) \
  X(affine6_halves, 6, 6, false, true) \
  X(affine8_halves, 8, 8, false, true) \
  X(table1, 1, 7, true, false) \
  X(table2, 2, 7, true, false) \
  X(table4, 4, 8, true, false) \
  X(table4_halves, 4, 8, true, true) \
  X(small_table4, 4, 5, true, false) \
  X(small_table4_halves, 4, 5, true, true)

typedef void (*TileKernel)(const TileJob *job);
typedef struct {
  Layout layout;
  TileKernel single, batch, wide, whole_panel;
} TileKernels;

#define DEFINE_TILES(name, ...) \
  KERNEL void name##_single(const TileJob *job) { packed_tile(job, (Layout){__VA_ARGS__, false}, STREAMS, 1); } \
  KERNEL void name##_batch(const TileJob *job) { batch_tile(job, (Layout){__VA_ARGS__, false}); } \
  KERNEL void name##_wide(const TileJob *job) { \
    if (has_wide_tile((Layout){__VA_ARGS__, false})) \
      packed_tile(job, (Layout){__VA_ARGS__, false}, 1 + WIDE_TILES, MIN(WIDE_TOKENS, PACKED_TOKENS)); \
  } \
  KERNEL void name##_panel(const TileJob *job) { \
    if (unpacks_once((Layout){__VA_ARGS__, false})) \
      unpacked_panel(*job, (Layout){__VA_ARGS__, false}); \
  }
#define AS_TILE_KERNELS(name, ...) {{__VA_ARGS__, false}, name##_single, name##_batch, name##_wide, name##_panel},

EACH_LAYOUT(DEFINE_TILES)
static const TileKernels tile_kernels[] = {EACH_LAYOUT(AS_TILE_KERNELS)};

INLINE bool has_layout(const Matrix *matrix, Layout layout) {
  return matrix->bits == layout.bits && matrix->level_bits == layout.level_bits &&
         (matrix->format == TABLE) == layout.is_table && (matrix->group == 16) == layout.has_halves;
}

// How many of a product's rows its tasks share out. For one token, each stands for a row of every stream.
INLINE int64_t packed_extent(int64_t rows, int64_t count) {
  return count == 1 ? ROUND_UP(DIVIDE_UP(rows, STREAMS), PANEL) : rows;
}

// Returns how many pairs it took. Memory would idle after the first pass, so the passes fetch the next rows.
INLINE int64_t multiply_wide(TileKernel tile, const Matrix *matrix, int64_t base, int64_t first, int64_t end,
                             const Pair *pairs, int64_t count) {
  const int64_t row_bytes = matrix->blocks * matrix->bits * PLANE_BYTES / PANEL;
  int64_t done = 0, fetched = 0;
  for (; count - done > PACKED_TOKENS || count - done == WIDE_TOKENS; done += WIDE_TOKENS)
    for (int64_t row = first; row < end; row += 2 * PANEL, fetched += matrix->blocks * AHEAD_LINES * CACHE_LINE) {
      const bool fetches = fetched < (end - first) * row_bytes;
      const uint8_t *ahead = fetches ? matrix->values + (base + end) * row_bytes + fetched : NULL;
      tile(&(TileJob){matrix, base + row, PANEL, end - row, row, pairs + done, WIDE_TOKENS, NULL, done == 0, ahead});
    }
  return done;
}

// y[i] = matrix[base + i] · x for i below `rows`, for each pair: the part from `first` to `end` of `extent`, which is
// the `packed_extent` of the whole product. `base` and `first` begin a panel.
KERNEL void multiply_packed(const Matrix *matrix, int64_t base, int64_t rows, int64_t first, int64_t end,
                            int64_t extent, const Pair *pairs, int64_t count) {
  const TileKernels *tiles = tile_kernels;
  while (!has_layout(matrix, tiles->layout))
    tiles++;
  const TileKernel tile = count == 1 ? tiles->single : tiles->batch;
  if (unpacks_once(tiles->layout) && count >= UNPACKED_FROM_TOKENS && matrix->blocks <= MOST_UNPACKED_BLOCKS) {
    for (int64_t row = first; row < end; row += PANEL)
      tiles->whole_panel(&(TileJob){matrix, base + row, extent, rows - row, row, pairs, count, NULL, true, NULL});
    return;
  }
  // Several panels meet a tile's inputs in turn, while those are in the L1 cache.
  int64_t done = 0;
  if (has_wide_tile(tiles->layout) && count >= WIDE_FROM_TOKENS && end - first > PANEL)
    done = multiply_wide(tiles->wide, matrix, base, first, end, pairs, count);
  for (; done < count; done += PACKED_TOKENS)
    for (int64_t row = first; row < end; row += PANEL)
      tile(&(TileJob){matrix, base + row, extent, rows - row, row, pairs + done, count - done, NULL, done == 0, NULL});
}
