// The command line: those flags of `precast run` that apply.

#pragma once

#include "precast.h"

enum { MOST_STOPS = 16 };

typedef struct {
  const char *prompt, *system, *weights;
  bool raw, verbose, trust_special_tokens, mlock, has_seed;
  precast_settings settings;
  precast_sampling sampling;
  const char *stops[MOST_STOPS];
} Flags;

// Overwrites only the fields that are given. A mistake ends the program, and so does --help.
void read_flags(int count, char **arguments, Flags *flags);
