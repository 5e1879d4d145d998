// What the stand-in devices share.
#pragma once
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>

#include "launch.h"

enum Status { SUCCESS = 0, INVALID = 1, NO_MEMORY = 2, NO_DEVICE = 100, FAILED = 719, CAPTURING = 900 };

using Graph = std::vector<Launch>;
struct Stream { Graph* recording = nullptr; };

struct Counts {
  int64_t launches, graph_launches, graphs, bytes_to_host, allocations, current_device, copies_to_device, waits, queued;
  // Once this is set, by a kernel that fails or by a test, every call returns it, as after a fatal error of CUDA.
  int64_t error;
};

// A device's work. It runs as late as a device may run it: when the host waits for it.
struct Queue {
  Counts& counts;
  std::deque<std::function<bool()>> work;
  std::recursive_mutex lock;
  int64_t finished = 0;

  int push(std::function<bool()> item) {
    std::lock_guard held(lock);
    if (!counts.error) work.push_back(std::move(item)), ++counts.queued;
    return counts.error;
  }
  int64_t end() {
    std::lock_guard held(lock);
    return finished + work.size();
  }
  int run_until(int64_t mark) {
    std::lock_guard held(lock);
    for (; finished < mark; work.pop_front(), ++finished, --counts.queued)
      if (!counts.error && !work.front()()) counts.error = FAILED;
    return counts.error;
  }
  int finish() { return run_until(end()); }
};

extern "C" Counts emulated_counts;
extern "C" Queue& emulated_queue;
extern "C" int emulated_recordings;

inline long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

// Launches do nothing, and memory is zeros that cost nothing: what is left to time is the host's work.
inline bool does_nothing() { return setting("EMULATED_DOES_NOTHING", 0); }
