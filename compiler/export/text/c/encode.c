// From a text to its words, in the order of `tokenizers`: added tokens, the normalizer, normalized added tokens, and
// the splits.

#include <stdio.h>

#include "context.h"

enum { INSIDE, WORD, DROPPED };  // What starts at a byte.

static void put(pc_text *text, uint32_t token) {
  pc_tokens *out = text->out;
  if (text->may_double && token == text->tables->tokenizer.opening && out->count == 1) {
    text->may_double = false;
    return;
  }
  text->may_double &= !out->count && token == text->tables->tokenizer.opening;
  if (out->count < out->capacity) out->ids[out->count] = (int32_t)token;
  out->count++;
}

static void put_all(pc_text *text, pc_array ids) {
  for (size_t index = 0; index < ids.count; index++) put(text, PC_AT(text, uint32_t, ids)[index]);
}

// The control token that the template wrote at `at`, whose end it gives.
static uint32_t written_at(const pc_text *text, size_t at, size_t *end) {
  for (*end = at + 1; *end < text->prompt.size && text->owners[*end] == PC_WRITTEN_REST;) ++*end;
  return pc_look_up(text, text->tables->chat.controls, pc_slice(pc_contents(&text->prompt), at, *end));
}

static size_t next_written(const pc_text *text, size_t from) {
  const char *found = memchr(text->owners + from, PC_WRITTEN_START, text->prompt.size - from);
  return found ? (size_t)(found - text->owners) : text->prompt.size;
}

// Passes the template's next use of a control token. If there is none, a normalizer formed this one.
static void account_for(pc_text *text, uint32_t token) {
  while ((text->accounted = next_written(text, text->accounted)) < text->prompt.size)
    if (written_at(text, text->accounted, &text->accounted) == token) return;
  text->forged = true;
}

void pc_emit(pc_text *text, uint32_t token) {
  bool forgeable = text->guard != PC_UNGUARDED && pc_flags(text, token) & PC_FORGED;
  if (forgeable && text->guard == PC_WRITTEN_ONLY) {
    pc_array spellings = text->tables->chat.spellings;
    put_all(text, PC_AT(text, pc_array, spellings)[pc_flags(text, token) >> PC_SPELLING_SHIFT]);
    return;
  }
  if (forgeable) account_for(text, token);
  put(text, token);
}

static void split_word(pc_text *text, const pc_split *split, pc_string word, unsigned char *cuts) {
  unsigned previous = 0;
  for (size_t at = 0; at < word.size;) {
    size_t end = pc_match(text, &split->pattern, word, at);
    unsigned matched = end != 0;
    if (!at || ((matched || previous) && !(split->joins >> (2 * previous + matched) & 1)))
      cuts[at] = split->drops >> matched & 1 ? DROPPED : WORD;
    if (matched) at = end;
    else pc_next_character(word, &at);
    previous = matched;
  }
}

static void encode_piece(pc_text *text, pc_string piece) {
  pc_array splits = text->tables->tokenizer.splits;
  unsigned char *cuts = text->cuts;
  if (!piece.size) return;
  memset(cuts, INSIDE, piece.size);
  cuts[0] = WORD;
  for (size_t index = 0; index <= splits.count; index++)
    for (size_t at = 0, end; at < piece.size; at = end) {
      for (end = at + 1; end < piece.size && cuts[end] == INSIDE;) end++;
      if (cuts[at] == DROPPED) continue;
      if (index == splits.count) pc_encode_word(text, pc_slice(piece, at, end));
      else split_word(text, PC_AT(text, pc_split, splits) + index, pc_slice(piece, at, end), cuts + at);
    }
}

static bool is_whole_word(const pc_text *text, pc_string string, size_t start, size_t end) {
  pc_array letters = text->tables->tokenizer.word_characters;
  return !(start && pc_classify(text, letters, pc_previous_character(string, &start))) &&
         !(end < string.size && pc_classify(text, letters, pc_next_character(string, &end)));
}

// Finds the first added token from `*start` on that ends by `limit`.
static uint32_t find_added(const pc_text *text, pc_array added, pc_string string, size_t limit, size_t *start,
                           size_t *end) {
  for (size_t length; added.count && *start < limit;) {
    uint32_t token = pc_longest_prefix(text, added, pc_slice(string, *start, limit), &length);
    uint32_t flags = pc_flags(text, token);
    *end = *start + length;
    if (flags & PC_CONTROL && text->guard == PC_WRITTEN_ONLY) *start = *end;
    else if (token == PC_NONE || (flags & PC_SINGLE_WORD && !is_whole_word(text, string, *start, *end))) ++*start;
    else return token;
  }
  *start = *end = limit;
  return PC_NONE;
}

