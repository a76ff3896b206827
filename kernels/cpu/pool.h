// A persistent thread pool. The calling thread leads: it hands out one job at a time and works on it too.
#pragma once
#include <stdint.h>

typedef struct Pool Pool;
typedef void (*Task)(const void *job, int64_t index);

// Returns NULL when the memory or the threads cannot be had.
Pool *pool_start(int threads);
void pool_stop(Pool *pool);
int pool_threads(const Pool *pool);

// Calls task(job, 0 … count - 1) and returns when all are done. Neighbouring indices mostly go to one thread.
void pool_for(Pool *pool, int64_t count, Task task, const void *job);
