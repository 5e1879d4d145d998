/* One language model, compiled by `precast export`.
 *
 * A model is the mapped weights, which any number of threads may share. A context is one sequence of tokens, with its
 * cache and its own threads, and takes calls from one thread at a time. Texts and paths are UTF-8. A text has a size,
 * and need not end in NUL.
 *
 * Nothing here prints or aborts. A call that fails returns a status other than PRECAST_OK, says why in `error` unless
 * that is NULL, and leaves the context's tokens as they were.
 */

#ifndef PRECAST_H
#define PRECAST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef PRECAST_API
#define PRECAST_API
#endif

/* The version of this header, which precast_open_model compares with the library's. */
#define PRECAST_VERSION 1

/* A flag of precast_open_model: read the weights at once, and pin them in memory. */
#define PRECAST_LOCK_WEIGHTS 1

typedef enum {
  PRECAST_OK = 0,
  PRECAST_INVALID = 1,       /* An argument is out of range or not UTF-8, or the call is out of order. */
  PRECAST_TOO_LONG = 2,      /* More tokens than the context or the caller's array holds. */
  PRECAST_UNSUPPORTED = 3,   /* This model, or this processor, cannot do that. */
  PRECAST_NO_MEMORY = 4,     /* The system refused memory or a thread. */
  PRECAST_UNREADABLE = 5,    /* The weights cannot be opened. */
  PRECAST_WRONG_WEIGHTS = 6, /* They are damaged, or belong to another library. */
  PRECAST_WRONG_VERSION = 7, /* The program was compiled with another version of this header. */
  PRECAST_NOT_FINITE = 8,    /* The model computed an infinity or NaN. */
  PRECAST_INTERRUPTED = 9    /* See precast_interrupt. */
} precast_status;

typedef struct {
  char message[512];
} precast_error;

typedef struct precast_model precast_model;
typedef struct precast_context precast_context;

/* None of these changes an answer. A field that is 0 takes its default. */
typedef struct {
  size_t threads;     /* One for each fast core that the process may use. */
  size_t capacity;    /* Most tokens of a prompt and its answer: the model's, up to 32,768 and to what memory holds. */
  size_t step_tokens; /* Most tokens that are read at once: 128. Up to 512 takes memory, and suits many threads. */
} precast_settings;

/* Start from the `sampling` of precast_describe, which is at first the model's own. */
typedef struct {
  double temperature;        /* From 0 to 100. 0 always picks the likeliest token. */
  double top_p;              /* From 0 to 1, and off at 1. */
  double min_p;              /* From 0 to 1, and off at 0. */
  double typical_p;          /* From 0 to 1, and off at 1. */
  double repetition_penalty; /* From 0.01 to 100, and off at 1. It covers the prompt too. */
  double presence_penalty;   /* From -2 to 2. */
  double frequency_penalty;  /* From -2 to 2. */
  uint64_t seed;             /* At first 0. The same seed gives the same answer. */
  size_t top_k;              /* Off at 0. */
  size_t max_tokens;         /* Of an answer. 0 runs to the end of the context. */
  const char *const *stops;  /* Strings that end an answer and are left out of it: at most 16, of 1,024 bytes in all. */
  size_t stop_count;
} precast_sampling;

typedef struct {
  const char *name;
  const char *quantization;
  const char *variant; /* The instruction set that was chosen for this processor. */
  size_t vocabulary;   /* Token ids are below this. */
  size_t dimensions;   /* Of an embedder's vector, or 0 for a model that generates. */
  size_t weight_bytes;
  size_t cache_bytes; /* Once the context is full. */
  bool has_tokenizer; /* False after --tokens-only. */
  bool has_template;
  precast_settings settings;
  precast_sampling sampling;
  size_t length;        /* The tokens in the context. */
  size_t cached;        /* How many of them need not be read again. */
  size_t dropped_turns; /* By the last precast_feed_turn, to make room. */
} precast_info;

