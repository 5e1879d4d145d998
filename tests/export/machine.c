// Prints what the library makes of a machine with 16 processors, whose files are in the current folder.

#define _GNU_SOURCE

#include <sched.h>
#include <stdio.h>

#include "system.h"

FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode) { return __real_fopen(path + 1, mode); }

int __wrap_sched_getaffinity(pid_t process, size_t size, cpu_set_t *allowed) {
  CPU_ZERO(allowed);
  for (int cpu = 0; cpu < 16; cpu++) CPU_SET(cpu, allowed);
  return 0;
}

int main(void) { printf("%zu %zu\n", pc_default_threads(), pc_usable_memory()); }
