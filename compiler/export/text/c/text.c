// Divides a context's memory, and keeps its last error.

#include <stdio.h>

#include "context.h"

// A text may have this many bytes for each token of the context, and some more. Prose has about 4.
#define BYTES_PER_TOKEN 24
#define SPARE_BYTES 65536
#define MOST_BYTES (1u << 30)

typedef struct {
  char *memory;  // NULL while it is only measured.
  size_t size;
} arena;

static void *take(arena *from, size_t size) {
  size_t start = (from->size + 15) / 16 * 16;
  from->size = start + size;
  return from->memory ? from->memory + start : NULL;
}

static pc_buffer take_buffer(arena *from, size_t capacity) {
  return (pc_buffer){take(from, capacity), 0, capacity, false};
}

static size_t lay_out(pc_text *text, char *memory, const pc_tables *tables, size_t context) {
  size_t capacity = context < MOST_BYTES / BYTES_PER_TOKEN ? context * BYTES_PER_TOKEN + SPARE_BYTES : MOST_BYTES;
  size_t answer = context * tables->longest_token, chat = pc_chat_supported(tables) ? capacity : 0;
  arena from = {memory, sizeof(pc_text)};
  *text = (pc_text){.tables = tables, .context = context, .capacity = capacity};
  const pc_array steps[] = {tables->tokenizer.first_steps, tables->tokenizer.steps, tables->tokenizer.piece_steps};
  for (size_t list = 0; list < 3; list++)
    for (size_t side = 0; side < 2; side++)
      text->stages[list][side] = take_buffer(&from, steps[list].count ? capacity : 0);
  text->cuts = take(&from, capacity);
  text->scratch = take(&from, (capacity + 1) * PC_SCRATCH);
  pc_buffer *buffers[] = {&text->system, &text->question, &text->edited, &text->joined, &text->prompt};
  for (size_t index = 0; index < 5; index++) *buffers[index] = take_buffer(&from, chat);
  text->history = take_buffer(&from, 2 * chat);
  text->owners = take(&from, chat);
  text->answer = take(&from, context * sizeof(int32_t));
  text->reader.decoded = take_buffer(&from, answer);
  text->reader.text = take_buffer(&from, answer);
  text->recorder.decoded = take_buffer(&from, chat ? answer : 0);
  text->recorder.text = take_buffer(&from, chat ? answer : 0);
  return from.size;
}

size_t pc_text_size(const void *tables, size_t context) {
  pc_text measured;
  return lay_out(&measured, NULL, tables, context);
}

pc_text *pc_text_open(void *memory, const void *tables, size_t context) {
  lay_out(memory, memory, tables, context);
  return memory;
}

const char *pc_text_error(const pc_text *text) { return text->error; }

pc_text_status pc_text_fail(pc_text *text, pc_text_status status, const char *message) {
  snprintf(text->error, sizeof text->error, "%s", message);
  return status;
}

pc_text_status pc_text_too_long(pc_text *text) {
  snprintf(text->error, sizeof text->error,
           "The text is too long: a context of %lu tokens reads %lu bytes at most, before and after normalizing.",
           (unsigned long)text->context, (unsigned long)text->capacity);
  return PC_TEXT_TOO_LONG;
}

pc_text_status pc_text_check(pc_text *text, pc_string input) {
  if (input.size > text->capacity) return pc_text_too_long(text);
  for (size_t at = 0, needed; at < input.size; at += needed)
    if (pc_utf8_prefix((const unsigned char *)input.bytes + at, input.size - at, &needed) != needed) {
      snprintf(text->error, sizeof text->error, "The text is not UTF-8, at byte %lu.", (unsigned long)at);
      return PC_TEXT_INVALID;
    }
  return PC_TEXT_OK;
}

pc_string pc_text_token(const void *memory, int32_t token) {
  const pc_tables *tables = memory;
  if ((uint32_t)token >= tables->tokens.count) return (pc_string){"", 0};
  pc_array bytes = ((const pc_token *)((const char *)memory + tables->tokens.offset))[token].bytes;
  return (pc_string){(const char *)memory + bytes.offset, bytes.count};
}
