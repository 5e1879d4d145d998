// A libFuzzer target for an export's text input. TABLES names a file of tables.
//
// An input is a list of calls, each a byte that chooses it and then its text, up to a byte of 255.

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "context.h"

#define CONTEXT 256

static void *tables;
static pc_text opened;

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  FILE *file = fopen(getenv("TABLES"), "rb");
  fseek(file, 0, SEEK_END);
  size_t size = (size_t)ftell(file);
  rewind(file);
  tables = malloc(size);
  if (fread(tables, 1, size, file) != size) abort();
  fclose(file);
  // Each part of the context gets a block of its own, or a write from one into the next would go unseen.
  void *memory = malloc(pc_text_size(tables, CONTEXT));
  opened = *pc_text_open(memory, tables, CONTEXT);
  free(memory);
  pc_buffer *buffers[] = {&opened.system,      &opened.history,          &opened.question,     &opened.edited,
                          &opened.joined,      &opened.prompt,           &opened.reader.text,  &opened.reader.decoded,
                          &opened.recorder.text, &opened.recorder.decoded};
  for (size_t index = 0; index < 16; index++) {
    pc_buffer *buffer = index < 10 ? buffers[index] : &opened.stages[index / 2 - 5][index % 2];
    buffer->bytes = malloc(buffer->capacity);
  }
  opened.cuts = malloc(opened.capacity), opened.scratch = malloc((opened.capacity + 1) * PC_SCRATCH);
  opened.owners = malloc(opened.prompt.capacity), opened.answer = malloc(CONTEXT * sizeof *opened.answer);
  return 0;
}

// Answers with some tokens, and checks that every piece is whole UTF-8.
static void answer(pc_text *text, pc_tokens said, pc_string stop, unsigned choice) {
  if (pc_answer_begin(text, choice & 8, &stop, choice >> 4 & 1)) return;
  bool ended = false;
  for (size_t index = 0; index < said.count && !ended; index++) {
    pc_string piece;
    ended = pc_answer_push(text, said.ids[index], choice & 32 && index + 1 == said.count, &piece);
    assert(pc_text_encode(text, piece, false, &(pc_tokens){NULL, 0, 0}) != PC_TEXT_INVALID);
  }
  pc_chat_commit(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  pc_text context = opened, *text = &context;
  int32_t *ids = malloc(CONTEXT * sizeof *ids);
  for (size_t at = 0, end; at < size; at = end + 1) {
    unsigned choice = data[at++];
    for (end = at; end < size && data[end] != 255;) end++;
    // A copy of its own, so that a read past either end is seen. Some are repeated until they fill the memory.
    size_t repeats = choice == 250 || choice == 251 ? (choice == 250 ? 70000 : 700) / (end - at + 1) : 1, dropped;
    char *bytes = malloc((end - at) * repeats);
    for (size_t index = 0; index < repeats; index++) memcpy(bytes + index * (end - at), data + at, end - at);
    pc_string input = {bytes, (end - at) * repeats};
    pc_tokens tokens = {ids, CONTEXT, 0};
    const struct tm now = {.tm_year = 126, .tm_mon = (int)choice % 12, .tm_mday = 1};
    switch (choice % 8) {
      case 0: pc_chat_reset(text, choice & 8 ? input : (pc_string){NULL, 0}, choice & 16); break;
      case 1:
      case 2: pc_chat_prompt(text, input, &now, choice, &tokens, &dropped); break;
      case 3:
      case 4:
        if (!pc_text_encode(text, input, choice & 64, &tokens)) answer(text, tokens, (pc_string){"a b", 3}, choice);
        break;
      default:
        for (; tokens.count < CONTEXT && 2 * tokens.count + 1 < input.size; tokens.count++)
          ids[tokens.count] = data[at + 2 * tokens.count] + 256 * (signed char)bytes[2 * tokens.count + 1];
        answer(text, tokens, (pc_string){bytes, input.size < 2 ? input.size : 2}, choice);
    }
    free(bytes);
  }
  free(ids);
  return 0;
}
