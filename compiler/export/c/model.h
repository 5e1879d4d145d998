#pragma once

#include <stdatomic.h>

#include "program.h"

struct precast_model {
  const pc_variant *variant;
  const char *file;
  const void *tables;  // NULL with no tokenizer.
  const char *tensors;
  size_t resident_bytes;  // Those that are not left on disk.
  atomic_size_t holders;  // Whoever opened it, and each of its contexts.
};
