// Files, memory and cores. posix.c and windows.c each have all of this. A cause is a value of errno, or 0 for none.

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

size_t pc_usable_cores(void);
size_t pc_usable_memory(void);
struct tm pc_local_time(void);