// Encodes the added tokens of a text, and hands what lies between them to the next stage.
static bool encode_stage(pc_text *text, pc_string string, bool normalized, bool first) {
  const pc_tokenizer *tokenizer = &text->tables->tokenizer;
  bool has_written = !normalized && text->guard == PC_WRITTEN_ONLY;
  size_t limit = has_written ? next_written(text, 0) : string.size;
  for (size_t at = 0, end; at < string.size; at = end) {
    size_t start = at;
    if (limit < at) limit = next_written(text, at);
    pc_array added = normalized ? tokenizer->normalized_added : tokenizer->added;
    uint32_t token = find_added(text, added, string, limit, &start, &end);
    bool written = token == PC_NONE && limit < string.size;
    if (written) token = written_at(text, limit, &end);
    uint32_t flags = pc_flags(text, token), left = flags & PC_LSTRIP ? PC_SPACES : PC_KEEP_ENDS;
    pc_string gap = pc_strip(text, pc_slice(string, at, start), tokenizer->spaces, PC_KEEP_ENDS, left);
    if (flags & PC_RSTRIP) {
      pc_string rest = pc_rest(string, end);
      end += rest.size - pc_strip(text, rest, tokenizer->spaces, PC_SPACES, PC_KEEP_ENDS).size;
    }
    bool opens = first && !at;
    if (gap.size && normalized) {
      if (!pc_normalize(text, tokenizer->piece_steps, text->stages[2], opens, &gap)) return false;
      encode_piece(text, gap);
    } else if (gap.size) {
      if (!pc_normalize(text, tokenizer->steps, text->stages[1], opens, &gap)) return false;
      if (!encode_stage(text, gap, true, opens)) return false;
    }
    if (token != PC_NONE) (written ? put : pc_emit)(text, token);
  }
  return true;
}

static pc_text_status encode(pc_text *text, pc_string input, bool special, pc_guard guard, pc_tokens *tokens) {
  const pc_tokenizer *tokenizer = &text->tables->tokenizer;
  text->out = tokens, text->may_double = special, text->guard = guard, text->accounted = 0, text->forged = false;
  tokens->count = 0;
  if (special) put_all(text, tokenizer->before);
  if (!pc_normalize(text, tokenizer->first_steps, text->stages[0], true, &input) ||
      !encode_stage(text, input, false, true)) {
    tokens->count = 0;
    return pc_text_too_long(text);
  }
  if (special) put_all(text, tokenizer->after);
  if (tokens->count <= tokens->capacity) return PC_TEXT_OK;
  snprintf(text->error, sizeof text->error, "The text has %lu tokens, and there is room for %lu.",
           (unsigned long)tokens->count, (unsigned long)tokens->capacity);
  return PC_TEXT_TOO_LONG;
}

pc_text_status pc_text_encode(pc_text *text, pc_string input, bool special, pc_tokens *tokens) {
  pc_text_status status = pc_text_check(text, input);
  tokens->count = 0;
  return status ? status : encode(text, input.size ? input : (pc_string){"", 0}, special, PC_UNGUARDED, tokens);
}

// Marks the control tokens that the template wrote, or that an answer may keep. Returns whether there are others.
static bool mark_written(pc_text *text) {
  pc_string prompt = pc_contents(&text->prompt);
  bool spelled = false;
  for (size_t at = 0, length; at < prompt.size; at += length ? length : 1) {
    uint32_t token = pc_longest_prefix(text, text->tables->chat.controls, pc_rest(prompt, at), &length);
    if (token == PC_NONE) continue;
    char owner = text->owners[at];
    bool allowed = owner == PC_LITERAL || (owner >= PC_ANSWER && !(pc_flags(text, token) & PC_FRAMING));
    for (size_t index = 1; index < length; index++) allowed &= text->owners[at + index] == owner;
    if (allowed) memset(text->owners + at, PC_WRITTEN_REST, length), text->owners[at] = PC_WRITTEN_START;
    else spelled = true, length = 1;
  }
  return spelled;
}

// As in `PromptEncoder`, a prompt whose texts give no control token gets the usual ids.
pc_text_status pc_encode_prompt(pc_text *text, bool spelled, pc_tokens *tokens) {
  pc_string prompt = pc_contents(&text->prompt);
  if (text->trust) return encode(text, prompt, false, PC_UNGUARDED, tokens);
  if (!mark_written(text) && !spelled) {
    pc_text_status status = encode(text, prompt, false, PC_CHECKED, tokens);
    if (!text->forged) return status;
  }
  return encode(text, prompt, false, PC_WRITTEN_ONLY, tokens);
}
