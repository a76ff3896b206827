// A job is done when its tasks are, not when every thread has checked in. So a thread that has lost its core holds
// nobody up unless it is in the middle of a task, and too many threads slow a step only in proportion.
//
// A job costs each thread a few lanes and the leader one sweep of them all, so the total grows as the threads do.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
  SHARING_UNIT = 128, // Two cache lines, which many CPUs fetch together.
  FRUITLESS_THEFTS = 3,
  SPINS_BEFORE_YIELD = 256,
  AWAKE_NANOSECONDS = 2000000, // Long enough to bridge the sampling between two tokens.
  STACK_BYTES = 1 << 20,
};

// A thread's share of the job: its next index in the low half, its end in the high half.
typedef struct {
  alignas(SHARING_UNIT) _Atomic uint64_t range;
  Pool *pool;
  pthread_t thread;
} Lane;

struct Pool {
  int threads;
  pthread_mutex_t mutex;
  pthread_cond_t woken;
  PoolModel *model;
  alignas(SHARING_UNIT) _Atomic uint64_t generation; // Idle threads spin on it, so it has its line to itself.
  alignas(SHARING_UNIT) Task task;
  const void *job;
  _Atomic int busy_lanes;
  atomic_bool has_sleepers, stopping;
  alignas(SHARING_UNIT) _Atomic int64_t done;
  Lane lanes[];
};

static void relax(int spins) {
  if (spins >= SPINS_BEFORE_YIELD) {
    sched_yield();
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// The owner takes from the front and thieves from the back, so that the owner's reads stay one stream.
static int64_t claim(Lane *lane, bool is_owner) {
  uint64_t range = atomic_load_explicit(&lane->range, memory_order_relaxed);
  for (;;) {
    uint32_t next = (uint32_t)range, end = (uint32_t)(range >> 32);
    if (next == end)
      return -1;
    if (atomic_compare_exchange_weak(&lane->range, &range, is_owner ? range + 1 : range - (1ull << 32)))
      return is_owner ? next : end - 1;
  }
}

// The task is read only after a claim: until that is reported done, the leader cannot replace the job.
static int64_t drain(Pool *pool, int lane, bool is_owner) {
  int64_t finished = 0;
  for (int64_t index; (index = claim(&pool->lanes[lane], is_owner)) >= 0; finished++)
    pool->task(pool->job, index);
  return finished;
}

static void report(Pool *pool, int64_t finished) {
  if (finished)
    atomic_fetch_add(&pool->done, finished);
}

// Its own lane, and then those 1, 3, 7 … further on, since slow cores are often neighbours.
static void work(Pool *pool, int own) {
  int64_t finished = drain(pool, own, true);
  if (!finished)
    return;
  const int lanes = atomic_load_explicit(&pool->busy_lanes, memory_order_relaxed);
  for (int distance = 1, fruitless = 0; distance < lanes && fruitless < FRUITLESS_THEFTS; distance = 2 * distance + 1) {
    const int64_t stolen = drain(pool, (own + distance) % lanes, false);
    finished += stolen;
    fruitless += !stolen;
  }
  report(pool, finished);
}

static void sleep_until_after(Pool *pool, uint64_t seen) {
  pthread_mutex_lock(&pool->mutex);
  for (;;) {
    atomic_store(&pool->has_sleepers, true);
    if (atomic_load(&pool->generation) != seen)
      break;
    pthread_cond_wait(&pool->woken, &pool->mutex);
  }
  pthread_mutex_unlock(&pool->mutex);
}

static uint64_t await_job(Pool *pool, uint64_t seen) {
  int64_t deadline = 0;
  uint64_t generation;
  for (int spins = 0; (generation = atomic_load(&pool->generation)) == seen; spins++) {
    relax(spins);
    if (spins == SPINS_BEFORE_YIELD)
      deadline = nanoseconds() + AWAKE_NANOSECONDS;
    else if (spins > SPINS_BEFORE_YIELD && nanoseconds() > deadline)
      sleep_until_after(pool, seen);
  }
  return generation;
}

static void announce(Pool *pool) {
  atomic_fetch_add(&pool->generation, 1);
  if (atomic_load(&pool->has_sleepers)) {
    pthread_mutex_lock(&pool->mutex);
    atomic_store(&pool->has_sleepers, false);
    pthread_cond_broadcast(&pool->woken);
    pthread_mutex_unlock(&pool->mutex);
  }
}

static void *serve(void *argument) {
  Lane *lane = argument;
  Pool *pool = lane->pool;
  for (uint64_t seen = 0; !atomic_load(&pool->stopping);) {
    seen = await_job(pool, seen);
    work(pool, (int)(lane - pool->lanes));
  }
  return NULL;
}

Pool *pool_start(int threads, PoolModel *model) {
  size_t size = sizeof(Pool) + (size_t)threads * sizeof(Lane);
  void *memory;
  if (posix_memalign(&memory, SHARING_UNIT, size))
    return NULL;
  Pool *pool = memset(memory, 0, size);
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->woken, NULL);

  if ((pool->model = model)) {
    pool->threads = threads;
    return pool;
  }

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t all, before; // Signals belong to the interpreter's threads.
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pool->threads = 1; pool->threads < threads; pool->threads++) {
    Lane *lane = &pool->lanes[pool->threads];
    lane->pool = pool;
    if (pthread_create(&lane->thread, &attributes, serve, lane))
      break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);

  if (pool->threads == threads)
    return pool;
  pool_stop(pool);
  return NULL;
}

