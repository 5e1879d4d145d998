// A pool of threads for the kernels of one library.

#pragma once

#include <stdint.h>

// A bundle's loader looks these up by name. An export defines this as nothing, and keeps them to itself.
#ifndef POOL_API
#define POOL_API __attribute__((visibility("default")))
#endif

typedef struct Pool Pool;

// The calling thread counts as one of `size`. If the system refuses a thread, the pool is smaller.
POOL_API Pool *precast_open_pool(int size);
// Kernels that this thread calls from now on use `pool`.
POOL_API void precast_use_pool(Pool *pool);
POOL_API void precast_close_pool(Pool *pool);

// While there is room, a launch adds its nanoseconds to `real`, and logs its count of tasks and then those of each.
typedef struct {
  int64_t threads, room, used, real, log[];
} Imagined;

// For a profile: until this gets NULL, the calling thread's kernels cut their work as they would for such a machine.
POOL_API void precast_imagine_threads(Imagined *machine);

// The size of the pool that this thread uses.
int precast_count_threads(void);
