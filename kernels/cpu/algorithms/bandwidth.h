// Reads memory as fast as the threads can, to measure the limit that decoding runs against.
#pragma once
#include "packed.h"

enum { READ_CHUNK = 1 << 16 };

INLINE int64_t chunks_in_a_stream(const ReadThrough *op) { return op->bytes / STREAMS / READ_CHUNK; }

KERNEL void read_chunk(const void *record, int64_t index) {
  const ReadThrough *op = record;
  const int64_t stream_bytes = chunks_in_a_stream(op) * READ_CHUNK;
  vi seen = {0};
  for (int64_t at = index * READ_CHUNK; at < (index + 1) * READ_CHUNK; at += CACHE_LINE)
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
      __builtin_prefetch(op->data + stream * stream_bytes + at + FETCH_DISTANCE);
      seen |= vi_load(op->data + stream * stream_bytes + at);
    }
  volatile int32_t sink = vi_greatest(seen);
  (void)sink;
}

KERNEL bool read_through(Runtime *runtime, const void *record) {
  pool_for(runtime->pool, chunks_in_a_stream(record), read_chunk, record);
  return true;
}
