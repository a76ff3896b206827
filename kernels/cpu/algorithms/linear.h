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
} ProductJob;

INLINE bool is_packed(const Matrix *matrix) { return matrix->format >= AFFINE; }

INLINE int64_t extent_of(const Product *product) {
  return is_packed(product->matrix) ? packed_extent(product->rows, product->count) : product->rows;
}

KERNEL void multiply_rows(const void *argument, int64_t task) {
  const ProductJob *job = argument;
  const Product *product = job->products + job->count - 1;
  while (product->first_task > task)
    product--;
  const Matrix *matrix = product->matrix;
  int64_t first = (task - product->first_task) * job->rows_per_task;
  int64_t end = MIN(first + job->rows_per_task, extent_of(product));
  if (is_packed(matrix)) {
    multiply_packed(matrix, product->base, product->rows, first, end, product->pairs, product->count);
    return;
  }
  int64_t panel_bytes = matrix->columns * PANEL * format_bytes(matrix->format);
  const uint8_t *values = matrix->values + product->base / PANEL * panel_bytes;
  Panels panels = {values, panel_bytes, product->rows, matrix->columns, NULL};
  multiply_dense(matrix->format, panels, first, end, product->pairs, product->count);
}

// Large tasks stream better, and small ones share out more evenly.
INLINE int64_t rows_for_a_task(const Runtime *runtime, const Product *products, int64_t count) {
  enum { TASKS_PER_THREAD = 8, MOST_BYTES = 1 << 16 };
  const Matrix *matrix = products[0].matrix;
  if (!is_packed(matrix))
    return DENSE_PANELS * PANEL;
  int64_t rows = 0, most = MOST_BYTES / (matrix->blocks * matrix->bits * 4) / products[0].count;
  for (int64_t i = 0; i < count; i++)
    rows += extent_of(products + i);
  int64_t share = MIN(most, rows / (TASKS_PER_THREAD * pool_threads(runtime->pool)));
  return ROUND_UP(MAX(1, share), PANEL);
}

// The products' matrices share one format and one width.
KERNEL void multiply_all(Runtime *runtime, Product *products, int64_t count) {
  int64_t rows_per_task = rows_for_a_task(runtime, products, count), tasks = 0;
  for (int64_t i = 0; i < count; i++) {
    products[i].first_task = tasks;
    tasks += DIVIDE_UP(extent_of(products + i), rows_per_task);
  }
  pool_for(runtime->pool, tasks, multiply_rows, &(ProductJob){products, count, rows_per_task});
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

KERNEL void round_input(const void *record, const Runtime *runtime, int64_t index) {
  const Inputs *inputs = record;
  const Matrix *matrix = inputs->matrix;
  const int32_t *order = matrix->column_order;
  if (order && inputs->experts)
    order += chosen_expert(inputs->experts, index / inputs->pieces, index % inputs->pieces) * matrix->columns;
  round_activations(matrix, raw_input(inputs, index), order, inputs->rounded + index * inputs->rounded_bytes);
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
    for_each(runtime, count, matrix->columns, round_input, inputs);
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
