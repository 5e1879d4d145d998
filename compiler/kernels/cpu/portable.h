// The few POSIX calls that threads need. Windows gets them from its own, so that no library comes between.

#pragma once

#include <stdint.h>
#include <stdlib.h>

#define STACK_BYTES (16 << 20)  // Kernels unpack weights onto the stack.

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

typedef SRWLOCK Mutex;
typedef CONDITION_VARIABLE Condition;
typedef HANDLE Thread;
typedef unsigned ThreadResult;

#define MUTEX_INITIALIZER SRWLOCK_INIT
#define CONDITION_INITIALIZER CONDITION_VARIABLE_INIT

static inline void lock(Mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void unlock(Mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static inline void await(Condition *change, Mutex *mutex) { SleepConditionVariableSRW(change, mutex, INFINITE, 0); }
static inline void wake_all(Condition *change) { WakeAllConditionVariable(change); }
static inline void yield_core(void) { SwitchToThread(); }
static inline void *allocate_aligned(size_t alignment, size_t size) { return _aligned_malloc(size, alignment); }
static inline void free_aligned(void *memory) { _aligned_free(memory); }

static inline int start_thread(Thread *thread, ThreadResult (*body)(void *), void *argument) {
  *thread = (HANDLE)_beginthreadex(NULL, STACK_BYTES, body, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return *thread != NULL;
}

static inline void join_thread(Thread thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

static inline int64_t nanoseconds(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return (int64_t)((double)ticks.QuadPart * 1e9 / (double)rate.QuadPart);
}

#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
typedef pthread_t Thread;
typedef void *ThreadResult;

#define MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define CONDITION_INITIALIZER PTHREAD_COND_INITIALIZER

static inline void lock(Mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void unlock(Mutex *mutex) { pthread_mutex_unlock(mutex); }
static inline void await(Condition *change, Mutex *mutex) { pthread_cond_wait(change, mutex); }
static inline void wake_all(Condition *change) { pthread_cond_broadcast(change); }
static inline void yield_core(void) { sched_yield(); }
static inline void *allocate_aligned(size_t alignment, size_t size) { return aligned_alloc(alignment, size); }
static inline void free_aligned(void *memory) { free(memory); }

static inline int start_thread(Thread *thread, ThreadResult (*body)(void *), void *argument) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  int refused = pthread_create(thread, &attributes, body, argument);
  pthread_attr_destroy(&attributes);
  return !refused;
}

static inline void join_thread(Thread thread) { pthread_join(thread, NULL); }

static inline int64_t nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}
#endif
