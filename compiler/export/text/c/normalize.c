// The steps of a normalizer. Each reads valid UTF-8, and appends valid UTF-8 to a buffer.

#include "context.h"

#define ITSELF '\xFF'
#define LONGEST_CLUSTER 5
#define CAPITAL_SIGMA 0x3A3
#define FINAL_SIGMA 0x3C2

static pc_string nth_text(const pc_text *text, const pc_step *step, uint32_t index) {
  return pc_constant(text, PC_AT(text, pc_array, step->data)[index]);
}

// `table` gives each character one of the texts in `data`, in which a byte stands for the character itself.
static void map(pc_text *text, const pc_step *step, pc_string in, pc_buffer *out) {
  for (size_t start = 0, end = 0; start < in.size; start = end) {
    pc_string mapped = nth_text(text, step, pc_classify(text, step->table, pc_next_character(in, &end)));
    for (size_t at = 0; at < mapped.size; at++)
      pc_append(out, mapped.bytes[at] == ITSELF ? pc_slice(in, start, end) : pc_slice(mapped, at, at + 1));
  }
}

static void replace(pc_text *text, const pc_step *step, pc_string in, pc_buffer *out) {
  for (size_t at = 0; at < in.size;) {
    size_t end = pc_match(text, &step->pattern, in, at);
    if (end) pc_append(out, pc_constant(text, step->data)), at = end;
    else pc_append_character(out, pc_next_character(in, &at));
  }
}

static void prepend(pc_text *text, const pc_step *step, pc_string in, bool first, pc_buffer *out) {
  pc_string prefix = pc_constant(text, step->data);
  bool skipped = (step->flags & PC_IF_MISSING && pc_starts_with(in, prefix)) || (step->flags & PC_IF_FIRST && !first);
  if (in.size && !skipped) pc_append(out, prefix);
  pc_append(out, in);
}

// Sorts each run of marks by the combining classes in `table`, with one pass for each class that the run has.
static void reorder(pc_text *text, const pc_step *step, pc_string in, pc_buffer *out) {
  for (size_t start = 0, end = 0; start < in.size; start = end) {
    uint32_t wanted = pc_classify(text, step->table, pc_next_character(in, &end));
    if (!wanted) {
      pc_append(out, pc_slice(in, start, end));
      continue;
    }
    for (size_t at = end; at < in.size && pc_classify(text, step->table, pc_next_character(in, &at));) end = at;
    for (uint32_t next = wanted = 0; wanted != PC_NONE; wanted = next) {
      next = PC_NONE;
      for (size_t at = start; at < end;) {
        uint32_t mark = pc_next_character(in, &at), rank = pc_classify(text, step->table, mark);
        if (rank == wanted) pc_append_character(out, mark);
        else if (rank > wanted && rank < next) next = rank;
      }
    }
  }
}

// Canonical composition of decomposed and ordered text. `table` has the combining classes, and `data` three arrays:
// ranges that give a starter its row, the rows, and the pairs.
static void compose(pc_text *text, const pc_step *step, pc_string in, pc_buffer *out) {
  const pc_array *arrays = PC_AT(text, pc_array, step->data);
  const uint32_t *rows = PC_AT(text, uint32_t, arrays[1]);
  uint32_t *characters = text->scratch, last_rank = 0;
  size_t count = 0, starter = SIZE_MAX;
  for (size_t at = 0; at < in.size;) {
    uint32_t character = pc_next_character(in, &at), rank = pc_classify(text, step->table, character);
    if (starter != SIZE_MAX && (starter == count - 1 || last_rank < rank)) {
      const uint32_t *row = rows + pc_classify(text, arrays[0], characters[starter]);
      uint32_t composed = pc_find_pair(PC_AT(text, pc_pair, arrays[2]) + row[0], row[1] - row[0], character);
      if (composed != PC_NONE) {
        characters[starter] = composed;
        continue;
      }
    }
    if (!rank) starter = count;
    characters[count++] = character, last_rank = rank;
  }
  for (size_t index = 0; index < count; index++) pc_append_character(out, characters[index]);
}

// SentencePiece's map, as `tokenizers` applies it: the shortest key of the lexicon `table` that begins a short grapheme
// cluster replaces all of it. Any other cluster is mapped character by character.
static void map_clusters(pc_text *text, const pc_step *step, pc_string in, pc_buffer *out) {
  for (size_t at = 0; at < in.size;) {
    size_t end = pc_match(text, &step->pattern, in, at);
    for (bool whole = end - at <= LONGEST_CLUSTER; at < end; whole = false) {
      size_t next = at;
      pc_next_character(in, &next);
      pc_string sought = pc_slice(in, at, whole ? end : next);
      uint32_t found = pc_next_prefix(text, step->table, sought, &(pc_search){0, step->table.count, 0});
      pc_append(out, found == PC_NONE ? pc_slice(in, at, next) : nth_text(text, step, found));
      at = found == PC_NONE ? next : at + sought.size;
    }
  }
}

// Lowers a sigma that ends a word. In `table`, 1 is a cased letter, and 2 a character that case ignores.
static void end_sigmas(pc_text *text, const pc_step *step, pc_string in, pc_buffer *out) {
  bool after_letter = false;
  for (size_t at = 0; at < in.size;) {
    uint32_t character = pc_next_character(in, &at), kind = pc_classify(text, step->table, character), next = 2;
    bool may_end = after_letter && character == CAPITAL_SIGMA;
    for (size_t ahead = at; may_end && next == 2 && ahead < in.size;)
      next = pc_classify(text, step->table, pc_next_character(in, &ahead));
    pc_append_character(out, may_end && next != 1 ? FINAL_SIGMA : character);
    if (kind != 2) after_letter = kind == 1;
  }
}

bool pc_normalize(pc_text *text, pc_array steps, pc_buffer buffers[2], bool first, pc_string *string) {
  for (size_t index = 0; index < steps.count; index++) {
    const pc_step *step = PC_AT(text, pc_step, steps) + index;
    pc_buffer *out = &buffers[index % 2];
    pc_clear(out);
    switch (step->kind) {
      case PC_MAP: map(text, step, *string, out); break;
      case PC_REPLACE: replace(text, step, *string, out); break;
      case PC_PREPEND: prepend(text, step, *string, first, out); break;
      case PC_REORDER: reorder(text, step, *string, out); break;
      case PC_COMPOSE: compose(text, step, *string, out); break;
      case PC_CHARSMAP: map_clusters(text, step, *string, out); break;
      case PC_FINAL_SIGMA: end_sigmas(text, step, *string, out); break;
      case PC_STRIP:
        pc_append(out, pc_strip(text, *string, step->table, step->flags & PC_LEFT ? PC_SPACES : PC_KEEP_ENDS,
                                step->flags & PC_RIGHT ? PC_SPACES : PC_KEEP_ENDS));
    }
    if (out->overflowed) return false;
    *string = pc_contents(out);
  }
  return true;
}
