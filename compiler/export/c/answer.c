// Generating: the steps that a token needs, picking it, and its text.

#include <string.h>

#include "context.h"

typedef struct {
  precast_context *context;
  bool interrupted;
  int32_t token;
  float logprob;
} Pick;

// Returns the hidden state of the step's last token.
static void *run_step(precast_context *context) {
  size_t start = context->cache.computed, end = start + context->settings.step_tokens;
  end = pc_step_end(&context->cache, end < context->length ? end : context->length, context->prompt);
  int32_t count = (int32_t)(end - start), query_starts[] = {0, count}, kv_length = (int32_t)end, last = count - 1;
  for (int32_t at = 0; at < count; at++) context->positions[at] = (int32_t)start + at;
  pc_tensor *inputs = context->inputs;
  inputs[PC_TOKENS] = (pc_tensor){context->tokens + start, {count}};
  inputs[PC_POSITIONS] = (pc_tensor){context->positions, {count}};
  inputs[PC_QUERY_STARTS] = (pc_tensor){query_starts, {2}};
  inputs[PC_KV_LENGTHS] = (pc_tensor){&kv_length, {1}};
  inputs[PC_OUTPUT_ROWS] = (pc_tensor){&last, {1}};
  pc_advance_cache(&context->cache, end, context->prompt, inputs + PC_POOLS);
  return pc_call(context, context->model->variant->program->step, inputs);
}

static void pick_token(void *argument) {
  Pick *pick = argument;
  precast_context *context = pick->context;
  const pc_program *program = context->model->variant->program;
  // Logits are not cached, so the last token is always read.
  pc_rewind_cache(&context->cache, context->length - 1);
  pc_tensor hidden = {NULL, {1}};
  while (context->cache.computed < context->length) {
    if ((pick->interrupted = atomic_exchange(&context->interrupted, false))) return;
    hidden.data = run_step(context);
  }
  pc_tensor logits = {pc_call(context, program->head, &hidden), {1}};
  pc_tensor order =
      pc_write_order(context->sampler, &context->sampling, context->tokens, context->length, context->prompt);
  pick->token = *(int32_t *)pc_call(context, program->sample, (pc_tensor[]){logits, order});
  if (pick->token != PC_NOT_FINITE)
    pick->logprob = ((float *)pc_call(context, program->log_softmax, &logits))[pick->token];
}

static precast_status begin_answer(precast_context *context, precast_error *error) {
  if (!context->length) return pc_fail(error, PRECAST_INVALID, "The prompt is empty. It needs at least one token.");
  if (context->length == context->settings.capacity) {
    return pc_fail(error, PRECAST_TOO_LONG, "The context is full, at %zu tokens. Rewind it.", context->length);
  }
  if (context->text) {
    pc_string stops[PC_MAX_STOPS];
    size_t count = context->sampling.stop_count;
    for (size_t at = 0; at < count; at++) stops[at] = (pc_string){context->stops[at], strlen(context->stops[at])};
    TRY(pc_pass_on(context->text, pc_answer_begin(context->text, context->turn != 0, stops, count), error));
  }
  context->prompt = context->length;
  context->phase = PC_ANSWERING;
  return PRECAST_OK;
}

static bool stops_at(const precast_context *context, int32_t token) {
  for (size_t at = 0; at < pc_export.stop_token_count; at++) {
    if (token == pc_export.stop_tokens[at]) return true;
  }
  return context->text && (pc_answer_ends_at(context->text, token) || pc_answer_stopped(context->text));
}

precast_status precast_next(precast_context *context, precast_piece *piece, precast_error *error) {
  REQUIRE(piece);
  *piece = (precast_piece){.text = ""};
  REQUIRE(context);
  if (pc_export.dimensions) {
    return pc_fail(error, PRECAST_UNSUPPORTED, "%s gives embeddings, and generates no text.", pc_export.name);
  }
  if (context->phase == PC_ANSWERED) {
    return pc_fail(error, PRECAST_INVALID, "The answer has ended. Feed the context or rewind it first.");
  }
  if (context->phase == PC_FED) TRY(begin_answer(context, error));
  Pick pick = {.context = context};
  pc_run(context->runner, pick_token, &pick);
  if (pick.interrupted) return pc_fail(error, PRECAST_INTERRUPTED, "The answer was interrupted.");
  if (pick.token == PC_NOT_FINITE) {
    // What the cache holds may be the cause, and must not reach another prompt.
    pc_rewind_cache(&context->cache, 0);
    return pc_fail(error, PRECAST_NOT_FINITE,
                   "The model gave non-finite logits at position %zu. If its keys or values "
                   "overflow f16, export it with --kv-dtype bf16.",
                   context->length - 1);
  }

  context->tokens[context->length++] = pick.token;
  size_t most = context->sampling.max_tokens;
  bool last = context->length == context->settings.capacity || (most && context->length - context->prompt >= most);
  pc_string text = {"", 0};
  if (context->text) pc_answer_push(context->text, pick.token, last, &text);
  precast_finish finish = stops_at(context, pick.token) ? PRECAST_STOP : last ? PRECAST_LENGTH : PRECAST_UNFINISHED;
  if (finish) context->phase = PC_ANSWERED;
  *piece = (precast_piece){pick.token, pick.logprob, text.size ? text.bytes : "", text.size, finish};
  return PRECAST_OK;
}

precast_status precast_set_sampling(precast_context *context, const precast_sampling *sampling, precast_error *error) {
  REQUIRE(context);
  REQUIRE(sampling);
  TRY(pc_check_sampling(sampling, error));
  size_t count = sampling->stop_count, size = 0, starts[PC_MAX_STOPS];
  if (count) REQUIRE(sampling->stops);
  if (count && !context->text) return pc_fail(error, PRECAST_UNSUPPORTED, "Stop strings need a tokenizer.");
  // The strings may be the context's own, from precast_describe.
  char bytes[sizeof context->stop_bytes];
  for (size_t at = 0; at < count; at++) {
    const char *stop = sampling->stops[at];
    REQUIRE(stop);
    if (at == PC_MAX_STOPS || size - at + strlen(stop) > PC_MAX_STOP_BYTES) {
      return pc_fail(error, PRECAST_INVALID, "There can be at most %d stop strings, of %d bytes in all.", PC_MAX_STOPS,
                     PC_MAX_STOP_BYTES);
    }
    starts[at] = size;
    size += strlen(strcpy(bytes + size, stop)) + 1;
  }
  memcpy(context->stop_bytes, bytes, size);
  for (size_t at = 0; at < count; at++) context->stops[at] = context->stop_bytes + starts[at];
  context->sampling = *sampling;
  context->sampling.stops = context->stops;
  return PRECAST_OK;
}

void precast_interrupt(precast_context *context) {
  if (context) atomic_store(&context->interrupted, true);
}
