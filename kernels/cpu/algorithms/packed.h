// Products of affine and table weights with int8 activations. One tile serves every width: only unpacking differs.
#pragma once
#include "activations.h"
#include "dense.h"

enum {
  PLANE_BYTES = PANEL * 4,
  QUADS = BLOCK / 4,
  // A tile keeps both integer and float sums. Where registers are few the float ones spill, once in eight steps.
  PACKED_TOKENS = LANES == 16 ? 8 : MIN(4, ACCUMULATORS / PANEL_VECTORS),
  TILE_VECTORS = STREAMS * PANEL_VECTORS,
  BATCH_FETCH_DISTANCE = 4096,
};

INLINE int low_bits(int bits) { return bits == 3 ? 2 : bits == 5 || bits == 6 ? 4 : bits; }

INLINE vu bit_field(const uint8_t *planes, int quad, int bits) {
  const int per_byte = 8 / bits;
  vu plane = (vu)vi_load(planes + quad / per_byte * PLANE_BYTES);
  return bits == 8 ? plane : plane >> (quad % per_byte * bits) & 0x01010101u * ((1u << bits) - 1);
}

// The codes of four columns for LANES rows, a byte each.
INLINE vi unpack(const uint8_t *planes, int quad, int bits) {
  const int low = low_bits(bits);
  if (low < bits)
    return (vi)(bit_field(planes, quad, low) | bit_field(planes + low * PLANE_BYTES, quad, bits - low) << low);
  return (vi)bit_field(planes, quad, bits);
}

// Their centroids. A whole nibble is the index, so the codes that share one are unpacked once.
INLINE vi look_up(const uint8_t *planes, const uint8_t *centroids, int quad, int bits) {
  return vi_lookup(centroids + quad * bits % 4 / bits * 16, (vi)bit_field(planes, quad * bits / 4, 4));
}

INLINE int64_t scales_per_group(const Matrix *matrix) { return matrix->has_offsets ? 2 * PANEL : PANEL; }

typedef struct {
  const uint8_t *planes[TILE_VECTORS];
  const uint16_t *scales[TILE_VECTORS];
  const Block *x[PACKED_TOKENS];
  vf sums[PACKED_TOKENS][TILE_VECTORS];
} Tile;

// Adds the products of quads `first` to `end` of one block, which share the scales at `scale_at`, to the sums of
// the panel that begins at vector `at`.
INLINE void add_quads(Tile *tile, const uint8_t *centroids, int64_t block, int64_t scale_at, int first, int end,
                      int bits, bool is_table, int at, int tokens) {
  const int vectors = PANEL_VECTORS, width = level_bits(bits, is_table), half = first > 0;
  vi dots[PACKED_TOKENS][PANEL_VECTORS];
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < vectors; v++) dots[t][v] =
      dot_begin(tile->x[t][block].corrections[half], width);

  UNROLL for (int quad = first; quad < end; quad++) {
    vi codes[PANEL_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) {
      const uint8_t *planes = tile->planes[at + v] + block * bits * PLANE_BYTES;
      codes[v] = is_table ? look_up(planes, centroids, quad, bits) : unpack(planes, quad, bits);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
      const int8_t *x = tile->x[t][block].values + 4 * quad;
      UNROLL for (int v = 0; v < vectors; v++) dots[t][v] = dot_step(dots[t][v], codes[v], x, width);
    }
  }

  vf scales[PANEL_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) scales[v] = vf_load_half(tile->scales[at + v] + scale_at);
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < vectors; v++) {
    const Block *x = &tile->x[t][block];
    vf dot = __builtin_convertvector(dot_end(dots[t][v], x->corrections[half], width), vf);
    tile->sums[t][at + v] = vf_fma(dot, scales[v] * x->scale, tile->sums[t][at + v]);
  }
}

// Where a tile's work lies; its panels are `row_step` rows apart.
typedef struct {
  const Matrix *matrix;
  int64_t row, row_step, rows_left, out_at;
  const Pair *pairs;
  int64_t count;
  bool is_first_pass; // Later ones find the weights in the CPU's cache.
} TileJob;

