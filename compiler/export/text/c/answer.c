// From an answer's tokens to its text, as `Reader` in runtime/results.py reads them with no tools.

#include "context.h"

static const pc_string REPLACEMENT = {"\xEF\xBF\xBD", 3};

static void restart(const pc_text *text, pc_reader *reader, uint32_t shown) {
  *reader = (pc_reader){.decoded = reader->decoded, .text = reader->text, .shown = text->chat ? shown : 0};
  reader->strip_space = text->chat && text->tables->tokenizer.strips_space;
  pc_clear(&reader->decoded), pc_clear(&reader->text);
}

static bool is_hidden(const pc_text *text, const pc_reader *reader, int32_t token) {
  uint32_t flags = pc_flags(text, (uint32_t)token);
  if (!(flags & PC_SPECIAL) || flags & reader->shown) return false;
  for (size_t index = 0; index < text->stop_count; index++)
    if (pc_find(text->stops[index], pc_text_token(text->tables, token), 0) != SIZE_MAX) return false;
  return true;
}

// Appends whole characters. As in Python, each longest run that only begins a character becomes one U+FFFD.
static void decode(const pc_text *text, pc_reader *reader, int32_t token) {
  if (is_hidden(text, reader, token)) return;
  pc_string bytes = pc_text_token(text->tables, token);
  size_t at = reader->strip_space && bytes.size && bytes.bytes[0] == ' ';
  reader->strip_space = false;
  for (size_t needed; at < bytes.size; at++) {
    reader->partial[reader->partial_size++] = (unsigned char)bytes.bytes[at];
    size_t size = reader->partial_size, valid = pc_utf8_prefix(reader->partial, size, &needed);
    if (valid == size && size < needed) continue;
    pc_append(&reader->decoded, valid == size ? (pc_string){(const char *)reader->partial, size} : REPLACEMENT);
    reader->partial_size = 0;
    // The byte that broke off a character may begin the next.
    if (valid < size && size > 1) at--;
  }
}

static void finish_decoding(pc_reader *reader) {
  if (reader->partial_size) pc_append(&reader->decoded, REPLACEMENT);
  reader->partial_size = 0;
}

// Where a marker starts, or else where the string ends with a start of it, or else the string's end.
static size_t find_start(pc_string string, pc_string marker, size_t at) {
  for (; at < string.size; at++) {
    pc_string rest = pc_rest(string, at);
    if (marker.size && (pc_starts_with(rest, marker) || pc_starts_with(marker, rest))) break;
  }
  return at;
}

static void pass(pc_reader *reader, pc_string string, size_t end) {
  pc_append(&reader->text, pc_slice(string, reader->parsed, end));
  reader->parsed = end;
}

// Passes over the opening of a text, if one comes. Returns false while that cannot be told.
static bool open_text(const pc_text *text, pc_reader *reader, pc_string string) {
  const pc_template *chat = &text->tables->chat;
  if (!chat->text_openings.count) return true;
  pc_string rest = pc_strip(text, pc_rest(string, reader->parsed), chat->spaces, PC_SPACES, PC_KEEP_ENDS);
  pass(reader, string, string.size - rest.size);
  bool may_open = false;
  for (size_t index = 0; index < chat->text_openings.count; index++) {
    pc_string opening = pc_constant(text, PC_AT(text, pc_array, chat->text_openings)[index]);
    if (pc_starts_with(rest, opening)) {
      reader->parsed += opening.size, reader->text.size = reader->firm;
      return true;
    }
    may_open |= pc_starts_with(opening, rest);
  }
  return !may_open;
}

// Takes out the markers that some models wrap their text in.
static void parse(const pc_text *text, pc_reader *reader, pc_string string, bool last) {
  pc_string closing = text->chat ? pc_constant(text, text->tables->chat.text_closing) : (pc_string){"", 0};
  while ((reader->inside = reader->inside || !text->chat || open_text(text, reader, string))) {
    size_t start = reader->parsed;
    pass(reader, string, find_start(string, closing, start));
    if (reader->parsed > start) reader->firm = reader->text.size;
    if (!closing.size || !pc_starts_with(pc_rest(string, reader->parsed), closing)) break;
    reader->parsed += closing.size, reader->inside = false;
  }
  if (last) pass(reader, string, string.size), reader->firm = reader->text.size;
}

// Releases text up to the stop string that ends first, and holds back what may be the start of one.
static void scan(const pc_text *text, pc_reader *reader, bool last) {
  pc_string string = {reader->text.bytes, reader->firm};
  size_t end = string.size;
  while (!reader->stopped && reader->scanned < string.size) {
    pc_string read = pc_slice(string, 0, ++reader->scanned);
    for (size_t index = 0; index < text->stop_count; index++)
      if (pc_ends_with(read, text->stops[index]) && read.size - text->stops[index].size < end)
        end = read.size - text->stops[index].size, reader->stopped = true;
  }
  for (size_t index = 0; !reader->stopped && !last && index < text->stop_count; index++) {
    size_t start = find_start(string, text->stops[index], reader->released);
    if (start < end) end = start;
  }
  reader->released = end;
}