typedef enum {
  PRECAST_UNFINISHED = 0,
  PRECAST_STOP = 1,  /* At a stop token or a stop string. */
  PRECAST_LENGTH = 2 /* At `max_tokens`, or at the end of the context. */
} precast_finish;

typedef struct {
  int32_t token;
  float logprob;    /* The model's own, before penalties and temperature. */
  const char *text; /* Whole characters, often none, with no NUL after them. Valid until the context's next call. */
  size_t size;
  precast_finish finish;
} precast_piece;

/* Maps the file weights.safetensors of this library's export. Give PRECAST_VERSION as `version`. */
PRECAST_API precast_status precast_open_model(int version, const char *path, unsigned flags, precast_model **model,
                                              precast_error *error);
/* The weights stay mapped until the model's last context is closed too. Both functions that close take NULL. */
PRECAST_API void precast_close_model(precast_model *model);

/* Takes all the memory that the context will use. `settings` may be NULL. */
PRECAST_API precast_status precast_open_context(precast_model *model, const precast_settings *settings,
                                                precast_context **context, precast_error *error);
PRECAST_API void precast_close_context(precast_context *context);

PRECAST_API precast_info precast_describe(const precast_context *context);

/* Copies the settings, stop strings included. New stop strings apply from the next answer. */
PRECAST_API precast_status precast_set_sampling(precast_context *context, const precast_sampling *sampling,
                                                precast_error *error);

/* With `special`, adds what the tokenizer puts round a text, such as BOS. If the tokens outnumber `capacity`, the
 * status is PRECAST_TOO_LONG and `count` still says how many there are. The context's own tokens do not change. */
PRECAST_API precast_status precast_tokenize(precast_context *context, const char *text, size_t size, bool special,
                                            int32_t *tokens, size_t capacity, size_t *count, precast_error *error);

/* These two append to the context, and leave the work to precast_next or precast_embed. A text may spell special
 * tokens, and the first in an empty context gets the tokenizer's own. An embedder takes only that first one. */
PRECAST_API precast_status precast_feed(precast_context *context, const char *text, size_t size, precast_error *error);
PRECAST_API precast_status precast_feed_tokens(precast_context *context, const int32_t *tokens, size_t count,
                                               precast_error *error);

/* Forgets every turn, and sets the system message, or none if `system` is NULL. With `trust_special_tokens`, a message
 * that spells a control token gets that token, and not its text. A new context is as after (NULL, 0, false). */
PRECAST_API precast_status precast_reset_chat(precast_context *context, const char *system, size_t size,
                                              bool trust_special_tokens, precast_error *error);
/* Makes the context's tokens the chat so far and one more message of the user's, in the model's template. The oldest
 * turns are dropped if there would be little room to answer. What the cache already holds is not read again. */
PRECAST_API precast_status precast_feed_turn(precast_context *context, const char *message, size_t size,
                                             precast_error *error);

/* Picks the next token of the answer and appends it. After a piece with a `finish`, feed or rewind first. */
PRECAST_API precast_status precast_next(precast_context *context, precast_piece *piece, precast_error *error);

/* Keeps the first `length` tokens. What a cache cannot go back to is read again, so no answer changes. Going back to
 * the length that precast_feed_turn left takes back that turn's answer, so that it can be answered anew. */
PRECAST_API precast_status precast_rewind(precast_context *context, size_t length, precast_error *error);

/* Has the precast_next that is running, or else the next one, return PRECAST_INTERRUPTED before its next step. The
 * answer may go on afterwards. Feeding or rewinding withdraws this. Any thread or signal handler may call it. */
PRECAST_API void precast_interrupt(precast_context *context);

/* Writes the vector of what has been fed to an embedder, and empties the context. `dimensions` must be the model's. */
PRECAST_API precast_status precast_embed(precast_context *context, float *vector, size_t dimensions,
                                         precast_error *error);

#ifdef __cplusplus
}
#endif

#endif
