// Stands in for libcudart.so.13: memory, streams, events and graphs. New memory is filled with NaN.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <string>

#include "driver.h"

struct Allocation { size_t size; bool pinned, mapped; };
static auto& allocations = *new std::map<const char*, Allocation>;
static std::mutex lock;
static size_t used;

static size_t capacity() { return setting("EMULATED_MEMORY", 2'000'000'000); }

// Returns null for the host's pageable memory.
static const Allocation* holder(const void* address, size_t size) {
  std::lock_guard held(lock);
  auto* start = static_cast<const char*>(address);
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin()) return nullptr;
  return --after, start + size <= after->first + after->second.size ? &after->second : nullptr;
}

static int allocate(void** address, size_t size, bool pinned) {
  std::lock_guard held(lock);
  if (emulated_counts.error) return emulated_counts.error;
  if (emulated_recordings) return CAPTURING;
  if (!pinned && used + size > capacity()) return NO_MEMORY;
  if (does_nothing()) {
    *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return NO_MEMORY;
  } else {
    if (posix_memalign(address, 256, size)) return NO_MEMORY;
    memset(*address, 0xFF, size);
  }
  allocations[static_cast<char*>(*address)] = {size, pinned, does_nothing()};
  if (!pinned) used += size, ++emulated_counts.allocations;
  return SUCCESS;
}

// Freeing waits for the device.
static int release(char* address) {
  if (int error = emulated_queue.finish()) return error;
  std::lock_guard held(lock);
  Allocation allocation = allocations.at(address);
  allocations.erase(address), used -= allocation.pinned ? 0 : allocation.size;
  allocation.mapped ? void(munmap(address, allocation.size + 1)) : free(address);
  return SUCCESS;
}

extern "C" {

int cudaGetDeviceCount(int* count) { return *count = setting("EMULATED_GPUS", 2), SUCCESS; }
int cudaSetDevice(int device) { return emulated_counts.current_device = device, SUCCESS; }
int cudaGetDevice(int* device) { return *device = emulated_counts.current_device, SUCCESS; }
int cudaGetLastError() { return emulated_counts.error; }
int cudaPeekAtLastError() { return emulated_counts.error; }
const char* cudaGetErrorString(int error) { return error == NO_MEMORY ? "out of memory" : "an emulated error"; }
const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cudaMemGetInfo(size_t* free, size_t* total) {
  return *total = capacity(), *free = used < capacity() ? capacity() - used : 0, emulated_counts.error;
}

int cudaMalloc(void** address, size_t size) { return allocate(address, size, false); }
int cudaMallocHost(void** address, size_t size) { return allocate(address, size, true); }
int cudaFree(char* address) { return release(address); }
int cudaFreeHost(char* address) { return release(address); }

int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, Stream* stream) {
  bool to_device = kind & 1, from_device = kind & 2;
  if (stream || emulated_recordings) return CAPTURING;
  const Allocation *target = holder(to, size), *source = holder(from, size);
  if ((target && !target->pinned) != to_device || (source && !source->pinned) != from_device) return INVALID;
  if (!to_device) emulated_counts.bytes_to_host += size;
  if (!from_device) ++emulated_counts.copies_to_device;
  if (to_device && does_nothing()) return SUCCESS;
  if (source) return emulated_queue.push([=] { return memcpy(to, from, size), true; });
  // The driver takes pageable memory's bytes at once, and may wait for the device to do so.
  if (int error = (++emulated_counts.waits, emulated_queue.finish())) return error;
  std::string staged(static_cast<const char*>(from), size);
  return emulated_queue.push([=] { return memcpy(to, staged.data(), size), true; });
}

int cudaStreamCreateWithFlags(Stream** stream, unsigned) { return *stream = new Stream, SUCCESS; }
int cudaStreamDestroy(Stream* stream) { return delete stream, SUCCESS; }
int cudaStreamSynchronize(Stream*) {
  return emulated_recordings ? CAPTURING : (++emulated_counts.waits, emulated_queue.finish());
}

int cudaEventCreateWithFlags(int64_t** event, unsigned) { return *event = new int64_t(0), emulated_counts.error; }
int cudaEventDestroy(int64_t* event) { return delete event, emulated_counts.error; }
int cudaEventRecord(int64_t* event, Stream* stream) {
  return stream || emulated_recordings ? CAPTURING : (*event = emulated_queue.end(), emulated_counts.error);
}
int cudaEventSynchronize(int64_t* event) {
  emulated_counts.waits += *event > emulated_queue.finished;
  return emulated_queue.run_until(*event);
}

int cudaStreamBeginCapture(Stream* stream, int) {
  if (!stream || stream->recording) return CAPTURING;
  return stream->recording = new Graph, ++emulated_recordings, SUCCESS;
}

int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  return *graph = stream->recording, stream->recording = nullptr, --emulated_recordings, SUCCESS;
}

int cudaGraphInstantiate(Graph** executable, Graph* graph, unsigned long long) {
  return *executable = new Graph(*graph), ++emulated_counts.graphs, SUCCESS;
}

int cudaGraphLaunch(Graph* executable, Stream*) {
  ++emulated_counts.graph_launches;
  if (does_nothing()) return emulated_counts.error;
  return emulated_queue.push([graph = *executable]() mutable {
    for (Launch& launch : graph)
      if (!launch.run()) return false;
    return true;
  });
}

int cudaGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cudaGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

// TVM's runtime links to these, and precast never reaches them.
#define UNUSED(name) int name() { return INVALID; }
UNUSED(cudaDeviceGetAttribute) UNUSED(cudaGetDeviceProperties) UNUSED(cudaEventCreate) UNUSED(cudaEventElapsedTime)
UNUSED(cudaMemcpyPeerAsync) UNUSED(cudaStreamCreate) UNUSED(cudaStreamWaitEvent)
}
