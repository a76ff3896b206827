// Attention in spans of the cache. Each span gives a partial softmax, and the partials are merged from left to right.
// Spans lie at absolute positions, so the result is the same whether one thread walks them or many share them out.
#pragma once
#include "dense.h"

enum { QUERY_BLOCK = 24, MAX_SPLIT_TOKENS = 8 };

INLINE int64_t padded_head(const Cache *cache) { return ROUND_UP(cache->head_size, PANEL); }

INLINE int64_t span_offset(const Cache *cache, int64_t head, int64_t span) {
  return (head * cache->spans + span) * SPAN * padded_head(cache) * format_bytes(cache->format);
}

INLINE void store_as(Format format, void *to, vf x) {
  if (format == FLOAT32)
    vf_store(to, x);
  else
    vf_store_half(to, x);
}

INLINE void store_token(const Store *op, int64_t head, int64_t token, int64_t position, Format format) {
  const Cache *cache = &op->cache;
  const int64_t size = cache->head_size, bytes = format_bytes(format), slot = position % SPAN;
  const int64_t offset = span_offset(cache, head, position / SPAN);
  const float *key = row_of(op->keys, token) + head * size, *value = row_of(op->values, token) + head * size;
  uint8_t *keys = cache->keys + offset + (slot / PANEL * padded_head(cache) * PANEL + slot % PANEL) * bytes;
  for (int64_t i = 0; i < size; i += LANES) {
    float narrowed[LANES];
    store_as(format, narrowed, vf_load_some(key + i, size - i));
    for (int64_t lane = 0; lane < MIN(LANES, size - i); lane++)
      memcpy(keys + (i + lane) * PANEL * bytes, (uint8_t *)narrowed + lane * bytes, (size_t)bytes);
    uint8_t *values = cache->values + offset + ((i / PANEL * SPAN + slot) * PANEL + i % PANEL) * bytes;
    store_as(format, values, vf_load_some(value + i, size - i));
  }
}

KERNEL void store_head(const void *record, const Runtime *runtime, int64_t head) {
  const Store *op = record;
  for (int64_t token = 0; token < runtime->count; token++)
    if (op->cache.format == FLOAT32)
      store_token(op, head, token, runtime->position + token, FLOAT32);
    else
      store_token(op, head, token, runtime->position + token, FLOAT16);
}

KERNEL bool store(Runtime *runtime, const void *record) {
  const Cache *cache = &((const Store *)record)->cache;
  // A key is spread over many cache lines, which makes it worth a thread sooner than its size suggests.
  return for_each(runtime, cache->heads, runtime->count * cache->head_size * PANEL, store_head, record);
}

// Values weighted by e^(score - greatest), and the sum of those weights. A total of 0 means that nothing was seen.
typedef struct {
  float greatest, total, padding[PANEL - 2];
  float weighted[];
} Partial;

// A KV head's queries are numbered token by token, and within a token by the heads that share it.
typedef struct {
  const Attend *op;
  int64_t position, group, queries, blocks, partial_floats;
  int64_t first_span, spans;
  float *partials; // [head][query][span], when the spans are shared out.
} Attention;

INLINE int64_t position_of(const Attention *job, int64_t query) { return job->position + query / job->group; }

INLINE int64_t earliest_seen(const Attention *job, int64_t query) {
  return job->op->window ? MAX(0, position_of(job, query) - job->op->window + 1) : 0;
}

INLINE float *head_row(const Attention *job, Rows rows, int64_t head, int64_t query) {
  return row_of(rows, query / job->group) + (head * job->group + query % job->group) * job->op->cache.head_size;
}

// Turns scores into weights in place; those outside `first` to `end` become 0.
INLINE void weigh(float *scores, int64_t size, int32_t first, int32_t end, float scale, Partial *partial) {
  vf greatest = vf_splat(-INFINITY), total = {0};
  for (int32_t i = 0; i < size; i += LANES) {
    vf score = vf_load(scores + i) * scale;
    if (i < first || i + LANES > end) {
      vi slots = vi_lane_numbers() + i;
      score = vf_select((slots >= first) & (slots < end), score, vf_splat(-INFINITY));
    }
    vf_store(scores + i, score);
    greatest = vf_max(greatest, score);
  }
  float top = first < end ? vf_greatest(greatest) : 0;
  for (int32_t i = 0; i < size; i += LANES) {
    vf weight = vf_exp(vf_load(scores + i) - top);
    vf_store(scores + i, weight);
    total += weight;
  }
  partial->greatest = top;
  partial->total = vf_sum(total);
}

// The partials of `count` queries over one span, `stride` floats apart.
KERNEL void attend_span(const Attention *job, int64_t head, int64_t span, int64_t first, int64_t count, float *partials,
                        int64_t stride) {
  const Cache *cache = &job->op->cache;
  const int64_t start = span * SPAN, used = MIN(SPAN, position_of(job, first + count - 1) + 1 - start);
  const int64_t offset = span_offset(cache, head, span), line = PANEL * format_bytes(cache->format);
  const int64_t size = padded_head(cache), slots = ROUND_UP(used, PANEL);
  _Alignas(CACHE_LINE) float scores[QUERY_BLOCK][SPAN];
  Pair pairs[QUERY_BLOCK] = {{0}};

  for (int64_t i = 0; i < count; i++)
    pairs[i] = (Pair){head_row(job, job->op->queries, head, first + i), scores[i]};
  multiply_dense(cache->format, (Panels){cache->keys + offset, size * line, slots, cache->head_size}, 0, slots, pairs,
                 count);
  for (int64_t i = 0; i < count; i++) {
    Partial *partial = (Partial *)(partials + i * stride);
    int64_t from = MAX(0, earliest_seen(job, first + i) - start);
    int64_t to = MIN(SPAN, position_of(job, first + i) + 1 - start);
    weigh(scores[i], slots, (int32_t)from, (int32_t)to, (float)job->op->scale, partial);
    pairs[i] = (Pair){scores[i], partial->weighted};
  }
  multiply_dense(cache->format, (Panels){cache->values + offset, SPAN * line, size, used}, 0, size, pairs, count);
}

