// A persistent thread pool. The calling thread leads: it hands out one job at a time and works on it too.
#pragma once
#include <stdint.h>

typedef struct Pool Pool;
typedef void (*Task)(const void *job, int64_t index);

// What a pool of that many threads would do. `parallel_seconds` takes equal tasks, shared out at no cost.
typedef struct { double barriers, tasks, task_seconds, parallel_seconds; } PoolModel;

// Returns NULL when the memory or the threads cannot be had. With a `model` it starts none, and counts there instead.
Pool *pool_start(int threads, PoolModel *model);
void pool_stop(Pool *pool);
int pool_threads(const Pool *pool);

// Calls task(job, 0 … count - 1) and returns when all are done. Neighbouring indices mostly go to one thread.
void pool_for(Pool *pool, int64_t count, Task task, const void *job);
