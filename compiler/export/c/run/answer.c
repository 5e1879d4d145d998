// Answering one message.

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "conversation.h"
#include "portable.h"

precast_status forget(Conversation *conversation, precast_error *error) {
  const Flags *flags = &conversation->flags;
  if (flags->raw) return PRECAST_OK;
  size_t size = flags->system ? strlen(flags->system) : 0;
  return precast_reset_chat(conversation->context, flags->system, size, flags->trust_special_tokens, error);
}

static precast_status feed_ids(precast_context *context, const Text *message, precast_error *error) {
  Text ids = {0};
  for (char *next = message->bytes, *end; *(next += strspn(next, " ,\t\r\n[]")); next = end) {
    long long id = strtoll(next, &end, 10);
    if (end == next || id != (int32_t)id) {
      free(ids.bytes);
      strcpy(error->message, "This export has no tokenizer, so a prompt is a list of token ids, such as '1 25 7'.");
      return PRECAST_INVALID;
    }
    append(&ids, (char *)&(int32_t){(int32_t)id}, sizeof(int32_t));
  }
  precast_status status = precast_feed_tokens(context, (int32_t *)ids.bytes, ids.size / sizeof(int32_t), error);
  free(ids.bytes);
  return status;
}

static precast_status feed(Conversation *conversation, const Text *message, precast_error *error) {
  precast_context *context = conversation->context;
  if (conversation->flags.raw) {
    precast_rewind(context, 0, NULL);
    if (!precast_describe(context).has_tokenizer) return feed_ids(context, message, error);
    return precast_feed(context, message->bytes, message->size, error);
  }
  precast_status status = precast_feed_turn(context, message->bytes, message->size, error);
  precast_info info = precast_describe(context);
  if (!status && info.dropped_turns) {
    fprintf(stderr, "The context of %zu tokens is full: dropped the ", info.settings.capacity);
    if (info.dropped_turns > 1)
      fprintf(stderr, "%zu oldest turns.\n", info.dropped_turns);
    else
      fputs("oldest turn.\n", stderr);
  }
  return status;
}

static precast_status print_vector(precast_context *context, size_t dimensions, precast_error *error) {
  float *vector = malloc(dimensions * sizeof *vector);
  if (!vector) quit(FAILED, "Out of memory.");
  precast_status status = precast_embed(context, vector, dimensions, error);
  for (size_t at = 0; !status && at < dimensions; at++) printf("%s%.9g", at ? ", " : "[", vector[at]);
  if (!status) show("]\n", 2);
  free(vector);
  return status;
}

static precast_status print_answer(Conversation *conversation, precast_error *error) {
  const precast_info info = precast_describe(conversation->context);
  int64_t started = nanoseconds(), first = 0;
  precast_piece piece = {0};
  precast_status status;
  size_t count = 0;
  bool ends_line = false;
  while (!piece.finish && !(status = precast_next(conversation->context, &piece, error))) {
    if (!count++) first = nanoseconds();
    if (!info.has_tokenizer) printf(count > 1 ? " %d" : "%d", (int)piece.token);
    if (piece.size) ends_line = piece.text[piece.size - 1] == '\n';
    show(piece.text, piece.size);
  }
  double streaming = (double)(nanoseconds() - first) / 1e9;
  if (!ends_line && (count || !status)) show("\n", 1);
  if (status) return status;
  if (piece.finish == PRECAST_LENGTH && count != info.sampling.max_tokens) {
    fprintf(stderr, "The answer was cut off at the end of the context, %zu tokens.\n", info.settings.capacity);
  }
  if (conversation->flags.verbose) {
    fprintf(stderr, "Read %zu tokens (%zu cached) in %.2f s. Wrote %zu", info.length, info.cached,
            (double)(first - started) / 1e9, count);
    if (count > 1) fprintf(stderr, " at %.1f a second", (double)(count - 1) / streaming);
    fprintf(stderr, ". Seed %" PRIu64 ".\n", info.sampling.seed);
  }
  return PRECAST_OK;
}

precast_status answer(Conversation *conversation, const Text *message, precast_error *error) {
  Flags *flags = &conversation->flags;
  if (!flags->has_seed) flags->sampling.seed = random_seed();
  precast_status status = precast_set_sampling(conversation->context, &flags->sampling, error);
  if (!status) status = feed(conversation, message, error);
  if (status) return status;
  // Feeding withdraws an interruption.
  if (conversation->interrupted) return PRECAST_INTERRUPTED;
  size_t dimensions = precast_describe(conversation->context).dimensions;
  return dimensions ? print_vector(conversation->context, dimensions, error) : print_answer(conversation, error);
}
