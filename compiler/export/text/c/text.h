// Between text and tokens, for one context: all that the rest of the library calls.
//
// `tables` is what `compile_text` returned, at an address that divides by 8. It is only read, so threads share it.
// Texts are UTF-8 with a length, and may hold NUL. Nothing here allocates, prints, aborts or reads a clock.

#ifndef PRECAST_TEXT_H
#define PRECAST_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define PC_MAX_STOPS 16
#define PC_MAX_STOP_BYTES 1024  // Of all stop strings together.

typedef enum {
  PC_TEXT_OK,
  PC_TEXT_INVALID,      // Not UTF-8, or too many stop strings.
  PC_TEXT_TOO_LONG,     // More bytes than the context has memory for, or more tokens than `capacity`.
  PC_TEXT_UNSUPPORTED,  // There is no template, or its tables do not cover this message.
} pc_text_status;

typedef struct {
  const char *bytes;
  size_t size;
} pc_string;

typedef struct {
  int32_t *ids;
  size_t capacity;
  size_t count;  // Set by each call. If it is above `capacity`, the call fails and the ids past that are not written.
} pc_tokens;

typedef struct pc_text pc_text;

// The memory for a context of so many tokens, aligned as by malloc. Only what a text needs of it is touched, and it
// need not be zeroed.
size_t pc_text_size(const void *tables, size_t context);
pc_text *pc_text_open(void *memory, const void *tables, size_t context);
// Why the last call failed, as a sentence. It lasts until the next call.
const char *pc_text_error(const pc_text *text);

// `Model.encode` of a string: it may spell special tokens. With `special`, it gets the tokenizer's own, such as BOS.
pc_text_status pc_text_encode(pc_text *text, pc_string input, bool special, pc_tokens *tokens);
// What a token adds to a text, or a special token's name. It may be part of a character.
pc_string pc_text_token(const void *tables, int32_t token);

// A chat, whose history is kept here as text, as `precast run` keeps it.
bool pc_chat_supported(const void *tables);
// Forgets every turn. `system.bytes` is NULL for no system message, which is how a context opens. With
// `trust`, messages may spell control tokens, as with `--trust-special-tokens`.
pc_text_status pc_chat_reset(pc_text *text, pc_string system, bool trust);
// The whole prompt for the history and one more message, which may differ from the last prompt anywhere. The oldest
// turns are dropped while it has more than `fit` tokens, and `dropped` counts them. A failure changes no history.
pc_text_status pc_chat_prompt(pc_text *text, pc_string message, const struct tm *now, size_t fit, pc_tokens *tokens,
                              size_t *dropped);

// The answer to the last prompt. `chat` says whether that came from `pc_chat_prompt`. The stop strings are copied.
pc_text_status pc_answer_begin(pc_text *text, bool chat, const pc_string *stops, size_t stop_count);
// Whether picking this token ends the answer: the model's stop tokens, and in a chat its template's.
bool pc_answer_ends_at(const pc_text *text, int32_t token);
// Takes every picked token, a final stop token included, and gives the text that it releases: whole characters, often
// none, not ended by NUL, and good until the next `pc_answer_begin`. `last` says that the answer is at its length.
// Returns whether the answer has ended, for any of the three reasons. At most `context` tokens may be pushed.
bool pc_answer_push(pc_text *text, int32_t token, bool last, pc_string *piece);
// Whether the answer ended at a stop string.
bool pc_answer_stopped(const pc_text *text);
// Adds the message and its answer so far to the history, unless that has no text. Call it once after a chat's answer,
// ended or interrupted, before the next prompt. A second call does nothing.
void pc_chat_commit(pc_text *text);

#endif