INLINE void grouped_tile(const TileJob *job, int bits, bool is_table, bool has_halves, int panels, int tokens) {
  static const uint16_t ones[PANEL] = {0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00,
                                       0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00};
  const Matrix *matrix = job->matrix;
  const int vectors = panels * PANEL_VECTORS;
  const int64_t blocks = matrix->blocks, groups = group_count(matrix);
  const int64_t scale_step = matrix->scales ? scales_per_group(matrix) : 0;
  const int group_shift = matrix->group == 64;
  const int middle = has_halves ? QUADS / 2 : QUADS, distance = tokens == 1 ? FETCH_DISTANCE : BATCH_FETCH_DISTANCE;
  const bool prefetches = tokens < PACKED_TOKENS || job->is_first_pass;
  const uint8_t *centroids = matrix->centroids;

  Tile tile;
  UNROLL for (int v = 0; v < vectors; v++) {
    int64_t offset = v / PANEL_VECTORS * job->row_step, lane = v % PANEL_VECTORS * LANES;
    int64_t panel = (job->row + (offset < job->rows_left ? offset : 0)) / PANEL; // Past the end, it repeats its first.
    tile.planes[v] = matrix->values + panel * blocks * bits * PLANE_BYTES + 4 * lane;
    tile.scales[v] = (matrix->scales ? matrix->scales : ones) + panel * groups * scale_step + lane;
  }
  UNROLL for (int t = 0; t < tokens; t++) {
    tile.x[t] = job->pairs[MIN(t, job->count - 1)].x; // A short tile repeats its last input.
    UNROLL for (int v = 0; v < vectors; v++) tile.sums[t][v] = (vf){0};
  }

  for (int64_t block = 0; block < blocks; block++) {
    int64_t scale_at = (has_halves ? 2 * block : block >> group_shift) * scale_step;
    UNROLL for (int at = 0; at < vectors; at += PANEL_VECTORS) {
      if (prefetches) {
        const uint8_t *soon = tile.planes[at] + block * bits * PLANE_BYTES + distance;
        UNROLL for (int line = 0; line < bits; line++) __builtin_prefetch(soon + line * CACHE_LINE);
        __builtin_prefetch(tile.scales[at] + scale_at + distance / 4);
      }
      add_quads(&tile, centroids, block, scale_at, 0, middle, bits, is_table, at, tokens);
      if (has_halves)
        add_quads(&tile, centroids, block, scale_at + scale_step, middle, QUADS, bits, is_table, at, tokens);
    }
  }

  for (int64_t group = 0; !is_table && matrix->has_offsets && group < groups; group++)
    UNROLL for (int v = 0; v < vectors; v++) {
      vf offsets = vf_load_half(tile.scales[v] + group * scale_step + PANEL);
      UNROLL for (int t = 0; t < tokens; t++) tile.sums[t][v] =
          vf_fma(offsets, vf_splat(((const float *)(tile.x[t] + blocks))[group]), tile.sums[t][v]);
    }

  if (tokens == 1) {
    UNROLL for (int v = 0; v < vectors; v++) {
      int64_t offset = v / PANEL_VECTORS * job->row_step + v % PANEL_VECTORS * LANES;
      vf result = tile.sums[0][v] * (float)matrix->multiplier;
      if (offset < job->rows_left)
        vf_store_some(job->pairs->y + job->out_at + offset, result, job->rows_left - offset);
    }
    return;
  }

  // A branch for each vector, as above, costs prefill a tenth of its speed.
  float results[PACKED_TOKENS][TILE_VECTORS * LANES];
  bool is_whole = panels * PANEL <= job->rows_left;
  UNROLL for (int t = 0; t < tokens; t++) {
    float *to = is_whole && t < job->count ? job->pairs[t].y + job->out_at : results[t];
    UNROLL for (int v = 0; v < vectors; v++) vf_store(to + v * LANES, tile.sums[t][v] * (float)matrix->multiplier);
  }
  for (int t = 0; t < MIN(tokens, job->count) && !is_whole; t++)
    copy_floats(job->pairs[t].y + job->out_at, results[t], job->rows_left);
}

