// An embedder's one call. Pooling and normalizing are part of the compiled function.

#include <math.h>
#include <string.h>

#include "context.h"

typedef struct {
  precast_context *context;
  const float *vector;
} Embedding;

static void encode(void *argument) {
  Embedding *embedding = argument;
  precast_context *context = embedding->context;
  int32_t count = (int32_t)context->length, starts[] = {0, count};
  int32_t *token_types = memset(context->fresh, 0, context->length * sizeof *token_types), *pool_starts = starts;
  pc_tensor inputs[] = {{context->tokens, {count}}, {token_types, {count}}, {starts, {2}}, {pool_starts, {1}}};
  embedding->vector = pc_call(context, context->model->variant->program->encode, inputs);
}

precast_status precast_embed(precast_context *context, float *vector, size_t dimensions, precast_error *error) {
  REQUIRE(context);
  if (!pc_export.dimensions) {
    return pc_fail(error, PRECAST_UNSUPPORTED, "%s generates text, and gives no embeddings.", pc_export.name);
  }
  REQUIRE(vector);
  if (dimensions != pc_export.dimensions) {
    return pc_fail(error, PRECAST_INVALID, "A vector of %s has %zu dimensions, not %zu.", pc_export.name,
                   pc_export.dimensions, dimensions);
  }
  if (!context->length) return pc_fail(error, PRECAST_INVALID, "The input is empty. It needs at least one token.");
  Embedding embedding = {.context = context};
  pc_run(context->runner, encode, &embedding);
  for (size_t at = 0; at < dimensions; at++) {
    if (isfinite(embedding.vector[at])) continue;
    return pc_fail(error, PRECAST_NOT_FINITE, "%s gave values that are not finite for an input of %zu tokens.",
                   pc_export.name, context->length);
  }
  memcpy(vector, embedding.vector, dimensions * sizeof *vector);
  return precast_rewind(context, 0, error);
}
