// The threads that share a kernel's tasks. This file is linked into every CPU library.
//
// TVM's own pool gives each thread a fixed share and waits for all of them, so one thread that loses its
// core stalls every kernel. Here a thread starts on a run of its own, which keeps its reads of the weights
// sequential, and then takes from the far end of others' runs. Nobody waits for a thread that holds no task.
// Only the launching thread looks at every run, so a launch's work is linear in the number of threads.

#include <stdatomic.h>

#include "portable.h"
#include "pool.h"
#include "race.h"
#include "read_ahead.h"

#define SPIN_NANOSECONDS 300000  // Long enough to bridge two steps; after that an idle thread sleeps.
#define MOST_MISSES 4            // A worker stops looking for tasks after this many empty runs in a row.
#define MOST_STOLEN 16           // Tasks at a time. Nobody else can help with them.

typedef struct {
  void *barrier;
  int32_t tasks;
} Launch;  // TVMParallelGroupEnv

typedef int (*Task)(int number, Launch *launch, void *closure);

typedef struct {
  _Alignas(128) _Atomic uint64_t run;  // The end in the upper half, the next task in the lower.
  _Alignas(128) Pool *pool;
  Thread thread;
  int starting;  // Whether it has yet to say what it reads in this launch.
  History history;
} Worker;

struct Pool {
  _Alignas(128) _Atomic uint64_t generation;
  Task task;
  void *closure;
  Launch launch;
  _Alignas(128) _Atomic int finished;
  _Alignas(128) _Atomic int sleepers;
  _Atomic int started, closing;
  int size;
  int stride;  // From one run that a thread tries to the next. It shares no factor with `size`.
  Mutex lock;
  Condition wake;
  Race race;
  Worker workers[];
};

static _Thread_local Pool *current_pool;
static _Thread_local Worker *current_worker;
static _Thread_local int expected_tasks;
static _Thread_local Imagined *imagined;

static int launch(Task task, void *closure, int unused);

// Generated code starts parallel loops through this pointer, which TVM's loader aims at its own pool.
POOL_API int (*__TVMBackendParallelLaunch)(Task, void *, int) = launch;

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static int holds_task(uint64_t run) { return (uint32_t)run < (uint32_t)(run >> 32); }

// A launch cannot end while one of its tasks is held, so its fields are read only after a claim.
// That makes it harmless for a thread to arrive late, even during the next launch.
static int drain(Pool *pool, Worker *owner, int own) {
  int done = 0;
  for (uint64_t run; holds_task(run = atomic_load_explicit(&owner->run, memory_order_relaxed));) {
    uint32_t next = (uint32_t)run, end = (uint32_t)(run >> 32), half = (end - next + 1) / 2;
    uint32_t count = own ? 1 : half < MOST_STOLEN ? half : MOST_STOLEN, first = own ? next : end - count;
    if (!atomic_compare_exchange_weak(&owner->run, &run, own ? run + 1 : (uint64_t)first << 32 | next)) continue;
    for (uint32_t at = first; at < first + count; at++) pool->task((int)at, &pool->launch, pool->closure);
    done += (int)count;
  }
  if (done) atomic_fetch_add(&pool->finished, done);
  return done;
}

static void work(Pool *pool, int own, int most_misses) {
  for (int tried = 0, misses = 0, at = own; tried < pool->size && misses < most_misses; tried++) {
    pool->workers[own].starting = at == own;
    misses = drain(pool, &pool->workers[at], at == own) ? 0 : misses + 1;
    at = (at + pool->stride) % pool->size;
  }
}

// Slow tasks tend to be neighbours, and a long stride brings them help from all over the pool.
static int stride_for(int size) {
  for (int stride = size * 3 / 8 + 1;; stride++) {
    int divisor = stride;
    for (int rest = size, next; rest; divisor = rest, rest = next) next = divisor % rest;
    if (divisor == 1) return stride;
  }
}

static void await_launch(Pool *pool, uint64_t seen) {
  int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
  for (unsigned turn = 1; atomic_load(&pool->generation) == seen; turn++) {
    relax();
    if (turn % 64 || nanoseconds() < deadline) continue;
    lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->generation) == seen) await(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    unlock(&pool->lock);
  }
}

static void announce(Pool *pool) {
  atomic_fetch_add(&pool->generation, 1);
  if (!atomic_load(&pool->sleepers)) return;
  lock(&pool->lock);
  wake_all(&pool->wake);
  unlock(&pool->lock);
}

static ThreadResult serve(void *argument) {
  Worker *worker = current_worker = argument;
  Pool *pool = worker->pool;
  atomic_fetch_add(&pool->started, 1);
  for (uint64_t seen = 0;;) {
    read_ahead(&worker->history, &pool->generation, seen);
    await_launch(pool, seen);
    seen = atomic_load(&pool->generation);
    if (atomic_load(&pool->closing)) return 0;
    work(pool, (int)(worker - pool->workers), MOST_MISSES);
  }
}

