// Reads memory as fast as the threads can, to measure the limit that decoding runs against.
#pragma once
#include "packed.h"

enum { READ_CHUNK = 1 << 16 };

KERNEL void read_chunk(const void *record, int64_t index) {
  const uint8_t *data = ((const ReadThrough *)record)->data + index * READ_CHUNK;
  vi seen = {0};
  for (int64_t at = 0; at < READ_CHUNK; at += CACHE_LINE) {
    __builtin_prefetch(data + at + FETCH_DISTANCE);
    seen |= vi_load(data + at);
  }
  volatile int32_t sink = vi_greatest(seen);
  (void)sink;
}

KERNEL bool read_through(Runtime *runtime, const void *record) {
  pool_for(runtime->pool, ((const ReadThrough *)record)->bytes / READ_CHUNK, read_chunk, record);
  return true;
}
