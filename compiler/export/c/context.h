#pragma once

#include "cache.h"
#include "model.h"
#include "runner.h"
#include "sampler.h"
#include "text.h"

typedef enum { PC_FED, PC_ANSWERING, PC_ANSWERED } pc_phase;

struct precast_context {
  precast_model *model;
  precast_settings settings;
  pc_runner *runner;
  char *workspace;
  pc_tensor *inputs;
  int32_t *positions;
  pc_cache cache;

  int32_t *tokens;
  size_t length;
  int32_t *fresh;  // Where a text's tokens wait until they are known to fit.
  pc_text *text;   // NULL with no tokenizer.
  void *text_memory;

  pc_phase phase;
  size_t prompt;  // The length at which the answer began.
  size_t turn;    // The length that the last turn left, while the tokens are that turn and its answer. Otherwise 0.
  size_t dropped_turns;
  atomic_bool interrupted;

  pc_sampler *sampler;
  precast_sampling sampling;
  const char *stops[PC_MAX_STOPS];
  char stop_bytes[PC_MAX_STOP_BYTES + PC_MAX_STOPS];
};

static inline void *pc_call(precast_context *context, pc_function *function, const pc_tensor *inputs) {
  return function(inputs, context->model->tensors, context->workspace);
}

static inline precast_status pc_pass_on(const pc_text *text, pc_text_status status, precast_error *error) {
  const precast_status statuses[] = {
      [PC_TEXT_INVALID] = PRECAST_INVALID,
      [PC_TEXT_TOO_LONG] = PRECAST_TOO_LONG,
      [PC_TEXT_UNSUPPORTED] = PRECAST_UNSUPPORTED,
  };
  return status ? pc_fail(error, statuses[status], "%s", pc_text_error(text)) : PRECAST_OK;
}
