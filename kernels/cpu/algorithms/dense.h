// Products with dense panels: the weights of an unquantized model, and the keys and values of attention.
#pragma once
#include "vector.h"

// One input row, and where its results go.
typedef struct {
  const void *x;
  float *y;
} Pair;

typedef struct {
  const uint8_t *values; // The first panel.
  int64_t panel_bytes, rows, columns;
  const uint8_t *ahead; // As many bytes that are read next, to fetch meanwhile. If NULL, each tile fetches the next.
} Panels;

enum { DENSE_TOKENS = MIN(6, ACCUMULATORS / PANEL_VECTORS), DENSE_PANELS = 4 };

// `panels` panels from row `first` on, times `tokens` inputs. Meanwhile it fetches ahead, if asked.
INLINE void dense_tile(Panels matrix, int64_t first, const Pair *pairs, bool fetch_next, Format format, int panels,
                       int tokens) {
  const int vectors = panels * PANEL_VECTORS, size = format_bytes(format), step = panels * PANEL * size;
  const uint8_t *values = matrix.values + first / PANEL * matrix.panel_bytes;
  const uint8_t *next = matrix.ahead ? matrix.ahead + (values - matrix.values)
                                     : values + MAX(panels * matrix.panel_bytes, 4096);
  vf sums[DENSE_TOKENS][DENSE_PANELS * PANEL_VECTORS];
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < vectors; v++) sums[t][v] = (vf){0};

  for (int64_t column = 0; column < matrix.columns; column++, values += PANEL * size, next += step) {
    if (fetch_next)
      UNROLL for (int at = 0; at < step; at += CACHE_LINE) __builtin_prefetch(next + at);
    vf weights[DENSE_PANELS * PANEL_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) weights[v] =
        vf_load_as(format, values + v / PANEL_VECTORS * matrix.panel_bytes + v % PANEL_VECTORS * LANES * size);
    UNROLL for (int t = 0; t < tokens; t++) {
      vf x = vf_splat(((const float *)pairs[t].x)[column]);
      UNROLL for (int v = 0; v < vectors; v++) sums[t][v] = vf_fma(weights[v], x, sums[t][v]);
    }
  }

  float results[DENSE_TOKENS][DENSE_PANELS * PANEL];
  bool is_whole = first + panels * PANEL <= matrix.rows;
  UNROLL for (int t = 0; t < tokens; t++) {
    float *to = is_whole ? pairs[t].y + first : results[t];
    UNROLL for (int v = 0; v < vectors; v++) vf_store(to + v * LANES, sums[t][v]);
  }
  for (int t = 0; t < tokens && !is_whole; t++)
    copy_floats(pairs[t].y + first, results[t], matrix.rows - first);
}

INLINE void dense_rows(Panels matrix, int64_t first, int64_t end, const Pair *pairs, bool fetch_next, Format format,
                       int tokens) {
  const int panels = MIN(DENSE_PANELS, ACCUMULATORS / (tokens * PANEL_VECTORS));
  for (; panels > 1 && first + (panels - 1) * PANEL < end; first += panels * PANEL)
    dense_tile(matrix, first, pairs, fetch_next, format, panels, tokens);
  for (; first < end; first += PANEL)
    dense_tile(matrix, first, pairs, fetch_next, format, 1, tokens);
}

INLINE void dense_as(Panels matrix, int64_t first, int64_t end, const Pair *pairs, int64_t count, Format format) {
  for (int64_t done = 0; done < count; done += DENSE_TOKENS) {
    int64_t tokens = MIN(DENSE_TOKENS, count - done);
    UNROLL for (int fixed = 1; fixed <= DENSE_TOKENS; fixed++) if (tokens == fixed)
        dense_rows(matrix, first, end, pairs + done, done == 0, format, fixed);
  }
}

// y[row] = matrix[row] · x for rows `first` (a multiple of PANEL) to `end`, for each pair.
KERNEL void multiply_dense(Format format, Panels matrix, int64_t first, int64_t end, const Pair *pairs, int64_t count) {
  if (format == FLOAT32)
    dense_as(matrix, first, end, pairs, count, FLOAT32);
  else if (format == FLOAT16)
    dense_as(matrix, first, end, pairs, count, FLOAT16);
  else if (format == INT8)
    dense_as(matrix, first, end, pairs, count, INT8);
  else
    dense_as(matrix, first, end, pairs, count, BFLOAT16);
}
