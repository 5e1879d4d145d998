// Searches of the tables: ranges, pairs, lexicons and patterns.

#include "context.h"

uint32_t pc_classify(const pc_text *text, pc_array ranges, uint32_t character) {
  const pc_range *range = PC_AT(text, pc_range, ranges);
  for (size_t count = ranges.count; count > 1; count -= count / 2)
    if (range[count / 2].start <= character) range += count / 2;
  return range->value;
}

uint32_t pc_find_pair(const pc_pair *pair, size_t count, uint32_t right) {
  if (!count) return PC_NONE;
  for (; count > 1; count -= count / 2)
    if (pair[count / 2].right <= right) pair += count / 2;
  return pair->right == right ? pair->value : PC_NONE;
}

// Of entries that share their first `at` bytes, the first whose next byte is at least `byte`.
static size_t lower_bound(const pc_text *text, const pc_entry *entries, size_t low, size_t high, size_t at, int byte) {
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    pc_array key = entries[middle].key;
    if (key.count <= at || PC_AT(text, unsigned char, key)[at] < byte) low = middle + 1;
    else high = middle;
  }
  return low;
}

uint32_t pc_next_prefix(const pc_text *text, pc_array lexicon, pc_string string, pc_search *search) {
  const pc_entry *entries = PC_AT(text, pc_entry, lexicon);
  while (search->low < search->high && search->length < string.size) {
    size_t at = search->length++;
    int byte = (unsigned char)string.bytes[at];
    search->low = lower_bound(text, entries, search->low, search->high, at, byte);
    search->high = lower_bound(text, entries, search->low, search->high, at, byte + 1);
    if (search->low < search->high && entries[search->low].key.count == search->length)
      return entries[search->low].value;
  }
  return PC_NONE;
}

uint32_t pc_longest_prefix(const pc_text *text, pc_array lexicon, pc_string string, size_t *length) {
  pc_search search = {0, lexicon.count, 0};
  uint32_t longest = PC_NONE, value;
  for (*length = 0; (value = pc_next_prefix(text, lexicon, string, &search)) != PC_NONE; *length = search.length)
    longest = value;
  return longest;
}

uint32_t pc_look_up(const pc_text *text, pc_array lexicon, pc_string string) {
  size_t length;
  uint32_t value = pc_longest_prefix(text, lexicon, string, &length);
  return length == string.size ? value : PC_NONE;
}

// A state that an earlier call met at the same place led to no match, or this call would have begun after it. Stopping
// there keeps the time linear for a pattern such as `\s+$`.
size_t pc_match(pc_text *text, const pc_pattern *pattern, pc_string string, size_t at) {
  const uint32_t *moves = PC_AT(text, uint32_t, pattern->moves), *loops = PC_AT(text, uint32_t, pattern->loops);
  uint32_t *met = text->scratch;
  if (!at) memset(met, 0, (string.size + 1) * sizeof *met);
  size_t end = 0;
  for (uint32_t state = 1; state && !(met[at] & loops[state]);) {
    met[at] |= loops[state];
    size_t next = at;
    uint32_t kind = at < string.size ? pc_classify(text, pattern->classes, pc_next_character(string, &next)) : 0;
    uint32_t move = moves[state * pattern->width + kind];
    if (move & 1) end = at;
    state = move >> 1, at = next;
  }
  return end;
}
