#include "runner.h"

#include <fenv.h>
#include <stdbool.h>

#include "pool.h"
#include "portable.h"

struct pc_runner {
  Thread thread;
  Mutex lock;
  Condition change;
  void (*job)(void *);
  void *argument;
  bool closing;
  Pool *pool;
  size_t threads;
};

// It sleeps between jobs and does not spin, which leaves its core to the caller.
static ThreadResult serve(void *argument) {
  pc_runner *runner = argument;
  while (!runner->closing) {
    lock(&runner->lock);
    while (!runner->job) await(&runner->change, &runner->lock);
    runner->job(runner->argument);
    runner->job = NULL;
    unlock(&runner->lock);
    wake_all(&runner->change);
  }
  return 0;
}

static void open_pool(void *argument) {
  pc_runner *runner = argument;
  // Threads inherit their maker's rounding, and a program built with -ffast-math flushes small values to zero.
  fesetenv(FE_DFL_ENV);
  runner->pool = precast_open_pool((int)runner->threads);
  precast_use_pool(runner->pool);
  runner->threads = (size_t)precast_count_threads();
}

static void close_pool(void *argument) {
  pc_runner *runner = argument;
  if (runner->pool) precast_close_pool(runner->pool);
  runner->closing = true;
}

pc_runner *pc_open_runner(size_t *threads) {
  pc_runner *runner = malloc(sizeof *runner);
  if (!runner) return NULL;
  *runner = (pc_runner){.lock = MUTEX_INITIALIZER, .change = CONDITION_INITIALIZER, .threads = *threads};
  if (!start_thread(&runner->thread, serve, runner)) {
    free(runner);
    return NULL;
  }
  pc_run(runner, open_pool, runner);
  *threads = runner->threads;
  return runner;
}

void pc_run(pc_runner *runner, void (*job)(void *), void *argument) {
  lock(&runner->lock);
  runner->job = job;
  runner->argument = argument;
  wake_all(&runner->change);
  while (runner->job) await(&runner->change, &runner->lock);
  unlock(&runner->lock);
}

void pc_close_runner(pc_runner *runner) {
  if (!runner) return;
  pc_run(runner, close_pool, runner);
  join_thread(runner->thread);
  free(runner);
}
