// Spreads matrix products over the threads. A row of a matrix is never split, so the threads cannot change a sum.
#pragma once
#include "packed.h"

// Rows `base` to `base + rows` of a matrix, times some inputs.
typedef struct {
  const Matrix *matrix;
  int64_t base, rows;
  const Pair *pairs;
  int64_t count, first_task;
} Product;

typedef struct {
  const Product *products;
  int64_t count, rows_per_task;
  int64_t token_parts; // With too few rows for the threads, the inputs are shared out too.
} ProductJob;

INLINE bool is_packed(const Matrix *matrix) { return matrix->format >= AFFINE; }

INLINE int64_t extent_of(const Product *product) {
  return is_packed(product->matrix) ? packed_extent(product->rows, product->count) : product->rows;
}

KERNEL void multiply_rows(const void *argument, int64_t index) {
  const ProductJob *job = argument;
  const int64_t task = index / job->token_parts;
  const Product *product = job->products;
  for (int64_t left = job->count; left > 1;) {
    const int64_t half = left / 2;
    product += product[half].first_task <= task ? half : 0;
    left -= half;
  }
  const Matrix *matrix = product->matrix;
  const int64_t first = (task - product->first_task) * job->rows_per_task;
  const int64_t end = MIN(first + job->rows_per_task, extent_of(product));
  const int64_t part_size = ROUND_UP(DIVIDE_UP(product->count, job->token_parts), PACKED_TOKENS);
  const int64_t skipped = index % job->token_parts * part_size, count = MIN(part_size, product->count - skipped);
  if (count <= 0)
    return;
  if (is_packed(matrix)) {
    const int64_t extent = extent_of(product);
    multiply_packed(matrix, product->base, product->rows, first, end, extent, product->pairs + skipped, count);
    return;
  }
  int64_t panel_bytes = matrix->columns * PANEL * format_bytes(matrix->format);
  const uint8_t *values = matrix->values + product->base / PANEL * panel_bytes;
  Panels panels = {values, panel_bytes, product->rows, matrix->columns, NULL};
  multiply_dense(matrix->format, panels, first, end, product->pairs + skipped, count);
}

// Large tasks stream better, and small ones share out more evenly. The matrices are all packed or all dense.
KERNEL void multiply_all(Runtime *runtime, Product *products, int64_t count) {
  enum { TASKS_PER_THREAD = 8, MOST_BYTES = 1 << 16, LEAST_PART_TOKENS = 24 };
  const Matrix *matrix = products[0].matrix;
  const int64_t threads = pool_threads(runtime->pool);
  int64_t rows = 0, tasks = 0;
  for (int64_t i = 0; i < count; i++)
    rows += extent_of(products + i);
  const bool is_wide = WIDE_TILES && is_packed(matrix) && products[0].count >= WIDE_FROM_TOKENS;
  const int64_t most = is_packed(matrix) ? MOST_BYTES / (matrix->blocks * matrix->bits * 4) : DENSE_PANELS * PANEL;
  const int64_t even_share = rows / (TASKS_PER_THREAD * threads);
  const int64_t rows_per_task = ROUND_UP(MAX(1, MIN(most, even_share)), is_wide ? 2 * PANEL : PANEL);
  for (int64_t i = 0; i < count; i++) {
    products[i].first_task = tasks;
    tasks += DIVIDE_UP(extent_of(products + i), rows_per_task);
  }
  const int64_t parts = MAX(1, MIN(TASKS_PER_THREAD * threads / tasks, products[0].count / LEAST_PART_TOKENS));
  pool_for(runtime->pool, tasks * parts, multiply_rows, &(ProductJob){products, count, rows_per_task, parts});
}

// The inputs of a product: `pieces` for each token, rounded if the matrix is packed.
typedef struct {
  const Matrix *matrix;
  Rows x;
  const ExpertLinear *experts; // NULL for a single matrix.
  int64_t pieces, rounded_bytes;
  uint8_t *rounded;
} Inputs;

INLINE int64_t expert_number(float number, int64_t experts) {
  return number >= 0 && number < (float)experts ? (int64_t)number : 0;
}

INLINE int64_t chosen_expert(const ExpertLinear *op, int64_t token, int64_t slot) {
  return expert_number(row_of(op->choice, token)[slot], op->experts);
}

// A token's row is one input for all its pieces, or has one for each.
INLINE const float *raw_input(const Inputs *inputs, int64_t index) {
  return row_of(inputs->x, index / inputs->pieces) + index % inputs->pieces * inputs->matrix->columns % inputs->x.width;
}

INLINE const void *input_of(const Inputs *inputs, int64_t index) {
  return is_packed(inputs->matrix) ? (const void *)(inputs->rounded + index * inputs->rounded_bytes)
                                   : raw_input(inputs, index);
}

KERNEL void round_input(const void *record, int64_t index, int64_t first, int64_t end) {
  const Inputs *inputs = record;
  const Matrix *matrix = inputs->matrix;
  const int32_t *order = matrix->column_order;
  if (order && inputs->experts)
    order += chosen_expert(inputs->experts, index / inputs->pieces, index % inputs->pieces) * matrix->columns;
  Block *blocks = (Block *)(inputs->rounded + index * inputs->rounded_bytes);
  round_activations(matrix, raw_input(inputs, index), order, blocks, first / BLOCK, end / BLOCK);
}

// Returns `extra_bytes` of scratch memory beside the inputs, or NULL.
KERNEL void *prepare_inputs(Runtime *runtime, Inputs *inputs, size_t extra_bytes) {
  const Matrix *matrix = inputs->matrix;
  const bool differs_by_expert = inputs->experts && matrix->column_order;
  inputs->pieces = differs_by_expert ? inputs->experts->choice.width / 2 : inputs->x.width / matrix->columns;
  inputs->rounded_bytes = is_packed(matrix) ? rounded_row_bytes(matrix) : 0;
  const int64_t count = runtime->count * inputs->pieces;
  inputs->rounded = runtime_scratch(runtime, (size_t)(count * inputs->rounded_bytes) + extra_bytes);
  if (!inputs->rounded)
    return NULL;
  if (is_packed(matrix))
    for_each_span(runtime, count, matrix->blocks * BLOCK, round_input, inputs);
  return inputs->rounded + count * inputs->rounded_bytes;
}

KERNEL bool linear(Runtime *runtime, const void *record) {
  const Linear *op = record;
  Inputs inputs = {.matrix = &op->projections[0].matrix, .x = op->x};
  size_t bytes = (size_t)op->count * (sizeof(Product) + (size_t)runtime->count * sizeof(Pair));
  Product *products = prepare_inputs(runtime, &inputs, bytes);
  if (!products)
    return false;
  Pair *pairs = (Pair *)(products + op->count);
  for (int64_t i = 0; i < op->count; i++, pairs += runtime->count) {
    const Projection *projection = &op->projections[i];
    for (int64_t token = 0; token < runtime->count; token++)
      pairs[token] = (Pair){input_of(&inputs, token), row_of(projection->out, token)};
    products[i] = (Product){&projection->matrix, 0, projection->matrix.rows, pairs, runtime->count, 0};
  }
  multiply_all(runtime, products, op->count);
  return true;
}
