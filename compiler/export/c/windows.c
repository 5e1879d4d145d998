#include "system.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <windows.h>

static int last_cause(void) {
  switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_NAME: return ENOENT;
    case ERROR_ACCESS_DENIED:
    case ERROR_SHARING_VIOLATION: return EACCES;
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_WORKING_SET_QUOTA: return ENOMEM;
    default: return EIO;
  }
}

static int map_open_file(HANDLE file, const char **bytes, size_t *size) {
  LARGE_INTEGER length;
  if (!GetFileSizeEx(file, &length)) return last_cause();
  *bytes = NULL;
  *size = (size_t)length.QuadPart;
  if (!*size) return 0;
  HANDLE mapping = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
  if (!mapping) return last_cause();
  *bytes = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0);
  int cause = *bytes ? 0 : last_cause();
  CloseHandle(mapping);
  return cause;
}

int pc_map_file(const char *path, const char **bytes, size_t *size) {
  int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
  if (!length) return EILSEQ;
  wchar_t *wide = malloc((size_t)length * sizeof *wide);
  if (!wide) return ENOMEM;
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
  HANDLE file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
  int cause = file == INVALID_HANDLE_VALUE ? last_cause() : map_open_file(file, bytes, size);
  if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
  free(wide);
  return cause;
}

void pc_unmap_file(const char *bytes, size_t size) {
  if (bytes) UnmapViewOfFile(bytes);
}

int pc_pin(const char *bytes, size_t size) {
  // A process may pin no more than its least working set.
  SIZE_T least, most;
  HANDLE process = GetCurrentProcess();
  bool pinned = GetProcessWorkingSetSize(process, &least, &most) &&
                SetProcessWorkingSetSize(process, least + size, most + size) && VirtualLock((void *)bytes, size);
  return pinned ? 0 : last_cause();
}

// Large pages need a privilege here, and cannot map a file.
void pc_advise(const char *bytes, size_t size, bool sparse) {}

char *pc_reserve(size_t size) { return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void pc_release(char *memory, size_t size) {
  if (memory) VirtualFree(memory, 0, MEM_RELEASE);
}

static size_t count_fast(void) {
  DWORD size = 0;
  GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &size);
  char *records = malloc(size);
  if (!records || !GetLogicalProcessorInformationEx(RelationProcessorCore, (void *)records, &size)) size = 0;
  // The fastest cores have the highest class.
  size_t counts[UINT8_MAX + 1] = {0}, highest = 0;
  for (DWORD at = 0; at < size;) {
    const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *core = (void *)(records + at);
    counts[core->Processor.EfficiencyClass]++;
    if (core->Processor.EfficiencyClass > highest) highest = core->Processor.EfficiencyClass;
    at += core->Size;
  }
  free(records);
  return counts[highest];
}

pc_cores pc_count_cores(void) {
  DWORD_PTR allowed = 0, all;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  size_t usable = allowed ? (size_t)__builtin_popcountll(allowed) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
  return (pc_cores){usable, count_fast()};
}

size_t pc_usable_memory(void) {
  MEMORYSTATUSEX status = {.dwLength = sizeof status};
  GlobalMemoryStatusEx(&status);
  return status.ullTotalPhys;
}

struct tm pc_local_time(void) {
  time_t now = time(NULL);
  struct tm local = {0};
  localtime_s(&local, &now);
  return local;
}
#endif
