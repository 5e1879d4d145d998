// The cache of one sequence: where its positions lie in each group's pool, and how far back it can go.

#pragma once

#include "program.h"

typedef struct {
  char *memory;
  size_t pages;  // Not counting page 0, which is scratch.
  int32_t *table, *slots;
} pc_pool;

typedef struct {
  pc_pool *pools;
  size_t computed;     // Positions below this are in the cache.
  size_t reached;      // No position from this on has been written since the cache was last empty.
  size_t checkpoint;   // The position whose recurrent state is kept.
  int32_t live, kept;  // The slots with the states at `computed` and at `checkpoint`. Slot 0 reads as zeros.
  int32_t states[2];   // The slots that the running step reads and writes.
} pc_cache;

size_t pc_cache_bytes(size_t capacity, size_t step_tokens);
// A cache must start zeroed, and be closed even if it fails to open.
bool pc_open_cache(pc_cache *cache, size_t capacity, size_t step_tokens);
void pc_close_cache(pc_cache *cache);

// Returns where the next step must end, at `end` or before it, in a prompt of `prompt` tokens.
size_t pc_step_end(const pc_cache *cache, size_t end, size_t prompt);
// Fills in the groups' inputs for that step, and takes it as run.
void pc_advance_cache(pc_cache *cache, size_t end, size_t prompt, pc_tensor *inputs);
// Goes back to the last position, up to `position`, from which every group can resume.
void pc_rewind_cache(pc_cache *cache, size_t position);