// Chosen out here: with a branch in the loop, compilers hoist both sides' loads and run out of registers.
INLINE void packed_tile(const TileJob *job, int bits, bool is_table, int panels, int tokens) {
  if ((!is_table || bits == 4) && job->matrix->group == 16)
    grouped_tile(job, bits, is_table, true, panels, tokens);
  else
    grouped_tile(job, bits, is_table, false, panels, tokens);
}

// The smallest tile that holds the job's tokens, or else the largest. Several tokens take one panel at a time, so that
// the weights are read as one stream: with two, a step of 2 to 4 tokens takes about 1.4 times as long on Zen 4.
INLINE void batch_tile(const TileJob *job, int bits, bool is_table) {
  if (PACKED_TOKENS > 2 && job->count <= 2)
    packed_tile(job, bits, is_table, 1, 2);
  else if (PACKED_TOKENS > 3 && job->count <= 3)
    packed_tile(job, bits, is_table, 1, 3);
  else if (PACKED_TOKENS > 4 && job->count <= 4)
    packed_tile(job, bits, is_table, 1, 4);
  else if (PACKED_TOKENS > 6 && job->count <= 6)
    packed_tile(job, bits, is_table, 1, 6);
  else
    packed_tile(job, bits, is_table, 1, PACKED_TOKENS);
}

typedef void (*TileKernel)(const TileJob *job);
typedef struct {
  TileKernel single, batch;
} TileKernels;

#define DEFINE_TILES(name, bits, is_table)                                                                             \
  KERNEL void name##_single(const TileJob *job) { packed_tile(job, bits, is_table, STREAMS, 1); }                      \
  KERNEL void name##_batch(const TileJob *job) { batch_tile(job, bits, is_table); }
#define TILES(name) {name##_single, name##_batch}

DEFINE_TILES(affine2, 2, false)
DEFINE_TILES(affine3, 3, false)
DEFINE_TILES(affine4, 4, false)
DEFINE_TILES(affine5, 5, false)
DEFINE_TILES(affine6, 6, false)
DEFINE_TILES(affine8, 8, false)
DEFINE_TILES(table1, 1, true)
DEFINE_TILES(table2, 2, true)
DEFINE_TILES(table4, 4, true)

static const TileKernels affine_tiles[] = {
    [2] = TILES(affine2), [3] = TILES(affine3), [4] = TILES(affine4),
    [5] = TILES(affine5), [6] = TILES(affine6), [8] = TILES(affine8)};
static const TileKernels table_tiles[] = {[1] = TILES(table1), [2] = TILES(table2), [4] = TILES(table4)};

// How many of a product's rows its tasks share out. For one token, each stands for a row of every stream.
INLINE int64_t packed_extent(int64_t rows, int64_t count) {
  return count == 1 ? ROUND_UP(DIVIDE_UP(rows, STREAMS), PANEL) : rows;
}

// y[i] = matrix[base + i] · x for i below `rows`, for each pair: the part from `first` to `end` of `packed_extent`.
// `base` and `first` begin a panel.
KERNEL void multiply_packed(const Matrix *matrix, int64_t base, int64_t rows, int64_t first, int64_t end,
                            const Pair *pairs, int64_t count) {
  const TileKernels *tiles = &(matrix->format == TABLE ? table_tiles : affine_tiles)[matrix->bits];
  const TileKernel tile = count == 1 ? tiles->single : tiles->batch;
  const int64_t row_step = packed_extent(rows, count);
  for (int64_t row = first; row < end; row += PANEL) {
    TileJob job = {matrix, base + row, row_step, rows - row, row, pairs, count, true};
    for (; job.count > 0; job.pairs += PACKED_TOKENS, job.count -= PACKED_TOKENS) {
      tile(&job);
      job.is_first_pass = false;
    }
  }
}
