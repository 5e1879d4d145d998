// UTF-8, and buffers that never grow.

#include "context.h"

void pc_append(pc_buffer *buffer, pc_string string) {
  buffer->overflowed |= string.size > buffer->capacity - buffer->size;
  if (buffer->overflowed || !string.size) return;
  memmove(buffer->bytes + buffer->size, string.bytes, string.size);
  buffer->size += string.size;
}

void pc_append_character(pc_buffer *buffer, uint32_t character) {
  unsigned char bytes[4];
  size_t size = character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
  for (size_t at = size - 1; at; at--, character >>= 6) bytes[at] = (unsigned char)(0x80 | (character & 0x3F));
  bytes[0] = (unsigned char)(size == 1 ? character : 0xFF00u >> size | character);
  pc_append(buffer, (pc_string){(const char *)bytes, size});
}

size_t pc_utf8_prefix(const unsigned char *bytes, size_t size, size_t *needed) {
  unsigned lead = bytes[0];
  *needed = lead < 0xC2 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (lead > 0xF4 || (lead >= 0x80 && lead < 0xC2)) return 0;
  // The second byte rules out overlong forms, surrogates and what is past U+10FFFF.
  unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  size_t length = 1;
  for (; length < *needed && length < size && bytes[length] >= low && bytes[length] <= high; length++)
    low = 0x80, high = 0xBF;
  return length;
}

uint32_t pc_next_character(pc_string string, size_t *at) {
  const unsigned char *bytes = (const unsigned char *)string.bytes;
  uint32_t character = bytes[(*at)++];
  if (character < 0x80) return character;
  size_t rest = character < 0xE0 ? 1 : character < 0xF0 ? 2 : 3;
  for (character &= 0x3Fu >> rest; rest; rest--) character = character << 6 | (bytes[(*at)++] & 0x3F);
  return character;
}

uint32_t pc_previous_character(pc_string string, size_t *at) {
  while ((string.bytes[--*at] & 0xC0) == 0x80) continue;
  size_t start = *at;
  return pc_next_character(string, &start);
}

size_t pc_find(pc_string string, pc_string sought, size_t from) {
  for (; sought.size && from + sought.size <= string.size; from++)
    if (string.bytes[from] == sought.bytes[0] && pc_starts_with(pc_rest(string, from), sought)) return from;
  return SIZE_MAX;
}

static bool strips(const pc_text *text, pc_array spaces, uint32_t how, uint32_t character) {
  return how == PC_NEWLINES ? character == '\n' : how == PC_SPACES && pc_classify(text, spaces, character);
}

pc_string pc_strip(const pc_text *text, pc_string string, pc_array spaces, uint32_t left, uint32_t right) {
  size_t start = 0, end = string.size;
  for (size_t at = 0; at < end && strips(text, spaces, left, pc_next_character(string, &at));) start = at;
  for (size_t at = end; at > start && strips(text, spaces, right, pc_previous_character(string, &at));) end = at;
  return pc_slice(string, start, end);
}
