// The layout of the tables. The Python modules beside `c/` write each struct's fields in this order, as 32-bit words.
//
// A library opens only the tables of its own export, so they carry no version, and the code here trusts them.

#ifndef PRECAST_TABLES_H
#define PRECAST_TABLES_H

#include <stdint.h>

#define PC_NONE UINT32_MAX

// An array, by its offset in bytes from the start of the tables.
typedef struct {
  uint32_t offset, count;
} pc_array;

// A function of characters is an array of these, sorted. Each gives the value up to the next one's start.
typedef struct {
  uint32_t start, value;
} pc_range;

// A lexicon is an array of these, sorted by their bytes.
typedef struct {
  pc_array key;
  uint32_t value;
} pc_entry;

// Two neighbours and what they join to. `rows[left]` is where the pairs of a left part start, sorted by `right`.
typedef struct {
  uint32_t right, value;
} pc_pair;

// A regex as a DFA. State 0 is dead, and 1 the start.
typedef struct {
  pc_array classes;  // Ranges. Class 0 is the end of the text.
  uint32_t width;    // The number of classes.
  pc_array moves;    // For each state and class, twice the next state, plus 1 if a match ends before this character.
  pc_array loops;    // For each state, a bit of its own if it can go round and round with no match, and otherwise 0.
} pc_pattern;

enum { PC_MAP, PC_REPLACE, PC_PREPEND, PC_STRIP, PC_REORDER, PC_COMPOSE, PC_CHARSMAP, PC_FINAL_SIGMA };
enum { PC_LEFT = 1, PC_RIGHT = 2 };           // The flags of PC_STRIP.
enum { PC_IF_MISSING = 1, PC_IF_FIRST = 2 };  // Those of PC_PREPEND.

// A step of a normalizer. normalize.c says what each kind reads.
typedef struct {
  uint32_t kind, flags;
  pc_array table, data;
  pc_pattern pattern;
} pc_step;

// A step of a pre-tokenizer, which cuts each word into matches and the gaps between them.
typedef struct {
  pc_pattern pattern;
  uint32_t joins;  // Bit `2 * previous + this`, where a match is 1 and a gap 0, says that the two are one word.
  uint32_t drops;  // Bit `this` says that it is left out.
} pc_split;

// A token's flags.
enum {
  PC_SPECIAL = 1,
  PC_LSTRIP = 2,
  PC_RSTRIP = 4,
  PC_SINGLE_WORD = 8,
  PC_CONTROL = 16,  // Only the template may write it.
  PC_FRAMING = 32,  // A control token that not even an answer may hold.
  PC_FORGED = 64,   // A control token that does not stand for an unknown character.
  PC_STOP = 128,
  PC_CHAT_STOP = 256,
  PC_SHOWN_IN_TEXT = 512,  // A special token that marks an answer's text, and so must be read.
  PC_SHOWN_IN_REASONING = 1024,
  PC_SPELLING_SHIFT = 11,  // The bits from here on are a PC_FORGED token's index in `spellings`.
};

typedef struct {
  pc_array bytes;
  uint32_t flags;
} pc_token;

enum { PC_BPE, PC_UNIGRAM, PC_WORDPIECE };
enum { PC_BYTE_LEVEL = 1, PC_WHOLE_WORDS = 2, PC_FUSE_UNKNOWN = 4 };

typedef struct {
  uint32_t kind, flags, unknown;
  pc_array pieces;  // A lexicon of ids.
  pc_array bytes;   // The id of each byte, or none of them.
  // BPE. A pair's value is its rank, and `merged` has the id for each rank.
  pc_array rows, pairs, merged;
  // Unigram: a double for each id, and a last one for an unknown character.
  pc_array scores;
  // WordPiece: a lexicon of the pieces inside a word, and the most characters of a word.
  pc_array inner_pieces;
  uint32_t longest_word;
} pc_model;

typedef struct {
  pc_array first_steps, steps, piece_steps;  // Before any added token is found, between the two kinds, and after both.
  pc_array added, normalized_added;          // Lexicons of ids.
  pc_array spaces, word_characters;          // Ranges.
  pc_array splits;
  pc_model model;
  pc_array before, after;  // The ids that `special` adds.
  uint32_t opening;        // The special token that opens every text, and is not doubled.
  uint32_t strips_space;
} pc_tokenizer;

enum { PC_SYSTEM, PC_USER, PC_ANSWER, PC_REASONING, PC_LITERAL, PC_TODAY, PC_YESTERDAY };
enum { PC_KEEP_ENDS, PC_NEWLINES, PC_SPACES };

// A part of a form: a message's text with its ends stripped, or `text`, or the date in the format `text`.
typedef struct {
  uint32_t kind, left, right;
  pc_array text;
} pc_part;

enum { PC_KEEP, PC_REMOVE, PC_AFTER_FIRST, PC_AFTER_LAST, PC_SECOND_PART, PC_REFUSE };
enum { PC_IF_TRUSTED = 1, PC_IF_UNREASONED = 2, PC_IF_REASONED = 4 };

// What the template does to a text that holds `literal`.
typedef struct {
  uint32_t role, conditions, action;
  uint32_t left, right;  // What is then stripped from its ends.
  uint32_t mode;         // One more than the mode that it chooses, or 0. A text's first wins, and a chat's last text.
  pc_array literal;
} pc_rule;

enum { PC_EMPTY, PC_BLANK, PC_PLAIN, PC_ABSENT };

typedef struct {
  // Arrays of parts, by [mode][system: 4][is a later turn: 2][turns after it: 3][user: 3][answer: 3][reasoning: 3].
  // The offset is 0 where there is no form.
  pc_array forms;
  pc_array rules;
  uint32_t joins_unanswered;  // Whether a message whose answer is empty becomes the first line of the next.
  uint32_t shows_reasoning;
  pc_array controls;   // A lexicon of ids.
  pc_array spellings;  // Arrays of the ids that spell a control token as text.
  pc_array spaces;     // Ranges, as Python has them.
  pc_array reasoning_opening, reasoning_closing;
  uint32_t prompt_can_close;  // Whether a prompt that ends with `reasoning_closing` leaves no reasoning to come.
  pc_array text_openings, text_closing;
} pc_template;

typedef struct {
  pc_array tokens;
  uint32_t longest_token;  // In bytes, with each that is not UTF-8 as U+FFFD.
  pc_tokenizer tokenizer;
  pc_template chat;
} pc_tables;

#endif
