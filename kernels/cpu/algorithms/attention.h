// Attention, page by page. Each page gives a partial softmax, and the partials are merged from left to right.
// Pages lie at absolute positions, so the result is the same whether one thread walks them or many share them out.
#pragma once
#include "dense.h"
#include "kv_cache.h"

enum { QUERY_BLOCK = 24, ATTENTION_TASKS_PER_THREAD = 2 };

// Values weighted by e^(score - greatest), and the sum of those weights. A total of 0 means that nothing was seen.
typedef struct {
  float greatest, total, padding[PANEL - 2];
  float weighted[];
} Partial;

// One chunk's attention. A KV head's queries are numbered by token, and within a token by the heads that share it.
typedef struct {
  const Attend *op;
  const Runtime *runtime;
  int64_t chunk, first_row, position, group, queries, block_queries, blocks, partial_floats;
  int64_t first_page, pages;
  int64_t seen_by_all; // The chunk's last position if it is bidirectional, and otherwise 0.
  bool is_split; // Whether each page of a block of queries is a task of its own.
  int64_t first_task, first_merge;
  float *partials; // [head][query][page], when it is split.
} Attention;

INLINE int64_t position_of(const Attention *job, int64_t query) { return job->position + query / job->group; }

INLINE int64_t earliest_seen(const Attention *job, int64_t query) {
  return job->op->cache.window ? MAX(0, position_of(job, query) - job->op->cache.window + 1) : 0;
}

INLINE int64_t latest_seen(const Attention *job, int64_t query) {
  return MAX(position_of(job, query), job->seen_by_all);
}

INLINE float *head_row(const Attention *job, Rows rows, int64_t head, int64_t query) {
  float *row = row_of(rows, job->first_row + query / job->group);
  return row + (head * job->group + query % job->group) * job->op->cache.head_size;
}

INLINE HeadPage page_of(const Attention *job, int64_t index, int64_t head) {
  return head_page(job->runtime, &job->op->cache, job->chunk, index, head);
}

// Turns scores into weights in place; those outside `first` to `end` become 0, whatever the page holds there.
INLINE void weigh(float *scores, int64_t size, int32_t first, int32_t end, const Attend *op, Partial *partial,
                  const HeadPage *page, bool is_int8) {
  const float scale = (float)op->scale, cap = (float)op->softcap;
  vf greatest = vf_splat(-INFINITY), total = {0};
  for (int32_t i = 0; i < size; i += LANES) {
    vf score = vf_load(scores + i) * (is_int8 ? vf_load(page->key_scales + i) * scale : vf_splat(scale));
    if (cap > 0)
      score = vf_softcap(score, cap);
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
    vf_store(scores + i, is_int8 ? weight * vf_load(page->value_scales + i) : weight);
    total += weight;
  }
  partial->greatest = top;
  partial->total = vf_sum(total);
}

