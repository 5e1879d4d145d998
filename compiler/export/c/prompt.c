// The calls that change a context's tokens. None of them runs the model.

#include <string.h>

#include "context.h"
#include "system.h"

enum { ROOM_FOR_ANSWER = 1024 };

static precast_status require_text(const precast_context *context, const char *text, size_t size,
                                   precast_error *error) {
  REQUIRE(context);
  if (size) REQUIRE(text);
  if (context->text) return PRECAST_OK;
  return pc_fail(error, PRECAST_UNSUPPORTED, "%s was exported with --tokens-only, so it takes no text.",
                 pc_export.name);
}

static precast_status require_template(const precast_context *context, precast_error *error) {
  if (pc_chat_supported(context->model->tables)) return PRECAST_OK;
  return pc_fail(error, PRECAST_UNSUPPORTED, "%s has no chat template. Give it plain text.", pc_export.name);
}

static pc_string string(const char *text, size_t size) { return (pc_string){size ? text : "", size}; }

// A model that generates needs room for one more.
static size_t longest_prompt(const precast_context *context) {
  return context->settings.capacity - !pc_export.dimensions;
}

static precast_status too_long(const precast_context *context, size_t count, precast_error *error) {
  return pc_fail(error, PRECAST_TOO_LONG, "The %s has %zu tokens, but the context holds %zu%s.",
                 pc_export.dimensions ? "input" : "prompt", count, context->settings.capacity,
                 pc_export.dimensions ? ". Split it into shorter texts" : ", the answer included. Shorten the prompt");
}

static precast_status check_ids(const int32_t *tokens, size_t count, precast_error *error) {
  for (size_t at = 0; at < count; at++) {
    if (tokens[at] >= 0 && (size_t)tokens[at] < pc_export.vocabulary) continue;
    return pc_fail(error, PRECAST_INVALID, "The prompt holds %d, but this model's token ids run from 0 to %zu.",
                   (int)tokens[at], pc_export.vocabulary - 1);
  }
  return PRECAST_OK;
}

// What has been said of an answer stays in the chat's history.
static void end_turn(precast_context *context) {
  if (context->turn && context->phase != PC_FED) pc_chat_commit(context->text);
  if (context->turn) context->phase = PC_ANSWERED;
  context->turn = 0;
}

static void set_length(precast_context *context, size_t length) {
  pc_rewind_cache(&context->cache, length);
  context->length = length;
  context->phase = PC_FED;
  atomic_store(&context->interrupted, false);
}

precast_status precast_tokenize(precast_context *context, const char *text, size_t size, bool special, int32_t *tokens,
                                size_t capacity, size_t *count, precast_error *error) {
  REQUIRE(count);
  *count = 0;
  if (capacity) REQUIRE(tokens);
  TRY(require_text(context, text, size, error));
  pc_tokens found = {tokens, capacity, 0};
  pc_text_status status = pc_text_encode(context->text, string(text, size), special, &found);
  *count = found.count;
  return pc_pass_on(context->text, status, error);
}

precast_status precast_feed_tokens(precast_context *context, const int32_t *tokens, size_t count,
                                   precast_error *error) {
  REQUIRE(context);
  if (count) REQUIRE(tokens);
  size_t length = context->length;
  if (count > longest_prompt(context) || length + count > longest_prompt(context)) {
    return too_long(context, length + count, error);
  }
  TRY(check_ids(tokens, count, error));
  end_turn(context);
  if (count) memcpy(context->tokens + length, tokens, count * sizeof *tokens);
  set_length(context, length + count);
  return PRECAST_OK;
}

precast_status precast_feed(precast_context *context, const char *text, size_t size, precast_error *error) {
  TRY(require_text(context, text, size, error));
  if (pc_export.dimensions && context->length) {
    // It would follow the token that closes the first.
    return pc_fail(error, PRECAST_INVALID, "An embedder takes one text at a time. Embed or rewind the last one first.");
  }
  pc_tokens found = {context->fresh, context->settings.capacity, 0};
  pc_text_status status = pc_text_encode(context->text, string(text, size), !context->length, &found);
  if (found.count > found.capacity) return too_long(context, context->length + found.count, error);
  TRY(pc_pass_on(context->text, status, error));
  return precast_feed_tokens(context, found.ids, found.count, error);
}

precast_status precast_reset_chat(precast_context *context, const char *system, size_t size, bool trust_special_tokens,
                                  precast_error *error) {
  TRY(require_text(context, system, size, error));
  TRY(require_template(context, error));
  end_turn(context);
  return pc_pass_on(context->text, pc_chat_reset(context->text, (pc_string){system, size}, trust_special_tokens),
                    error);
}

precast_status precast_feed_turn(precast_context *context, const char *message, size_t size, precast_error *error) {
  TRY(require_text(context, message, size, error));
  TRY(require_template(context, error));
  end_turn(context);
  size_t capacity = context->settings.capacity, dropped = 0;
  size_t room = context->sampling.max_tokens ? context->sampling.max_tokens : ROOM_FOR_ANSWER;
  if (room > capacity / 4) room = capacity < 4 ? 1 : capacity / 4;
  struct tm now = pc_local_time();
  pc_tokens found = {context->fresh, longest_prompt(context), 0};
  pc_text_status status = pc_chat_prompt(context->text, string(message, size), &now, capacity - room, &found, &dropped);
  if (found.count > found.capacity) return too_long(context, found.count, error);
  TRY(pc_pass_on(context->text, status, error));
  TRY(check_ids(found.ids, found.count, error));

  size_t same = 0;
  while (same < found.count && same < context->length && found.ids[same] == context->tokens[same]) same++;
  pc_rewind_cache(&context->cache, same);
  memcpy(context->tokens, found.ids, found.count * sizeof *found.ids);
  set_length(context, found.count);
  context->turn = found.count;
  context->dropped_turns = dropped;
  return PRECAST_OK;
}

precast_status precast_rewind(precast_context *context, size_t length, precast_error *error) {
  REQUIRE(context);
  if (length > context->length) {
    return pc_fail(error, PRECAST_INVALID, "Cannot go back to %zu tokens: there are %zu.", length, context->length);
  }
  if (length != context->turn) end_turn(context);
  set_length(context, length);
  return PRECAST_OK;
}
