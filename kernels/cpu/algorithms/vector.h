// Vector arithmetic that is the same on every instruction set.
#pragma once
#include <math.h>

enum { PANEL_VECTORS = PANEL / LANES, CACHE_LINE = 64 };

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))

INLINE float *row_of(Rows rows, int64_t token) { return rows.data + token * rows.stride; }

INLINE vf vf_splat(float x) { return x - (vf){0}; }
INLINE vi vi_splat(int32_t x) { return x - (vi){0}; }

INLINE vi vi_load(const void *from) {
  vi x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE vf vf_load(const void *from) { return (vf)vi_load(from); }
INLINE void vf_store(float *to, vf x) { memcpy(to, &x, sizeof x); }

// The last vector of a row may be short: `left` says how many floats remain, and may be 0 or less.
static __attribute__((noinline)) TARGET void copy_floats(void *to, const void *from, int64_t count) {
  if (count > 0)
    memcpy(to, from, (size_t)count * sizeof(float));
}

INLINE vf vf_load_some(const float *from, int64_t left) {
  if (__builtin_expect(left >= LANES, 1))
    return vf_load(from);
  float padded[LANES] = {0};
  copy_floats(padded, from, left);
  return vf_load(padded);
}

INLINE void vf_store_some(float *to, vf x, int64_t left) {
  if (__builtin_expect(left >= LANES, 1)) {
    vf_store(to, x);
    return;
  }
  float padded[LANES];
  vf_store(padded, x);
  copy_floats(to, padded, left);
}

INLINE int format_bytes(Format format) { return format == FLOAT32 ? 4 : format == INT8 ? 1 : 2; }

INLINE vf vf_load_as(Format format, const void *from) {
  if (format == INT8)
    return __builtin_convertvector(vi_load_bytes(from), vf);
  if (format != BFLOAT16)
    return format == FLOAT32 ? vf_load(from) : vf_load_half(from);
#if LANES == 16
  return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
#elif LANES == 8
  return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
#else
  vu16 halves;
  memcpy(&halves, from, sizeof halves);
  return (vf)(__builtin_convertvector(halves, vu) << 16);
#endif
}

INLINE vi vi_select(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }
INLINE vf vf_select(vi mask, vf yes, vf no) { return (vf)vi_select(mask, (vi)yes, (vi)no); }
INLINE vi vi_max(vi a, vi b) { return vi_select(a > b, a, b); }

// These give `b` when either is NaN.
INLINE vf vf_max(vf a, vf b) { return vf_select(a > b, a, b); }
INLINE vf vf_min(vf a, vf b) { return vf_select(a < b, a, b); }

INLINE vi vi_lane_numbers(void) {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return vi_load(numbers);
}

// Swaps each lane with the one `distance` away. Folding with distances LANES/2 … 1 puts the result in every lane.
#define LANES_4(d) 0 ^ d, 1 ^ d, 2 ^ d, 3 ^ d
#define LANES_8(d) LANES_4(d), 4 ^ d, 5 ^ d, 6 ^ d, 7 ^ d
#define LANES_16(d) LANES_8(d), 8 ^ d, 9 ^ d, 10 ^ d, 11 ^ d, 12 ^ d, 13 ^ d, 14 ^ d, 15 ^ d
#define LANES_OF_(lanes, d) LANES_##lanes(d)
#define LANES_OF(lanes, d) LANES_OF_(lanes, d)
#if defined(__clang__)
#define SWAP(x, distance) __builtin_shufflevector(x, x, LANES_OF(LANES, (distance % LANES)))
#else
#define SWAP(x, distance) __builtin_shuffle(x, (vi){LANES_OF(LANES, (distance % LANES))})
#endif
#define FOLD(x, join)                                                                                                  \
  x = LANES > 8 ? join(x, SWAP(x, 8)) : x, x = LANES > 4 ? join(x, SWAP(x, 4)) : x, x = join(x, SWAP(x, 2)),           \
  x = join(x, SWAP(x, 1))
#define PLUS(a, b) ((a) + (b))

INLINE float vf_sum(vf x) { return FOLD(x, PLUS), x[0]; }
INLINE int32_t vi_sum(vi x) { return FOLD(x, PLUS), x[0]; }
INLINE float vf_greatest(vf x) { return FOLD(x, vf_max), x[0]; }
INLINE int32_t vi_greatest(vi x) { return FOLD(x, vi_max), x[0]; }

// Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves that integer in the low bits.
#define ROUNDER 12582912.0f
INLINE vi rounded_bits(vf shifted) { return (vi)((vu)shifted - (vu)vf_splat(ROUNDER)); }
INLINE vi vf_round(vf x) { return rounded_bits(x + ROUNDER); }

// e^x = 2^n * e^r with |r| <= ln(2)/2, where seven Taylor terms reach float precision. Tiny results become 0.
INLINE vf vf_exp(vf x) {
  vf clamped = vf_min(vf_splat(88.0f), vf_max(vf_splat(-80.0f), x));
  vf shifted = vf_fma(clamped, vf_splat(1.44269504f), vf_splat(ROUNDER)), n = shifted - ROUNDER;
  vf r = vf_fma(n, vf_splat(2.12194440e-4f), vf_fma(n, vf_splat(-0.693359375f), clamped));
  static const float terms[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
  vf sum = vf_splat(1 / 5040.0f);
  UNROLL for (int i = 0; i < 7; i++) sum = vf_fma(sum, r, vf_splat(terms[i]));
  vf power = (vf)(((vu)rounded_bits(shifted) + 127) << 23);
  return vf_select(x < -80.0f, (vf){0}, sum * power);
}

INLINE vf vf_sigmoid(vf x) { return 1.0f / (1.0f + vf_exp(-x)); }

// cap * tanh(x / cap). tanh(z) = 2 sigmoid(2z) - 1 loses its precision near 0, where the series takes over.
INLINE vf vf_softcap(vf x, float cap) {
  vf z = x / cap, square = z * z;
  vf series = z * (1.0f + square * (-1 / 3.0f + square * (2 / 15.0f)));
  return cap * vf_select(square < 0.01f, series, 2.0f * vf_sigmoid(2.0f * z) - 1.0f);
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE vf vf_activate(vf x, Activation activation) {
  switch (activation) {
  case SILU: return x / (1.0f + vf_exp(-x));
  case GELU: return x / (1.0f + vf_exp(-1.59576912f * x * (1.0f + 0.044715f * x * x))); // The tanh form.
  case RELU2: return vf_max((vf){0}, x) * vf_max((vf){0}, x);
  case SIGMOID: return vf_sigmoid(x);
  default: return x;
  }
}

INLINE float sum_of_squares(const float *x, int64_t size) {
  vf sum = {0};
  for (int64_t i = 0; i < size; i += LANES) {
    vf value = vf_load_some(x + i, size - i);
    sum = vf_fma(value, value, sum);
  }
  return vf_sum(sum);
}

// Runs task(record, token) for each token: on the pool when the rows are worth the handover, else right here.
typedef void (*TokenTask)(const void *record, const Runtime *runtime, int64_t token);
typedef struct {
  TokenTask task;
  const void *record;
  const Runtime *runtime;
  int64_t count, tokens_per_task;
} TokenJob;

KERNEL void run_tokens(const void *argument, int64_t index) {
  const TokenJob *job = argument;
  int64_t first = index * job->tokens_per_task;
  for (int64_t token = first; token < MIN(first + job->tokens_per_task, job->count); token++)
    job->task(job->record, job->runtime, token);
}

KERNEL bool for_each(Runtime *runtime, int64_t count, int64_t width, TokenTask task, const void *record) {
  enum { FLOATS_PER_TASK = 8192 };
  TokenJob job = {task, record, runtime, count, DIVIDE_UP(FLOATS_PER_TASK, width)};
  pool_for(runtime->pool, DIVIDE_UP(count, job.tokens_per_task), run_tokens, &job);
  return true;
}

// Runs task(record, row, first column, end) over all of `rows` rows. A wide row is shared out, so that even a single
// token's is not left to the leader alone.
typedef void (*SpanTask)(const void *record, int64_t row, int64_t first, int64_t end);
typedef struct {
  SpanTask task;
  const void *record;
  int64_t rows, width, spans, span_floats, rows_per_task;
} SpanJob;

KERNEL void run_spans(const void *argument, int64_t index) {
  const SpanJob *job = argument;
  const int64_t first_row = index / job->spans * job->rows_per_task, first = index % job->spans * job->span_floats;
  for (int64_t row = first_row; row < MIN(first_row + job->rows_per_task, job->rows); row++)
    job->task(job->record, row, first, MIN(first + job->span_floats, job->width));
}

KERNEL bool for_each_span(Runtime *runtime, int64_t rows, int64_t width, SpanTask task, const void *record) {
  enum { SPAN_FLOATS = 1024, LEAST_SHARED_FLOATS = 4096 };
  const bool is_shared = rows * width >= LEAST_SHARED_FLOATS, has_few_rows = rows < pool_threads(runtime->pool);
  const int64_t span_floats = is_shared && has_few_rows ? SPAN_FLOATS : width, spans = DIVIDE_UP(width, span_floats);
  const SpanJob job = {task, record, rows, width, spans, span_floats, is_shared ? DIVIDE_UP(SPAN_FLOATS, width) : rows};
  pool_for(runtime->pool, DIVIDE_UP(rows, job.rows_per_task) * spans, run_spans, &job);
  return true;
}
