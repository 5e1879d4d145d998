// The thread on which a context calls its kernels. The caller's own may have too small a stack for them.

#pragma once

#include <stddef.h>

typedef struct pc_runner pc_runner;

// Returns NULL if the system refuses. `threads` becomes the number that it granted.
pc_runner *pc_open_runner(size_t *threads);
// Returns once the job has.
void pc_run(pc_runner *runner, void (*job)(void *), void *argument);
void pc_close_runner(pc_runner *runner);