pc_text_status pc_answer_begin(pc_text *text, bool chat, const pc_string *stops, size_t stop_count) {
  size_t size = 0;
  if (stop_count > PC_MAX_STOPS) return pc_text_fail(text, PC_TEXT_INVALID, "There may be 16 stop strings at most.");
  for (size_t index = 0; index < stop_count; size += stops[index++].size) {
    if (stops[index].size > PC_MAX_STOP_BYTES - size)
      return pc_text_fail(text, PC_TEXT_INVALID, "The stop strings may have 1,024 bytes in all.");
    if (pc_text_check(text, stops[index])) return pc_text_fail(text, PC_TEXT_INVALID, "A stop string is not UTF-8.");
  }
  pc_buffer copies = {text->stop_bytes, 0, sizeof text->stop_bytes, false};
  text->stop_count = 0;
  for (size_t index = 0; index < stop_count; index++) {
    if (stops[index].size) text->stops[text->stop_count++] = (pc_string){copies.bytes + copies.size, stops[index].size};
    pc_append(&copies, stops[index]);
  }
  text->chat = chat && pc_chat_supported(text->tables);
  text->ended = text->flushed = false, text->answer_size = 0;
  restart(text, &text->reader, PC_SHOWN_IN_TEXT);
  return PC_TEXT_OK;
}

bool pc_answer_ends_at(const pc_text *text, int32_t token) {
  return pc_flags(text, (uint32_t)token) & (text->chat ? PC_STOP | PC_CHAT_STOP : PC_STOP);
}

bool pc_answer_push(pc_text *text, int32_t token, bool last, pc_string *piece) {
  pc_reader *reader = &text->reader;
  size_t start = reader->released;
  if (!text->ended) {
    bool stops = pc_answer_ends_at(text, token) || text->answer_size == text->context;
    if (!stops) decode(text, reader, text->answer[text->answer_size++] = token);
    text->flushed = last || stops;
    if (text->flushed) finish_decoding(reader);
    parse(text, reader, pc_contents(&reader->decoded), text->flushed);
    scan(text, reader, text->flushed);
    text->ended = text->flushed || reader->stopped;
  }
  *piece = pc_slice(pc_contents(&reader->text), start, reader->released);
  return text->ended;
}

bool pc_answer_stopped(const pc_text *text) { return text->reader.stopped; }

// Takes the reasoning off the front of a text, as `ReasoningSplitter` does.
static pc_string take_reasoning(const pc_text *text, pc_string *string) {
  const pc_template *chat = &text->tables->chat;
  pc_string opening = pc_constant(text, chat->reasoning_opening), closing = pc_constant(text, chat->reasoning_closing);
  if (!text->reasoning_opened) {
    pc_string begun = pc_strip(text, *string, chat->spaces, PC_SPACES, PC_KEEP_ENDS);
    if (!pc_starts_with(begun, opening)) {
      if (!text->flushed && pc_starts_with(opening, begun)) string->size = 0;
      return (pc_string){"", 0};
    }
    *string = pc_rest(begun, opening.size);
  }
  size_t end = find_start(*string, closing, 0);
  bool closed = pc_starts_with(pc_rest(*string, end), closing);
  pc_string reasoning = pc_slice(*string, 0, closed || !text->flushed ? end : string->size);
  pc_string rest = pc_rest(*string, closed ? end + closing.size : string->size);
  *string = pc_strip(text, rest, chat->spaces, PC_NEWLINES, PC_KEEP_ENDS);
  return pc_strip(text, reasoning, chat->spaces, PC_NEWLINES, PC_NEWLINES);
}

// Reads the answer again, into the two parts that the history keeps.
void pc_divide_answer(pc_text *text, pc_string *content, pc_string *reasoning) {
  pc_reader *reader = &text->recorder;
  restart(text, reader, PC_SHOWN_IN_TEXT | (text->may_reason ? PC_SHOWN_IN_REASONING : 0));
  for (size_t index = 0; index < text->answer_size; index++) decode(text, reader, text->answer[index]);
  if (text->flushed) finish_decoding(reader);
  pc_string string = pc_contents(&reader->decoded);
  *reasoning = text->may_reason ? take_reasoning(text, &string) : (pc_string){"", 0};
  parse(text, reader, string, text->flushed);
  scan(text, reader, text->flushed);
  *content = (pc_string){reader->text.bytes, reader->released};
  if (text->reader.stopped) {
    pc_string stop = pc_slice(pc_contents(&text->reader.text), text->reader.released, text->reader.scanned);
    size_t at = pc_find(*reasoning, stop, 0);
    if (at != SIZE_MAX) reasoning->size = at;
  }
}
