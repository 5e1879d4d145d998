#include "sampler.h"

#include <stdlib.h>

#include "blake2b.h"

#define COLDEST 1e-6  // A temperature below this is greedy.

enum { PICK = -1 };

typedef struct {
  int32_t token;
  float penalty, addend;
} Edit;

typedef struct {
  int32_t task, vocabulary;
  float inverse_temperature;
  int32_t top_k;
  float min_p;
  int32_t edits_start, edit_count, mask_start;
  uint64_t top_p, typical_p, xtc_threshold, random;
  Edit edits[];
} Order;

struct pc_sampler {
  Order *order;
  uint32_t *counts;  // For each token of the vocabulary, and all 0 between calls.
};

pc_sampler *pc_open_sampler(size_t capacity) {
  pc_sampler *sampler = malloc(sizeof *sampler);
  if (!sampler) return NULL;
  size_t distinct = capacity < pc_export.vocabulary ? capacity : pc_export.vocabulary;
  sampler->order = malloc(sizeof(Order) + (2 * distinct + pc_export.suppressed_token_count) * sizeof(Edit));
  sampler->counts = calloc(pc_export.vocabulary, sizeof *sampler->counts);
  if (sampler->order && sampler->counts) return sampler;
  pc_close_sampler(sampler);
  return NULL;
}

void pc_close_sampler(pc_sampler *sampler) {
  if (!sampler) return;
  free(sampler->order);
  free(sampler->counts);
  free(sampler);
}

precast_status pc_check_sampling(const precast_sampling *sampling, precast_error *error) {
  const struct {
    const char *name;
    double value, least, most;
  } ranges[] = {
      {"temperature", sampling->temperature, 0, 100},
      {"top_k", (double)sampling->top_k, 0, INT32_MAX},
      {"top_p", sampling->top_p, 0, 1},
      {"min_p", sampling->min_p, 0, 1},
      {"typical_p", sampling->typical_p, 0, 1},
      {"repetition_penalty", sampling->repetition_penalty, 0.01, 100},
      {"presence_penalty", sampling->presence_penalty, -2, 2},
      {"frequency_penalty", sampling->frequency_penalty, -2, 2},
  };
  for (size_t at = 0; at < sizeof ranges / sizeof *ranges; at++) {
    if (ranges[at].least <= ranges[at].value && ranges[at].value <= ranges[at].most) continue;
    return pc_fail(error, PRECAST_INVALID, "%s must be a number from %.10g to %.10g, not %.10g.", ranges[at].name,
                   ranges[at].least, ranges[at].most, ranges[at].value);
  }
  return PRECAST_OK;
}

static uint64_t share(double fraction) { return fraction < 1 ? (uint64_t)(fraction * 0x1p64) : UINT64_MAX; }

// Adds one edit for each distinct token among some.
static void penalize(pc_sampler *sampler, const int32_t *tokens, size_t count, double penalty, double frequency,
                     double presence) {
  Order *order = sampler->order;
  for (size_t at = 0; at < count; at++) sampler->counts[tokens[at]]++;
  for (size_t at = 0; at < count; at++) {
    uint32_t *times = &sampler->counts[tokens[at]];
    if (*times)
      order->edits[order->edit_count++] = (Edit){tokens[at], (float)penalty, (float)-(*times * frequency + presence)};
    *times = 0;
  }
}

pc_tensor pc_write_order(pc_sampler *sampler, const precast_sampling *sampling, const int32_t *tokens, size_t length,
                         size_t prompt) {
  const uint64_t choice = 0, draw = 0, counter[] = {sampling->seed, choice, length, draw};
  Order *order = sampler->order;
  *order = (Order){
      .task = PICK,
      .vocabulary = (int32_t)pc_export.vocabulary,
      .inverse_temperature = sampling->temperature < COLDEST ? 0 : (float)(1 / sampling->temperature),
      .top_k = (int32_t)sampling->top_k,
      .min_p = (float)sampling->min_p,
      .edits_start = sizeof(Order) / sizeof(int32_t),
      .top_p = share(sampling->top_p),
      .typical_p = share(sampling->typical_p),
      .xtc_threshold = share(1),
      .random = pc_blake2b(counter, sizeof counter),
  };
  if (sampling->repetition_penalty != 1) penalize(sampler, tokens, length, sampling->repetition_penalty, 0, 0);
  if (sampling->presence_penalty != 0 || sampling->frequency_penalty != 0) {
    penalize(sampler, tokens + prompt, length - prompt, 1, sampling->frequency_penalty, sampling->presence_penalty);
  }
  const double ban = 0;
  penalize(sampler, pc_export.suppressed_tokens, pc_export.suppressed_token_count, ban, 0, 0);
  return (pc_tensor){order, {(int64_t)((sizeof(Order) + (size_t)order->edit_count * sizeof(Edit)) / sizeof(int32_t))}};
}
