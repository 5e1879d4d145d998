// Calls every function of the interface, from contexts on several threads with small stacks, and prints their answers.

#include <precast.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "Line %d fails: %s\n", __LINE__, #condition), exit(1)

enum { THREADS = 3, TOKENS = 12, TURNS = 3 };

typedef struct {
  precast_context *context;
  int32_t tokens[TURNS][TOKENS];
} Chat;

static void answer(precast_context *context, int32_t *tokens) {
  for (precast_piece piece = {0}; !piece.finish;) {
    precast_status status = precast_next(context, &piece, NULL);
    CHECK(status == PRECAST_OK || status == PRECAST_INTERRUPTED);
    if (!status) *tokens++ = piece.token;
    CHECK(piece.logprob <= 0 && piece.text);
  }
}

static void *chat(void *argument) {
  Chat *own = argument;
  precast_context *context = own->context;
  precast_sampling sampling = precast_describe(context).sampling;
  sampling.temperature = 0.9, sampling.top_k = 40, sampling.top_p = 0.95, sampling.repetition_penalty = 1.2;
  sampling.presence_penalty = 0.3, sampling.seed = 7, sampling.max_tokens = TOKENS;
  sampling.stops = (const char *[]){"never"}, sampling.stop_count = 1;
  CHECK(!precast_set_sampling(context, &sampling, NULL));

  int32_t ids[16], again[TOKENS] = {0};
  size_t count;
  float value;
  CHECK(!precast_tokenize(context, "in the", 6, true, ids, 16, &count, NULL));
  CHECK(!precast_feed_tokens(context, ids, count, NULL) && !precast_feed(context, " end", 4, NULL));
  CHECK(precast_embed(context, &value, 1, NULL) == PRECAST_UNSUPPORTED);
  CHECK(!precast_reset_chat(context, "Be brief.", 9, false, NULL));
  for (int turn = 0; turn < TURNS; turn++) {
    CHECK(!precast_feed_turn(context, "Tell me more.", 13, NULL));
    size_t length = precast_describe(context).length;
    answer(context, own->tokens[turn]);
    CHECK(!precast_rewind(context, length, NULL));
    answer(context, memset(again, 0, sizeof again));
    CHECK(!memcmp(again, own->tokens[turn], sizeof again));
  }
  return NULL;
}

// AddressSanitizer calls this for every allocation.
static _Atomic int allocations;
void __sanitizer_malloc_hook(const volatile void *memory, size_t size) { allocations++; }

static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int waiting, finished;

static void *chat_when_all_are_ready(void *argument) {
  waiting++;
  pthread_mutex_lock(&gate);
  pthread_mutex_unlock(&gate);
  chat(argument);
  finished++;
  return NULL;
}

int main(int count, char **arguments) {
  precast_model *model;
  precast_error error;
  CHECK(count == 2 && !precast_open_model(PRECAST_VERSION, arguments[1], 0, &model, &error));
  static Chat chats[THREADS];
  pthread_t threads[THREADS];
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 128 << 10);
  pthread_mutex_lock(&gate);
  for (size_t at = 0; at < THREADS; at++) {
    precast_settings settings = {.threads = at + 1, .step_tokens = 7 + 20 * at};
    CHECK(!precast_open_context(model, &settings, &chats[at].context, &error));
    CHECK(!pthread_create(&threads[at], &small, chat_when_all_are_ready, &chats[at]));
  }
  precast_close_model(model);
  const struct timespec moment = {.tv_nsec = 1000000};
  while (waiting < THREADS) nanosleep(&moment, NULL);
  int before = allocations;
  pthread_mutex_unlock(&gate);
  for (; finished < THREADS; nanosleep(&moment, NULL)) precast_interrupt(chats[0].context);
  CHECK(allocations == before);
  for (int at = 0; at < THREADS; at++) {
    pthread_join(threads[at], NULL);
    precast_close_context(chats[at].context);
    CHECK(!memcmp(chats[at].tokens, chats[0].tokens, sizeof chats[0].tokens));
  }
  for (int at = 0; at < TURNS * TOKENS; at++) printf("%d ", chats[0].tokens[at / TOKENS][at % TOKENS]);
  return 0;
}
