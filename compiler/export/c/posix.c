#define _GNU_SOURCE

#include "system.h"

#ifndef _WIN32
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

int pc_map_file(const char *path, const char **bytes, size_t *size) {
  // Opening a pipe would otherwise wait for its writer.
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return errno;
  // Not fstat, whose symbol differs between the glibc that this is compiled for and those that it is linked with.
  off_t end = pread(file, &(char){0}, 1, 0) < 0 ? -1 : lseek(file, 0, SEEK_END);
  int cause = end < 0 ? errno : 0;
  *bytes = NULL;
  *size = cause ? 0 : (size_t)end;
  if (*size) {
    void *mapped = mmap(NULL, *size, PROT_READ, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED)
      cause = errno;
    else
      *bytes = mapped;
  }
  close(file);
  return cause;
}

void pc_unmap_file(const char *bytes, size_t size) {
  if (bytes) munmap((void *)bytes, size);
}

int pc_pin(const char *bytes, size_t size) { return mlock(bytes, size) ? errno : 0; }

void pc_advise(const char *bytes, size_t size, bool sparse) {
  size_t slack = (uintptr_t)bytes % (size_t)sysconf(_SC_PAGESIZE);
  void *start = (void *)(bytes - slack);
  if (sparse) madvise(start, size + slack, MADV_RANDOM);
#ifdef MADV_HUGEPAGE
  madvise(start, size + slack, sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
#endif
}

char *pc_reserve(size_t size) {
  void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? NULL : memory;
}

void pc_release(char *memory, size_t size) {
  if (memory) munmap(memory, size);
}

struct tm pc_local_time(void) {
  time_t now = time(NULL);
  struct tm local = {0};
  localtime_r(&now, &local);
  return local;
}
#endif