static int share(Task task, void *closure, int tasks) {
  Pool *pool = current_pool;
  if (!pool || pool->size == 1 || tasks <= 1) return task(0, &(Launch){NULL, 1}, closure);
  pool->task = task;
  pool->closure = closure;
  pool->launch.tasks = tasks;
  atomic_store_explicit(&pool->finished, 0, memory_order_relaxed);
  for (int at = 0; at < pool->size; at++) {
    uint64_t first = (uint64_t)tasks * at / pool->size, end = (uint64_t)tasks * (at + 1) / pool->size;
    atomic_store_explicit(&pool->workers[at].run, end << 32 | first, memory_order_release);
  }
  announce(pool);
  work(pool, 0, pool->size);
  for (unsigned turn = 1; atomic_load(&pool->finished) < tasks; turn++) {
    // The holder of the last task may be waiting for this very core.
    if (turn % 4096) relax(); else yield_core();
  }
  return 0;
}

typedef struct {
  Task task;
  void *closure;
  int tasks;
  int64_t *nanoseconds;
} Timed;

static int run_timed(int number, Launch *launch, void *closure) {
  Timed *timed = closure;
  for (int at = number; at < timed->tasks; at += launch->tasks) {
    int64_t start = nanoseconds();
    timed->task(at, &(Launch){NULL, timed->tasks}, timed->closure);
    timed->nanoseconds[at] = nanoseconds() - start;
  }
  return 0;
}

static int imagine(Task task, void *closure, int tasks) {
  if (imagined->used + tasks >= imagined->room) return share(task, closure, tasks);
  int64_t *record = imagined->log + imagined->used, start = nanoseconds();
  record[0] = tasks;
  share(run_timed, &(Timed){task, closure, tasks, record + 1}, tasks);
  imagined->used += tasks + 1;
  imagined->real += nanoseconds() - start;
  return 0;
}

static int launch(Task task, void *closure, int unused) {
  (void)unused;
  Race *race = current_pool && current_pool->race.bytes ? &current_pool->race : NULL;
  int64_t start = race ? nanoseconds() : 0;
  int status = (imagined ? imagine : share)(task, closure, expected_tasks);
  if (race) end_lap(race, nanoseconds() - start);
  return status;
}

void precast_imagine_threads(Imagined *machine) { imagined = machine; }

// Kernels call this before each parallel loop, whose length TVM does not pass on.
int precast_expect_tasks(int tasks) { return expected_tasks = tasks; }

// Comes before a launch, with the bytes that it reads if memory limits it, and otherwise 0.
int precast_count_streams(int64_t bytes) { return bytes && current_pool ? start_lap(&current_pool->race, bytes) : 1; }

// A task that memory limits says where its streams start, and how many bytes it reads of each.
int precast_expect_reads(const char *const *starts, int streams, int bytes) {
  Worker *worker = current_worker;
  if (!worker || !worker->starting) return 0;
  remember(&worker->history, starts, streams, (int64_t)bytes * (worker->pool->launch.tasks / worker->pool->size + 1));
  return worker->starting = 0;
}

// For kernels that cut little work more finely.
int precast_count_threads(void) { return imagined ? (int)imagined->threads : current_pool ? current_pool->size : 1; }

Pool *precast_open_pool(int size) {
  Pool *pool = allocate_aligned(_Alignof(Pool), sizeof(Pool) + (size_t)size * sizeof(Worker));
  if (!pool) return NULL;
  *pool = (Pool){.size = 1, .lock = MUTEX_INITIALIZER, .wake = CONDITION_INITIALIZER};
  for (int at = 0; at < size; at++) pool->workers[at] = (Worker){.pool = pool};
  while (pool->size < size) {
    Worker *worker = &pool->workers[pool->size];
    if (!start_thread(&worker->thread, serve, worker)) break;
    pool->size++;
  }
  pool->stride = stride_for(pool->size);
  // A thread may allocate as it starts, for its thread-local variables, and an open pool must take no more memory.
  while (atomic_load(&pool->started) < pool->size - 1) yield_core();
  return pool;
}

void precast_use_pool(Pool *pool) {
  if (__TVMBackendParallelLaunch != launch) __TVMBackendParallelLaunch = launch;
  current_pool = pool;
}

void precast_close_pool(Pool *pool) {
  if (current_pool == pool) current_pool = NULL;
  atomic_store(&pool->closing, 1);
  announce(pool);
  for (int at = 1; at < pool->size; at++) join_thread(pool->workers[at].thread);
  free_aligned(pool);
}
