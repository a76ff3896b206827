// The pages of a KV cache, and storing into them.
//
// A page holds one head after the other, each in the order that attention reads it: the keys, as dense panels with a
// row per position; in int8, the keys' scales and the values' scales; the values, as panels with a column per position.
#pragma once
#include "activations.h"
#include "hadamard.h"

typedef struct {
  uint8_t *keys;
  float *key_scales, *value_scales;
  uint8_t *values;
} HeadPage;

INLINE int64_t padded_head(const Cache *cache) { return ROUND_UP(cache->head_size, PANEL); }

// One head's part of the page that is entry `index` of a chunk's page table.
INLINE HeadPage head_page(const Runtime *runtime, const Cache *cache, int64_t chunk, int64_t index, int64_t head) {
  const int64_t origin = runtime->page_tables[cache->page_table * runtime->chunk_count + chunk];
  const int64_t matrix_bytes = PAGE_TOKENS * padded_head(cache) * format_bytes(cache->format);
  const int64_t scale_count = cache->format == INT8 ? PAGE_TOKENS : 0;
  uint8_t *page = cache->pages->blocks[runtime->page_tables[origin + index]];
  uint8_t *keys = page + head * 2 * (matrix_bytes + scale_count * (int64_t)sizeof(float));
  float *scales = (float *)(keys + matrix_bytes);
  return (HeadPage){keys, scales, scales + scale_count, (uint8_t *)(scales + 2 * scale_count)};
}

INLINE void store_as(Format format, void *to, vf x) {
  if (format == FLOAT32)
    vf_store(to, x);
  else if (format == FLOAT16)
    vf_store_half(to, x);
  else
    vi_store_bytes(to, vf_round(x));
}

// Rotates a key or value and brings it into the range of int8. Returns its scale, which carries on any NaN.
KERNEL float scale_for_int8(const Cache *cache, float *out, const float *x) {
  const int64_t size = cache->head_size;
  hadamard(out, x, size, cache->hadamard_size);
  const float scale = largest_magnitude(out, size, 1e-20f) / 127.0f;
  for (int64_t i = 0; i < size; i += LANES)
    vf_store(out + i, isfinite(scale) ? vf_load_some(out + i, size - i) / scale : (vf){0});
  return scale;
}

INLINE void store_token(const Cache *cache, HeadPage page, int64_t slot, const float *key, const float *value,
                        Format format) {
  const int64_t size = cache->head_size, bytes = format_bytes(format);
  float scaled_key[MAX_HEAD_SIZE], scaled_value[MAX_HEAD_SIZE];
  if (format == INT8) {
    page.key_scales[slot] = scale_for_int8(cache, scaled_key, key);
    page.value_scales[slot] = scale_for_int8(cache, scaled_value, value);
    key = scaled_key;
    value = scaled_value;
  }
  uint8_t *keys = page.keys + (slot / PANEL * padded_head(cache) * PANEL + slot % PANEL) * bytes;
  for (int64_t i = 0; i < size; i += LANES) {
    float narrowed[LANES];
    store_as(format, narrowed, vf_load_some(key + i, size - i));
    for (int64_t lane = 0; lane < MIN(LANES, size - i); lane++)
      memcpy(keys + (i + lane) * PANEL * bytes, (uint8_t *)narrowed + lane * bytes, (size_t)bytes);
    uint8_t *values = page.values + ((i / PANEL * PAGE_TOKENS + slot) * PANEL + i % PANEL) * bytes;
    store_as(format, values, vf_load_some(value + i, size - i));
  }
}

// A task takes one head of every `parts`-th panel of positions, since those in a panel share their cache lines.
INLINE int64_t store_parts(const Runtime *runtime) { return DIVIDE_UP(runtime->count, 2 * PANEL); }

KERNEL void store_head(const void *record, const Runtime *runtime, int64_t task) {
  const Store *op = record;
  const Cache *cache = &op->cache;
  const int64_t parts = store_parts(runtime), head = task / parts;
  for (int64_t c = 0; c < runtime->chunk_count; c++) {
    const Chunk *chunk = runtime->chunks + c;
    for (int64_t token = 0; token < chunk->tokens; token++) {
      const int64_t position = chunk->position + token, slot = position % PAGE_TOKENS;
      if (position / PANEL % parts != task % parts)
        continue;
      const HeadPage page = head_page(runtime, cache, c, position / PAGE_TOKENS, head);
      const float *key = row_of(op->keys, chunk->first_row + token) + head * cache->head_size;
      const float *value = row_of(op->values, chunk->first_row + token) + head * cache->head_size;
      if (cache->format == FLOAT32)
        store_token(cache, page, slot, key, value, FLOAT32);
      else if (cache->format == FLOAT16)
        store_token(cache, page, slot, key, value, FLOAT16);
      else
        store_token(cache, page, slot, key, value, INT8);
    }
  }
}

KERNEL bool store(Runtime *runtime, const void *record) {
  const Cache *cache = &((const Store *)record)->cache;
  // A key is spread over many cache lines, which makes it worth a thread sooner than its size suggests.
  const int64_t tasks = cache->heads * store_parts(runtime);
  return for_each(runtime, tasks, runtime->count * cache->head_size * 4 * PANEL, store_head, record);
}
