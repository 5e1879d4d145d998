// Files, memory and cores: in windows.c, or else in posix.c and resources.c. A cause is a value of errno, or 0.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <time.h>

// An empty file gives NULL, and no cause.
int pc_map_file(const char *path, const char **bytes, size_t *size);
void pc_unmap_file(const char *bytes, size_t size);
int pc_pin(const char *bytes, size_t size);
// Asks for huge pages, since kernels sweep far more than a TLB covers, or if `sparse` for no read-ahead.
void pc_advise(const char *bytes, size_t size, bool sparse);

// Zeroed pages that use no physical memory until they are written, or NULL.
char *pc_reserve(size_t size);
void pc_release(char *memory, size_t size);

typedef struct {
  size_t usable;  // What the affinity mask and any quota allow. A quota of less than a core gives 0.
  size_t fast;    // One thread of each core, and no efficiency core.
} pc_cores;

pc_cores pc_count_cores(void);

// A launch lasts as long as its slowest task. Yet fewer than four threads cannot keep memory busy, so any count then.
static inline size_t pc_default_threads(void) {
  pc_cores cores = pc_count_cores();
  size_t wanted = cores.fast > 4 ? cores.fast : 4;
  return !cores.usable ? 1 : cores.usable < wanted ? cores.usable : wanted;
}

size_t pc_usable_memory(void);
struct tm pc_local_time(void);
