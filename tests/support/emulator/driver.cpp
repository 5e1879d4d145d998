// Stands in for libcuda.so.1. Loading a fatbin loads the same kernels built for the CPU, found by its checksum.
#include "driver.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <string>

struct LaunchConfig { unsigned grid[3], block[3], shared_bytes; Stream* stream; };

static uint32_t crc32(const unsigned char* data, uint64_t size) {
  uint32_t crc = ~0u;
  while (size--) {
    crc ^= *data++;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  return ~crc;
}

extern "C" {

Counts emulated_counts;
Queue& emulated_queue = *new Queue{emulated_counts};
int emulated_recordings;

int cuDriverGetVersion(int* version) { return *version = setting("EMULATED_DRIVER", 13000), SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = setting("EMULATED_GPUS", 2), SUCCESS; }
int cuInit(unsigned) { return setting("EMULATED_GPUS", 2) ? SUCCESS : NO_DEVICE; }
int cuDeviceGet(int* device, int index) { return *device = index, SUCCESS; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Emulated GPU"), SUCCESS; }
int cuGetErrorName(int, const char** name) { return *name = "an error of the emulated driver", SUCCESS; }
int cuGetErrorString(int error, const char** text) { return cuGetErrorName(error, text); }
int cuFuncSetAttribute() { return INVALID; }
int cuTensorMapEncodeTiled() { return INVALID; }
int cuModuleUnload(void*) { return SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  if (attribute == 18) return *value = setting("EMULATED_INTEGRATED", 0), SUCCESS;
  if (attribute != 75 && attribute != 76) return INVALID;
  long architecture = setting("EMULATED_ARCHITECTURE", 90);
  return *value = attribute == 75 ? architecture / 10 : architecture % 10, SUCCESS;
}

int cuModuleLoadData(void** module, const unsigned char* image) {
  struct { uint32_t magic; uint16_t version, size; uint64_t contents; } header;
  memcpy(&header, image, sizeof header);
  if (header.magic != 0xBA55ED50 || emulated_recordings) return INVALID;
  if (does_nothing()) return *module = &emulated_counts, SUCCESS;
  uint32_t checksum = crc32(image, header.size + header.contents);
  std::string path = std::string(getenv("EMULATED_KERNELS")) + "/" + std::to_string(checksum) + ".so";
  return (*module = dlopen(path.c_str(), RTLD_NOW)) ? SUCCESS : INVALID;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  static const Kernel nothing{0, [](void**, const unsigned*) { return true; }};
  if (module == &emulated_counts) return *function = const_cast<Kernel*>(&nothing), SUCCESS;
  return (*function = dlsym(module, (std::string("emulated_") + name).c_str())) ? SUCCESS : INVALID;
}

int cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, void** arguments, void**) {
  if (config->grid[2] != 1 || config->block[1] != 1 || config->block[2] != 1 || config->shared_bytes) return INVALID;
  Launch launch{kernel, {config->grid[0], config->grid[1], config->block[0]}, {}};
  for (int at = 0; at < kernel->arguments; ++at) launch.arguments.push_back(*static_cast<void**>(arguments[at]));
  if (config->stream && config->stream->recording) return config->stream->recording->push_back(launch), SUCCESS;
  // Work on any other stream would not be ordered with the copies.
  if (config->stream || emulated_recordings) return CAPTURING;
  ++emulated_counts.launches;
  return emulated_queue.push([launch]() mutable { return launch.run(); });
}
}