// The partials of `count` queries over one page, `stride` floats apart. Meanwhile `next_keys` are fetched.
KERNEL void attend_page(const Attention *job, int64_t head, int64_t index, int64_t first, int64_t count,
                        float *partials, int64_t stride, const uint8_t *next_keys) {
  const Cache *cache = &job->op->cache;
  const HeadPage page = page_of(job, index, head);
  const int64_t start = index * PAGE_TOKENS, used = MIN(PAGE_TOKENS, latest_seen(job, first + count - 1) + 1 - start);
  const int64_t line = PANEL * format_bytes(cache->format), size = padded_head(cache), slots = ROUND_UP(used, PANEL);
  const bool is_int8 = cache->format == INT8;
  _Alignas(CACHE_LINE) float scores[QUERY_BLOCK][PAGE_TOKENS];
  Pair pairs[QUERY_BLOCK] = {{0}};

  for (const uint8_t *scales = (const uint8_t *)page.key_scales; scales < page.values; scales += CACHE_LINE)
    __builtin_prefetch(scales);
  for (int64_t i = 0; i < count; i++)
    pairs[i] = (Pair){head_row(job, is_int8 ? job->op->out : job->op->queries, head, first + i), scores[i]};
  Panels keys = {page.keys, size * line, slots, cache->head_size, page.values};
  multiply_dense(cache->format, keys, 0, slots, pairs, count);
  for (int64_t i = 0; i < count; i++) {
    Partial *partial = (Partial *)(partials + i * stride);
    int32_t from = (int32_t)MAX(0, earliest_seen(job, first + i) - start);
    int32_t to = (int32_t)MIN(PAGE_TOKENS, latest_seen(job, first + i) + 1 - start);
    if (is_int8)
      weigh(scores[i], slots, from, to, job->op, partial, &page, true);
    else
      weigh(scores[i], slots, from, to, job->op, partial, &page, false);
    pairs[i] = (Pair){scores[i], partial->weighted};
  }
  Panels values = {page.values, PAGE_TOKENS * line, size, used, next_keys};
  multiply_dense(cache->format, values, 0, size, pairs, count);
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
  const Cache *cache = &job->op->cache;
  const float *sinks = job->op->sinks;
  const float sunk = sinks ? expf(sinks[head * job->group + query % job->group] - partial->greatest) : 0;
  float *out = head_row(job, job->op->out, head, query), inverse = 1.0f / (partial->total + sunk);
  for (int64_t i = 0, left = cache->head_size; left > 0; i += LANES, left -= LANES)
    vf_store_some(out + i, vf_load(partial->weighted + i) * inverse, left);
  if (cache->format == INT8)
    hadamard(out, out, cache->head_size, cache->hadamard_size);
}

// Many tokens: a task takes a block of queries through all its pages.
KERNEL void attend_block(const Attention *job, int64_t task) {
  const int64_t head = task / job->blocks, first = task % job->blocks * job->block_queries;
  const int64_t stride = job->partial_floats;
  const int64_t count = MIN(job->block_queries, job->queries - first), size = padded_head(&job->op->cache);
  const int64_t first_page = earliest_seen(job, first) / PAGE_TOKENS;
  const int64_t last_page = latest_seen(job, first + count - 1) / PAGE_TOKENS;
  _Alignas(CACHE_LINE) float merged[QUERY_BLOCK * (PANEL + MAX_HEAD_SIZE)];
  _Alignas(CACHE_LINE) float latest[QUERY_BLOCK * (PANEL + MAX_HEAD_SIZE)];
  for (int64_t index = first_page; index <= last_page; index++) {
    HeadPage next = index < last_page ? page_of(job, index + 1, head)
                                      : page_of(job, first_page, (task + 1) / job->blocks % job->op->cache.heads);
    attend_page(job, head, index, first, count, index == first_page ? merged : latest, stride, next.keys);
    for (int64_t i = 0; i < count && index > first_page; i++)
      merge((Partial *)(merged + i * stride), (Partial *)(latest + i * stride), size);
  }
  for (int64_t i = 0; i < count; i++)
    finish(job, head, first + i, (Partial *)(merged + i * stride));
}

// A few tokens: a task takes one head of one page, so that a long cache keeps every thread busy.
KERNEL void attend_split(const Attention *job, int64_t task_and_block) {
  const int64_t task = task_and_block / job->blocks;
  const int64_t heads = job->op->cache.heads, head = task % heads, index = job->first_page + task / heads;
  const int64_t stride = job->pages * job->partial_floats, next_task = MIN(task + 1, heads * job->pages - 1);
  const HeadPage next = page_of(job, job->first_page + next_task / heads, next_task % heads);
  float *partials = job->partials + head * job->queries * stride + task / heads * job->partial_floats;
  int64_t first = task_and_block % job->blocks * job->block_queries;
  const int64_t end = MIN(first + job->block_queries, job->queries);
  for (; first < end && latest_seen(job, first) < index * PAGE_TOKENS; first++)
    ((Partial *)(partials + first * stride))->total = 0;
  if (first < end)
    attend_page(job, head, index, first, end - first, partials + first * stride, stride, next.keys);
}