void pool_stop(Pool *pool) {
  atomic_store(&pool->stopping, true);
  announce(pool);
  for (int i = 1; i < pool->threads && !pool->model; i++)
    pthread_join(pool->lanes[i].thread, NULL);
  pthread_cond_destroy(&pool->woken);
  pthread_mutex_destroy(&pool->mutex);
  free(pool);
}

int pool_threads(const Pool *pool) { return pool->threads; }

static void run_here(int64_t count, Task task, const void *job) {
  for (int64_t index = 0; index < count; index++)
    task(job, index);
}

static void run_modelled(Pool *pool, int64_t count, Task task, const void *job) {
  const int64_t began = nanoseconds();
  run_here(count, task, job);
  const double seconds = (double)(nanoseconds() - began) * 1e-9;
  const int64_t rounds = (count + pool->threads - 1) / pool->threads;
  pool->model->barriers++;
  pool->model->tasks += (double)count;
  pool->model->task_seconds += seconds;
  pool->model->parallel_seconds += seconds / (double)count * (double)rounds;
}

void pool_for(Pool *pool, int64_t count, Task task, const void *job) {
  if (count <= 1 || pool->threads == 1)
    return run_here(count, task, job);
  if (pool->model)
    return run_modelled(pool, count, task, job);
  const int lanes = count < pool->threads ? (int)count : pool->threads;
  pool->task = task;
  pool->job = job;
  atomic_store_explicit(&pool->busy_lanes, lanes, memory_order_relaxed);
  atomic_store_explicit(&pool->done, 0, memory_order_relaxed);
  for (int i = 0; i < lanes; i++) {
    uint64_t first = (uint64_t)(count * i / lanes), end = (uint64_t)(count * (i + 1) / lanes);
    atomic_store_explicit(&pool->lanes[i].range, end << 32 | first, memory_order_release);
  }
  announce(pool);
  work(pool, 0);
  // Only the leader visits every lane, for the sake of threads that are asleep or have lost their core.
  for (int lane = 1; lane < lanes && atomic_load(&pool->done) != count; lane++)
    report(pool, drain(pool, lane, false));
  for (int spins = 0; atomic_load(&pool->done) != count; spins += spins < SPINS_BEFORE_YIELD)
    relax(spins);
}
