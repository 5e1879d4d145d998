// Sizing, opening and closing a context. Nothing else in the library allocates once a model is open.

#include "context.h"

#include <stdlib.h>

#include "system.h"

#define DEFAULT_CACHE_BYTES 4000000000

enum { MOST_THREADS = 1024, DEFAULT_CAPACITY = 32768, LEAST_DEFAULT_CAPACITY = 256, DEFAULT_STEP = 128 };

static size_t smaller(size_t first, size_t second) { return first < second ? first : second; }

static size_t default_capacity(const precast_model *model, size_t step_tokens, size_t memory) {
  size_t room = smaller((memory - smaller(model->resident_bytes, memory)) / 4 * 3, DEFAULT_CACHE_BYTES);
  size_t capacity = smaller(pc_export.context, DEFAULT_CAPACITY);
  while (capacity > LEAST_DEFAULT_CAPACITY && pc_cache_bytes(capacity, step_tokens) > room) {
    capacity -= pc_export.page_tokens;
  }
  return capacity;
}

static precast_status settle(const precast_model *model, precast_settings *settings, precast_error *error) {
  if (settings->threads > MOST_THREADS) {
    return pc_fail(error, PRECAST_INVALID, "There can be at most %d threads, not %zu.", MOST_THREADS,
                   settings->threads);
  }
  if (settings->capacity > pc_export.context) {
    return pc_fail(error, PRECAST_INVALID, "%s has a context of %zu tokens, so %zu are too many.", pc_export.name,
                   pc_export.context, settings->capacity);
  }
  if (settings->step_tokens > pc_export.step_tokens) {
    return pc_fail(error, PRECAST_INVALID, "A step can have at most %zu tokens, not %zu.", pc_export.step_tokens,
                   settings->step_tokens);
  }
  if (!settings->threads) settings->threads = smaller(pc_default_threads(), MOST_THREADS);
  if (pc_export.dimensions) {
    // An embedder reads its whole input at once.
    settings->step_tokens = settings->capacity = settings->capacity ? settings->capacity : pc_export.context;
    return PRECAST_OK;
  }
  size_t memory = pc_usable_memory();
  if (!settings->step_tokens) settings->step_tokens = smaller(DEFAULT_STEP, pc_export.step_tokens);
  if (!settings->capacity) settings->capacity = default_capacity(model, settings->step_tokens, memory);
  size_t needed = pc_cache_bytes(settings->capacity, settings->step_tokens);
  if (needed > memory) {
    return pc_fail(error, PRECAST_NO_MEMORY,
                   "A context of %zu tokens needs %zu MB, and there are %zu MB of memory. "
                   "Ask for fewer tokens.",
                   settings->capacity, needed / 1000000, memory / 1000000);
  }
  return PRECAST_OK;
}

static bool take_memory(precast_context *context) {
  const precast_model *model = context->model;
  size_t capacity = context->settings.capacity, step_tokens = context->settings.step_tokens;
  if (model->tables) {
    if (!(context->text_memory = malloc(pc_text_size(model->tables, capacity)))) return false;
    context->text = pc_text_open(context->text_memory, model->tables, capacity);
  }
  if (!pc_export.dimensions) {
    if (!pc_open_cache(&context->cache, capacity, step_tokens)) return false;
    if (!(context->sampler = pc_open_sampler(capacity))) return false;
    // The C library reads its time zone, and allocates, when it is first asked.
    pc_local_time();
  }
  context->workspace = pc_reserve(model->variant->program->workspace_bytes);
  context->inputs = calloc(PC_POOLS + PC_INPUTS_A_GROUP * pc_export.group_count, sizeof *context->inputs);
  context->positions = calloc(step_tokens, sizeof *context->positions);
  context->tokens = calloc(capacity, sizeof *context->tokens);
  context->fresh = calloc(capacity, sizeof *context->fresh);
  return context->workspace && context->inputs && context->positions && context->tokens && context->fresh;
}

precast_status precast_open_context(precast_model *model, const precast_settings *settings, precast_context **context,
                                    precast_error *error) {
  REQUIRE(context);
  *context = NULL;
  REQUIRE(model);
  precast_settings chosen = settings ? *settings : (precast_settings){0};
  TRY(settle(model, &chosen, error));
  precast_context *opened = malloc(sizeof *opened);
  if (opened) {
    *opened = (precast_context){.model = model, .settings = chosen, .sampling = pc_export.sampling};
    atomic_fetch_add(&model->holders, 1);
    if (take_memory(opened) && (opened->runner = pc_open_runner(&opened->settings.threads))) {
      *context = opened;
      return PRECAST_OK;
    }
  }
  precast_close_context(opened);
  return pc_fail(error, PRECAST_NO_MEMORY,
                 "The system refused the memory or the thread for a context of %zu tokens. "
                 "Free some memory, or ask for fewer tokens.",
                 chosen.capacity);
}

void precast_close_context(precast_context *context) {
  if (!context) return;
  pc_close_runner(context->runner);
  pc_close_cache(&context->cache);
  pc_close_sampler(context->sampler);
  pc_release(context->workspace, context->model->variant->program->workspace_bytes);
  free(context->text_memory);
  free(context->inputs);
  free(context->positions);
  free(context->tokens);
  free(context->fresh);
  precast_close_model(context->model);
  free(context);
}

precast_info precast_describe(const precast_context *context) {
  if (!context) return (precast_info){0};
  return (precast_info){
      .name = pc_export.name,
      .quantization = pc_export.quantization,
      .variant = context->model->variant->name,
      .vocabulary = pc_export.vocabulary,
      .dimensions = pc_export.dimensions,
      .weight_bytes = context->model->resident_bytes,
      .cache_bytes = pc_cache_bytes(context->settings.capacity, context->settings.step_tokens),
      .has_tokenizer = context->text != NULL,
      .has_template = context->text && pc_chat_supported(context->model->tables),
      .settings = context->settings,
      .sampling = context->sampling,
      .length = context->length,
      .cached = context->cache.computed,
      .dropped_turns = context->dropped_turns,
  };
}