INLINE void merge(Partial *into, const Partial *next, int64_t size) {
  if (next->total == 0)
    return;
  if (into->total == 0) {
    memcpy(into, next, sizeof(Partial) + (size_t)size * sizeof(float));
    return;
  }
  float greatest = MAX(into->greatest, next->greatest);
  vf factors = vf_exp((vf){into->greatest, next->greatest, greatest, greatest} - greatest);
  float old = factors[0], new = factors[1];
  into->greatest = greatest;
  into->total = into->total * old + next->total * new;
  for (int64_t i = 0; i < size; i += LANES)
    vf_store(into->weighted + i, vf_load(into->weighted + i) * old + vf_load(next->weighted + i) * new);
}

INLINE void finish(const Attention *job, int64_t head, int64_t query, const Partial *partial) {
  float *out = head_row(job, job->op->out, head, query), inverse = 1.0f / partial->total;
  for (int64_t i = 0, left = job->op->cache.head_size; left > 0; i += LANES, left -= LANES)
    vf_store_some(out + i, vf_load(partial->weighted + i) * inverse, left);
}

// Many tokens: a task takes a block of queries through all its spans.
KERNEL void attend_block(const void *argument, int64_t task) {
  const Attention *job = argument;
  const int64_t head = task / job->blocks, first = task % job->blocks * QUERY_BLOCK, stride = job->partial_floats;
  const int64_t count = MIN(QUERY_BLOCK, job->queries - first), size = padded_head(&job->op->cache);
  _Alignas(CACHE_LINE) float merged[QUERY_BLOCK * (PANEL + MAX_HEAD_SIZE)], latest[QUERY_BLOCK * (PANEL + MAX_HEAD_SIZE)];
  int64_t span = earliest_seen(job, first) / SPAN;
  attend_span(job, head, span, first, count, merged, stride);
  while (++span * SPAN <= position_of(job, first + count - 1)) {
    attend_span(job, head, span, first, count, latest, stride);
    for (int64_t i = 0; i < count; i++)
      merge((Partial *)(merged + i * stride), (Partial *)(latest + i * stride), size);
  }
  for (int64_t i = 0; i < count; i++)
    finish(job, head, first + i, (Partial *)(merged + i * stride));
}

// A few tokens: a task takes one span, so that a long cache keeps every thread busy.
KERNEL void attend_split(const void *argument, int64_t task) {
  const Attention *job = argument;
  const int64_t head = task / job->spans, index = task % job->spans, span = job->first_span + index;
  const int64_t stride = job->spans * job->partial_floats;
  float *partials = job->partials + head * job->queries * stride + index * job->partial_floats;
  int64_t first = 0;
  for (; position_of(job, first) < span * SPAN; first++)
    ((Partial *)(partials + first * stride))->total = 0;
  for (; first < job->queries; first += QUERY_BLOCK)
    attend_span(job, head, span, first, MIN(QUERY_BLOCK, job->queries - first), partials + first * stride, stride);
}

KERNEL void merge_split(const void *record, const Runtime *runtime, int64_t index) {
  const Attention *job = record;
  float *partials = job->partials + index * job->spans * job->partial_floats;
  for (int64_t span = 1; span < job->spans; span++)
    merge((Partial *)partials, (Partial *)(partials + span * job->partial_floats), padded_head(&job->op->cache));
  finish(job, index / job->queries, index % job->queries, (Partial *)partials);
}

KERNEL bool attend(Runtime *runtime, const void *record) {
  const Attend *op = record;
  const int64_t heads = op->cache.heads, group = op->queries.width / op->cache.head_size / heads;
  const int64_t queries = runtime->count * group;
  Attention job = {.op = op, .position = runtime->position, .group = group, .queries = queries};
  job.blocks = DIVIDE_UP(queries, QUERY_BLOCK);
  job.partial_floats = PANEL + padded_head(&op->cache);
  job.first_span = earliest_seen(&job, 0) / SPAN;
  job.spans = position_of(&job, queries - 1) / SPAN + 1 - job.first_span;

  if (runtime->count > MAX_SPLIT_TOKENS || job.spans == 1) {
    pool_for(runtime->pool, heads * job.blocks, attend_block, &job);
    return true;
  }
  job.partials = runtime_scratch(runtime, (size_t)(heads * queries * job.spans * job.partial_floats) * sizeof(float));
  if (!job.partials)
    return false;
  pool_for(runtime->pool, heads * job.spans, attend_split, &job);
  return for_each(runtime, heads * queries, job.spans * job.partial_floats, merge_split, &job);
}
