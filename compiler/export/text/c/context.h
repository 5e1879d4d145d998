// A context's memory, and what the files of this folder call in one another.

#ifndef PRECAST_TEXT_CONTEXT_H
#define PRECAST_TEXT_CONTEXT_H

#include <string.h>

#include "tables.h"
#include "text.h"

#define PC_AT(text, type, array) ((const type *)((const char *)(text)->tables + (array).offset))
#define PC_SCRATCH 28  // Bytes for each byte of a word, which BPE needs.

typedef struct {
  char *bytes;
  size_t size, capacity;
  bool overflowed;
} pc_buffer;

// An answer on its way from tokens to text. Each stage appends to a buffer, and remembers how far it has read.
typedef struct {
  uint32_t shown;  // The flags of the special tokens that are read.
  bool strip_space;
  unsigned char partial[4];  // A character that lacks its last bytes.
  size_t partial_size;
  pc_buffer decoded;
  size_t parsed;
  bool inside;  // Past the opening of a text.
  pc_buffer text;
  size_t firm;  // What follows in `text` is space, which an opening would take back.
  size_t scanned, released;
  bool stopped;
} pc_reader;

typedef struct {
  pc_string user, answer, reasoning;
  bool unanswered;
  bool spelled;            // Whether a text holds a control token.
  bool quotes;             // Whether those in the answer are text, as a user's are.
  const pc_rule *rule;     // One by which it cannot be shown, or that chooses a mode.
} pc_turn;

// What becomes of a control token that the template did not write: it is kept, it sets `forged`, or it is text.
typedef enum { PC_UNGUARDED, PC_CHECKED, PC_WRITTEN_ONLY } pc_guard;

struct pc_text {
  const pc_tables *tables;
  size_t context, capacity;
  char error[256];

  pc_buffer stages[3][2];  // For each list of steps, which write to the two by turns.
  unsigned char *cuts;
  void *scratch;
  pc_tokens *out;
  bool may_double;
  pc_guard guard;
  size_t accounted;  // How much of the prompt the control tokens so far account for.
  bool forged;

  bool trust, has_system, system_spelled, question_spelled;
  const pc_rule *system_rule, *question_rule;
  pc_buffer system, history, question, edited, joined, prompt;
  char *owners;  // For each byte of the prompt.
  size_t turn_count, forgotten;
  bool asked, may_reason, reasoning_opened;

  bool chat, ended, flushed;
  int32_t *answer;
  size_t answer_size;
  pc_reader reader, recorder;
  char stop_bytes[PC_MAX_STOP_BYTES];
  pc_string stops[PC_MAX_STOPS];
  size_t stop_count;
};

// text.c
pc_text_status pc_text_fail(pc_text *text, pc_text_status status, const char *message);
pc_text_status pc_text_check(pc_text *text, pc_string input);
pc_text_status pc_text_too_long(pc_text *text);

// strings.c
void pc_append(pc_buffer *buffer, pc_string string);
void pc_append_character(pc_buffer *buffer, uint32_t character);
// How many of `bytes` are the start of one character, which may be 0. `needed` is that character's whole length.
size_t pc_utf8_prefix(const unsigned char *bytes, size_t size, size_t *needed);
// These read the character after or before `at` in valid UTF-8, and move past it.
uint32_t pc_next_character(pc_string string, size_t *at);
uint32_t pc_previous_character(pc_string string, size_t *at);
size_t pc_find(pc_string string, pc_string sought, size_t from);  // SIZE_MAX if it is not there.
pc_string pc_strip(const pc_text *text, pc_string string, pc_array spaces, uint32_t left, uint32_t right);

// lookup.c
typedef struct {
  size_t low, high, length;
} pc_search;

uint32_t pc_classify(const pc_text *text, pc_array ranges, uint32_t character);
uint32_t pc_find_pair(const pc_pair *pairs, size_t count, uint32_t right);
// The value of the next longer key that a string starts with, or PC_NONE. A search begins as {0, lexicon.count, 0}.
uint32_t pc_next_prefix(const pc_text *text, pc_array lexicon, pc_string string, pc_search *search);
uint32_t pc_longest_prefix(const pc_text *text, pc_array lexicon, pc_string string, size_t *length);
uint32_t pc_look_up(const pc_text *text, pc_array lexicon, pc_string string);
// Where the match at `at` ends, or 0. Calls for one string begin with `at` 0, never go back, and own the scratch.
size_t pc_match(pc_text *text, const pc_pattern *pattern, pc_string string, size_t at);

// normalize.c. It fails if a buffer is too small.
bool pc_normalize(pc_text *text, pc_array steps, pc_buffer buffers[2], bool first, pc_string *string);

// models.c
void pc_encode_word(pc_text *text, pc_string word);

// encode.c
enum { PC_WRITTEN_START = 16, PC_WRITTEN_REST };  // In `owners`, beside the kinds of parts.
void pc_emit(pc_text *text, uint32_t token);
pc_text_status pc_encode_prompt(pc_text *text, bool spelled, pc_tokens *tokens);

// answer.c
void pc_divide_answer(pc_text *text, pc_string *content, pc_string *reasoning);

static inline pc_string pc_slice(pc_string string, size_t start, size_t end) {
  return (pc_string){string.bytes + start, end - start};
}

static inline pc_string pc_rest(pc_string string, size_t start) { return pc_slice(string, start, string.size); }

static inline pc_string pc_contents(const pc_buffer *buffer) { return (pc_string){buffer->bytes, buffer->size}; }

static inline void pc_clear(pc_buffer *buffer) { buffer->size = 0, buffer->overflowed = false; }

static inline pc_string pc_constant(const pc_text *text, pc_array array) {
  return (pc_string){PC_AT(text, char, array), array.count};
}

static inline bool pc_starts_with(pc_string string, pc_string start) {
  return string.size >= start.size && !memcmp(string.bytes, start.bytes, start.size);
}

static inline bool pc_ends_with(pc_string string, pc_string end) {
  return string.size >= end.size && pc_starts_with(pc_rest(string, string.size - end.size), end);
}

static inline uint32_t pc_flags(const pc_text *text, uint32_t token) {
  return token < text->tables->tokens.count ? PC_AT(text, pc_token, text->tables->tokens)[token].flags : 0;
}

#endif
