// One sequence needs no allocator. A paged group is a ring, which only a window's is short enough to go round, and a
// recurrent group has two slots. A checkpoint costs no copy: its slot is left alone, and later steps write the other.

#include "cache.h"

#include <stdlib.h>

#include "system.h"

enum {
  SPARE_SHARE = 8,       // A window keeps one in this many of the context's pages more than it needs, to go back to.
  REWRITTEN_TOKENS = 8,  // A chat's next turn may change this much of the end of a prompt.
  LEAST_SAVING = 32,     // A checkpoint costs a further step, so it must lie this far past the last.
};

static size_t pages_for(size_t tokens) { return (tokens + pc_export.page_tokens - 1) / pc_export.page_tokens; }

static size_t pool_pages(const pc_group *group, size_t capacity, size_t step_tokens) {
  if (group->recurrent) return 2;
  size_t all = pages_for(capacity), ring = pages_for(group->window + step_tokens) + 1 + all / SPARE_SHARE;
  return group->window && ring < all ? ring : all;
}

static size_t pool_bytes(size_t group, size_t pages) { return (pages + 1) * pc_export.groups[group].page_bytes; }

size_t pc_cache_bytes(size_t capacity, size_t step_tokens) {
  size_t bytes = 0;
  for (size_t at = 0; at < pc_export.group_count; at++) {
    bytes += pool_bytes(at, pool_pages(&pc_export.groups[at], capacity, step_tokens));
  }
  return bytes;
}

bool pc_open_cache(pc_cache *cache, size_t capacity, size_t step_tokens) {
  if (!(cache->pools = calloc(pc_export.group_count, sizeof *cache->pools))) return false;
  for (size_t at = 0; at < pc_export.group_count; at++) {
    pc_pool *pool = &cache->pools[at];
    pool->pages = pool_pages(&pc_export.groups[at], capacity, step_tokens);
    pool->memory = pc_reserve(pool_bytes(at, pool->pages));
    pool->table = calloc(pages_for(capacity), sizeof *pool->table);
    pool->slots = calloc(step_tokens, sizeof *pool->slots);
    if (!pool->memory || !pool->table || !pool->slots) return false;
    pc_advise(pool->memory, pool_bytes(at, pool->pages), false);
    for (size_t page = 0; page < pages_for(capacity); page++) pool->table[page] = (int32_t)(1 + page % pool->pages);
  }
  return true;
}

void pc_close_cache(pc_cache *cache) {
  for (size_t at = 0; cache->pools && at < pc_export.group_count; at++) {
    pc_release(cache->pools[at].memory, pool_bytes(at, cache->pools[at].pages));
    free(cache->pools[at].table);
    free(cache->pools[at].slots);
  }
  free(cache->pools);
}

static bool has_states(void) {
  for (size_t at = 0; at < pc_export.group_count; at++) {
    if (pc_export.groups[at].recurrent) return true;
  }
  return false;
}

// Returns 0 where none is due.
static size_t next_checkpoint(const pc_cache *cache, size_t prompt) {
  return has_states() && prompt >= cache->checkpoint + LEAST_SAVING + REWRITTEN_TOKENS ? prompt - REWRITTEN_TOKENS : 0;
}

size_t pc_step_end(const pc_cache *cache, size_t end, size_t prompt) {
  size_t cut = next_checkpoint(cache, prompt);
  return cache->computed < cut && cut < end ? cut : end;
}

void pc_advance_cache(pc_cache *cache, size_t end, size_t prompt, pc_tensor *inputs) {
  size_t start = cache->computed, size = pc_export.page_tokens;
  cache->states[0] = cache->live;
  cache->states[1] = cache->live = cache->kept == 1 ? 2 : 1;
  for (size_t at = 0; at < pc_export.group_count; at++, inputs += PC_INPUTS_A_GROUP) {
    pc_pool *pool = &cache->pools[at];
    inputs[0] = (pc_tensor){pool->memory, {(int64_t)pool->pages + 1}};
    if (pc_export.groups[at].recurrent) {
      inputs[1] = (pc_tensor){&cache->states[0], {1}};
      inputs[2] = (pc_tensor){&cache->states[1], {1}};
      continue;
    }
    for (size_t position = start; position < end; position++) {
      pool->slots[position - start] = (int32_t)((size_t)pool->table[position / size] * size + position % size);
    }
    inputs[1] = (pc_tensor){pool->slots, {(int64_t)(end - start)}};
    inputs[2] = (pc_tensor){pool->table, {1, (int64_t)pages_for(end)}};
  }
  cache->computed = end;
  if (end > cache->reached) cache->reached = end;
  if (end == next_checkpoint(cache, prompt)) {
    cache->checkpoint = end;
    cache->kept = cache->live;
  }
}

// Whether the ring of every window still has the pages that the token at a position reads.
static bool windows_reach(const pc_cache *cache, size_t position) {
  for (size_t at = 0; at < pc_export.group_count; at++) {
    size_t window = pc_export.groups[at].window, first = position < window ? 0 : position - window + 1;
    if (window && first / pc_export.page_tokens + cache->pools[at].pages < pages_for(cache->reached)) return false;
  }
  return true;
}

void pc_rewind_cache(pc_cache *cache, size_t position) {
  if (position >= cache->computed) return;
  cache->computed = has_states() ? cache->checkpoint : position;
  cache->live = cache->kept;
  if (!cache->computed || cache->computed > position || !windows_reach(cache, cache->computed)) {
    *cache = (pc_cache){.pools = cache->pools};
  }
}
