// How many places in memory a thread reads by turns, which changes no bit.
//
// Four streams read a quarter more than one on Zen 3, and a fifth less on Zen 5. No flag of a processor tells which,
// so a pool's first matmuls race the two. It adds up rates, of which a launch that waits for the disk spoils just one.

#pragma once

#include <stdint.h>

#define MOST_STREAMS 4  // As in builder.py.
#define LAPS 1024

typedef struct {
  unsigned laps;
  int64_t bytes;  // Of the launch that is to be timed, or 0.
  double rates[2];
} Race;

// By the parity of the lap's bits, since plain turns would give each kernel of a layer always to the same side.
static int side_of(const Race *race) { return __builtin_parity(race->laps); }

static int start_lap(Race *race, int64_t bytes) {
  if (race->laps == LAPS) return race->rates[1] > race->rates[0] ? MOST_STREAMS : 1;
  race->bytes = bytes;
  return side_of(race) ? MOST_STREAMS : 1;
}

static void end_lap(Race *race, int64_t nanoseconds) {
  race->rates[side_of(race)] += (double)race->bytes / (double)(nanoseconds + 1);
  race->bytes = 0;
  race->laps++;
}
