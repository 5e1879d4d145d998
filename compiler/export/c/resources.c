// The cores and the memory that this process may use, by the rules of runtime/host/resources.py. Not for Windows.

#define _GNU_SOURCE

#include "system.h"

#ifndef _WIN32
#include <stdint.h>
#include <unistd.h>

static size_t installed_memory(void) { return (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE); }

#ifdef __APPLE__
#include <sys/sysctl.h>

pc_cores pc_count_cores(void) {
  int usable = (int)sysconf(_SC_NPROCESSORS_ONLN), fast = usable;
  sysctlbyname("hw.perflevel0.physicalcpu", &fast, &(size_t){sizeof fast}, NULL, 0);
  return (pc_cores){(size_t)usable, (size_t)fast};
}

size_t pc_usable_memory(void) { return installed_memory(); }

#else
#include <limits.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  char text[PATH_MAX];
} File;

// Returns the start of a file whose path is given as to printf, or an empty text if there is none.
__attribute__((format(printf, 2, 3))) static char *read_file(File *into, const char *path, ...) {
  va_list parts;
  va_start(parts, path);
  vsnprintf(into->text, sizeof into->text, path, parts);
  va_end(parts);
  FILE *file = fopen(into->text, "re");
  into->text[file ? fread(into->text, 1, sizeof into->text - 1, file) : 0] = 0;
  if (file) fclose(file);
  return into->text;
}

// Lowers an amount to the limit of this process's cgroup, and of each above it. A second number is a period.
static size_t within_cgroups(size_t amount, const char *name) {
  File memberships, file;
  char *line = strstr(read_file(&memberships, "/proc/self/cgroup"), "0::/"), *own = line ? line + 3 : (char[]){"/"};
  own[strcspn(own, "\n")] = 0;
  for (char *end = own + strlen(own); end; end = strrchr(own, '/')) {
    *end = 0;
    size_t limit, period = 1;
    int found = sscanf(read_file(&file, "/sys/fs/cgroup%s/%s", own, name), "%zu %zu", &limit, &period);
    if (found > 0 && period && limit / period < amount) amount = limit / period;
  }
  return amount;
}

// Whether ranges such as 0-3,8 have a number.
static bool lists(char *ranges, long number) {
  for (; *ranges >= '0' && *ranges <= '9'; ranges += *ranges == ',') {
    long first = strtol(ranges, &ranges, 10), last = *ranges == '-' ? strtol(ranges + 1, &ranges, 10) : first;
    if (first <= number && number <= last) return true;
  }
  return false;
}

static size_t count_fast(const cpu_set_t *allowed) {
  // Intel lists its efficiency cores, and ARM gives each core a capacity.
  File slow, file;
  read_file(&slow, "/sys/devices/cpu_atom/cpus");
  int capacities[CPU_SETSIZE], most = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    bool counts = CPU_ISSET(cpu, allowed) && !lists(slow.text, cpu);
    capacities[cpu] = counts ? atoi(read_file(&file, "/sys/devices/system/cpu/cpu%d/cpu_capacity", cpu)) : -1;
    if (capacities[cpu] > most) most = capacities[cpu];
  }
  cpu_set_t cores = {0};
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (2 * capacities[cpu] < most) continue;
    const char *siblings = read_file(&file, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    CPU_SET(*siblings ? atoi(siblings) : cpu, &cores);
  }
  return (size_t)CPU_COUNT(CPU_COUNT(&cores) ? &cores : allowed);
}

pc_cores pc_count_cores(void) {
  cpu_set_t allowed;
  // It fails where there are more processors than a set holds.
  if (sched_getaffinity(0, sizeof allowed, &allowed)) memset(&allowed, 0xff, sizeof allowed);
  return (pc_cores){within_cgroups((size_t)CPU_COUNT(&allowed), "cpu.max"), count_fast(&allowed)};
}

size_t pc_usable_memory(void) {
  return within_cgroups(within_cgroups(installed_memory(), "memory.max"), "memory.high");
}
#endif
#endif