KERNEL void attend_task(const void *jobs, int64_t task) {
  const Attention *job = jobs;
  job += job->runtime->chunk_count - 1;
  while (job->first_task > task)
    job--;
  (job->is_split ? attend_split : attend_block)(job, task - job->first_task);
}

KERNEL void merge_split(const void *jobs, const Runtime *runtime, int64_t task) {
  const Attention *job = (const Attention *)jobs + runtime->chunk_count - 1;
  while (job->first_merge > task)
    job--;
  const int64_t index = task - job->first_merge;
  float *partials = job->partials + index * job->pages * job->partial_floats;
  for (int64_t page = 1; page < job->pages; page++)
    merge((Partial *)partials, (Partial *)(partials + page * job->partial_floats), padded_head(&job->op->cache));
  finish(job, index / job->queries, index % job->queries, (Partial *)partials);
}

// A rotated query waits in `out`, where nothing is written until its last page has been read.
KERNEL void rotate_queries(const void *record, const Runtime *runtime, int64_t row) {
  const Attend *op = record;
  hadamard(row_of(op->out, row), row_of(op->queries, row), op->queries.width, op->cache.hadamard_size);
}

INLINE Attention plan_attention(const Runtime *runtime, const Attend *op, int64_t index) {
  const Chunk *chunk = runtime->chunks + index;
  Attention job = {.op = op, .runtime = runtime, .chunk = index, .first_row = chunk->first_row};
  job.position = chunk->position;
  job.seen_by_all = chunk->sees_ahead[op->cache.window > 0] ? chunk->position + chunk->tokens - 1 : 0;
  job.group = op->queries.width / op->cache.head_size / op->cache.heads;
  job.queries = chunk->tokens * job.group;
  job.partial_floats = PANEL + padded_head(&op->cache);
  job.first_page = earliest_seen(&job, 0) / PAGE_TOKENS;
  job.pages = DIVIDE_UP(chunk->position + chunk->tokens, PAGE_TOKENS) - job.first_page;
  job.is_split = chunk->tokens <= MAX_DECODE_TOKENS && job.pages > 1;
  // A block reads its keys once, so blocks are as large as still leaves every thread some.
  const int64_t tasks_per_block = op->cache.heads * (job.is_split ? job.pages : 1) * runtime->chunk_count;
  const int64_t wanted_blocks = DIVIDE_UP(ATTENTION_TASKS_PER_THREAD * pool_threads(runtime->pool), tasks_per_block);
  job.block_queries = MIN(QUERY_BLOCK, DIVIDE_UP(job.queries, wanted_blocks));
  job.blocks = DIVIDE_UP(job.queries, job.block_queries);
  return job;
}

INLINE int64_t split_floats(const Attention *job) {
  return job->is_split ? job->op->cache.heads * job->queries * job->pages * job->partial_floats : 0;
}

KERNEL bool attend(Runtime *runtime, const void *record) {
  const Attend *op = record;
  int64_t floats = 0, tasks = 0, merges = 0;
  for (int64_t c = 0; c < runtime->chunk_count; c++) {
    Attention job = plan_attention(runtime, op, c);
    floats += split_floats(&job);
  }
  size_t bytes = (size_t)floats * sizeof(float) + (size_t)runtime->chunk_count * sizeof(Attention);
  float *partials = runtime_scratch(runtime, bytes);
  if (!partials)
    return false;
  Attention *jobs = (Attention *)(partials + floats);
  for (int64_t c = 0; c < runtime->chunk_count; c++) {
    Attention *job = jobs + c;
    *job = plan_attention(runtime, op, c);
    job->first_task = tasks;
    job->first_merge = merges;
    job->partials = partials;
    tasks += op->cache.heads * job->blocks * (job->is_split ? job->pages : 1);
    merges += job->is_split ? op->cache.heads * job->queries : 0;
    partials += split_floats(job);
  }

  if (op->cache.format == INT8)
    for_each(runtime, runtime->count, op->queries.width, rotate_queries, op);
  pool_for(runtime->pool, tasks, attend_task, jobs);
  return !merges || for_each(runtime, merges, floats / merges, merge_split, jobs);
}
