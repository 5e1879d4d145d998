// Fetching weights while a thread has nothing else to do.
//
// Between two matmuls of a decode step, one thread runs the small kernels and memory would lie idle. Each step reads
// the same weights in the same order, so the other threads remember where they began, and fetch what came next.

#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "race.h"

#define REMEMBERED 1024          // Matmuls, which must span a step.
#define AHEAD_BYTES (256 << 10)  // Half of a small L2 cache.
#define BURST_BYTES 1024

typedef struct {
  const char *starts[MOST_STREAMS];
  int32_t streams, bytes;  // The bytes are those of each stream.
} Reading;

typedef struct {
  unsigned count, period;
  Reading readings[REMEMBERED];
} History;

static void remember(History *history, const char *const *starts, int streams, int64_t bytes) {
  Reading *reading = &history->readings[history->count++ % REMEMBERED];
  reading->streams = streams < MOST_STREAMS ? streams : MOST_STREAMS;
  reading->bytes = bytes * streams < AHEAD_BYTES ? (int32_t)bytes : AHEAD_BYTES / streams;
  for (int at = 0; at < reading->streams; at++) reading->starts[at] = starts[at];
}

static const Reading *recall(const History *history, unsigned back) {
  return &history->readings[(history->count - 1 - back) % REMEMBERED];
}

// Stops once `generation` changes. A wrong guess costs no more than the fetch, and its addresses need not be mapped.
static void read_ahead(History *history, _Atomic uint64_t *generation, uint64_t seen) {
  for (int tried = 0; recall(history, history->period + 1)->starts[0] != recall(history, 0)->starts[0]; tried++) {
    if (tried == REMEMBERED || atomic_load_explicit(generation, memory_order_relaxed) != seen) return;
    history->period = (history->period + 1) % (REMEMBERED - 1);
  }
  const Reading *next = recall(history, history->period);
  for (int offset = 0; offset < next->bytes; offset += BURST_BYTES)
    for (int at = 0; at < next->streams; at++) {
      if (atomic_load_explicit(generation, memory_order_relaxed) != seen) return;
      for (int line = 0; line < BURST_BYTES; line += 64) __builtin_prefetch(next->starts[at] + offset + line, 0, 2);
    }
}
