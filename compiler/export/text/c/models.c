// From one word to its tokens: BPE, Unigram and WordPiece.

#include "context.h"

#define NO_MERGE UINT64_MAX

// A word's symbols as a linked list, and a tournament over the merges of each with the next. A merge is its rank and
// then its place, so the root is the leftmost of the best. The leaves start at `tree[count]`.
typedef struct {
  uint64_t *tree;
  uint32_t *ids, *previous, *next;
  uint32_t count;
} symbols;

static uint64_t merge_at(const pc_text *text, const symbols *word, uint32_t at) {
  const pc_model *model = &text->tables->tokenizer.model;
  if (word->next[at] == word->count) return NO_MERGE;
  const uint32_t *row = PC_AT(text, uint32_t, model->rows) + word->ids[at];
  uint32_t rank = pc_find_pair(PC_AT(text, pc_pair, model->pairs) + row[0], row[1] - row[0], word->ids[word->next[at]]);
  return rank == PC_NONE ? NO_MERGE : (uint64_t)rank << 32 | at;
}

static void play(uint64_t *tree, size_t node) {
  tree[node] = tree[2 * node] < tree[2 * node + 1] ? tree[2 * node] : tree[2 * node + 1];
}

static void set_merge(symbols *word, uint32_t at, uint64_t merge) {
  size_t node = (size_t)word->count + at;
  for (word->tree[node] = merge; node /= 2;) play(word->tree, node);
}

static uint32_t first_symbols(const pc_text *text, const pc_model *model, pc_string string, uint32_t *ids) {
  uint32_t count = 0;
  bool after_unknown = false;
  for (size_t at = 0, end = 0; at < string.size; at = end) {
    pc_next_character(string, &end);
    pc_string character = pc_slice(string, at, end);
    uint32_t whole = model->flags & PC_BYTE_LEVEL ? PC_NONE : pc_look_up(text, model->pieces, character);
    bool by_byte = whole == PC_NONE && model->bytes.count;
    for (; at < end; at = by_byte ? at + 1 : end) {
      uint32_t id = by_byte ? PC_AT(text, uint32_t, model->bytes)[(unsigned char)string.bytes[at]] : whole;
      bool fused = after_unknown && model->flags & PC_FUSE_UNKNOWN;
      after_unknown = id == PC_NONE;
      if (!after_unknown) ids[count++] = id;
      else if (model->unknown != PC_NONE && !fused) ids[count++] = model->unknown;
    }
  }
  return count;
}

static void bpe(pc_text *text, const pc_model *model, pc_string string) {
  uint32_t whole = model->flags & PC_WHOLE_WORDS ? pc_look_up(text, model->pieces, string) : PC_NONE;
  if (whole != PC_NONE) {
    pc_emit(text, whole);
    return;
  }
  uint64_t *tree = text->scratch;
  uint32_t *ids = (uint32_t *)(tree + 2 * string.size);
  symbols word = {tree, ids, ids + string.size, ids + 2 * string.size, first_symbols(text, model, string, ids)};
  if (!word.count) return;
  for (uint32_t at = 0; at < word.count; at++) {
    word.previous[at] = at ? at - 1 : PC_NONE, word.next[at] = at + 1;
    tree[word.count + at] = merge_at(text, &word, at);
  }
  for (size_t node = word.count - 1; node; node--) play(tree, node);
  while (tree[1] != NO_MERGE) {
    uint32_t at = (uint32_t)tree[1], gone = word.next[at], before = word.previous[at];
    ids[at] = PC_AT(text, uint32_t, model->merged)[tree[1] >> 32];
    word.next[at] = word.next[gone];
    if (word.next[at] < word.count) word.previous[word.next[at]] = at;
    set_merge(&word, gone, NO_MERGE);
    set_merge(&word, at, merge_at(text, &word, at));
    if (before != PC_NONE) set_merge(&word, before, merge_at(text, &word, before));
  }
  for (uint32_t at = 0; at < word.count; at = word.next[at]) pc_emit(text, ids[at]);
}

// The best path that ends at a byte, by its last piece.
typedef struct {
  double score;
  uint32_t start, id, end;  // `end` is that of the next piece, once the whole path is known.
} path;

static void offer(path *paths, size_t start, size_t end, uint32_t id, double score) {
  score += paths[start].score;
  if (paths[end].start == PC_NONE || score > paths[end].score) paths[end] = (path){score, (uint32_t)start, id, 0};
}

static void emit_unknown(pc_text *text, const pc_model *model, pc_string run) {
  const uint32_t *bytes = PC_AT(text, uint32_t, model->bytes);
  uint32_t id = pc_look_up(text, model->pieces, run);
  bool by_byte = id == PC_NONE && model->bytes.count;
  for (size_t at = 0; by_byte && at < run.size; at++) by_byte = bytes[(unsigned char)run.bytes[at]] != PC_NONE;
  for (size_t at = 0; by_byte && at < run.size; at++) pc_emit(text, bytes[(unsigned char)run.bytes[at]]);
  if (!by_byte) pc_emit(text, id == PC_NONE ? model->unknown : id);
}

static void unigram(pc_text *text, const pc_model *model, pc_string word) {
  const double *scores = PC_AT(text, double, model->scores);
  path *paths = text->scratch;
  for (size_t at = 0; at <= word.size; at++) paths[at] = (path){0, PC_NONE, 0, 0};
  for (size_t at = 0, next = 0; at < word.size; at = next) {
    pc_next_character(word, &next);
    pc_search search = {0, model->pieces.count, 0};
    bool known = false;
    for (uint32_t id; (id = pc_next_prefix(text, model->pieces, pc_rest(word, at), &search)) != PC_NONE;) {
      offer(paths, at, at + search.length, id, scores[id]);
      known |= at + search.length == next;
    }
    if (!known) offer(paths, at, next, model->unknown, scores[model->scores.count - 1]);
  }
  for (size_t end = word.size; end; end = paths[end].start) paths[paths[end].start].end = (uint32_t)end;
  for (size_t at = 0, end; at < word.size; at = end) {
    end = paths[at].end;
    if (paths[end].id != model->unknown) {
      pc_emit(text, paths[end].id);
      continue;
    }
    while (end < word.size && paths[paths[end].end].id == model->unknown) end = paths[end].end;
    emit_unknown(text, model, pc_slice(word, at, end));
  }
}

static void wordpiece(pc_text *text, const pc_model *model, pc_string word) {
  uint32_t *ids = text->scratch;
  size_t count = 0, characters = 0;
  for (size_t at = 0; at < word.size; characters++) pc_next_character(word, &at);
  bool known = characters <= model->longest_word;
  for (size_t at = 0, length; known && at < word.size; at += length) {
    ids[count++] = pc_longest_prefix(text, at ? model->inner_pieces : model->pieces, pc_rest(word, at), &length);
    known = length > 0;
  }
  for (size_t index = 0; known && index < count; index++) pc_emit(text, ids[index]);
  if (!known) pc_emit(text, model->unknown);
}

void pc_encode_word(pc_text *text, pc_string word) {
  const pc_model *model = &text->tables->tokenizer.model;
  (model->kind == PC_BPE ? bpe : model->kind == PC_UNIGRAM ? unigram : wordpiece)(text, model, word);
}
