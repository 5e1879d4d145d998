// For libFuzzer. An input is either a change to the file that WEIGHTS names, or a list of calls of the interface.

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"
#include "weights.h"

enum { CAPACITY = 160 };

static precast_model *model;
static char *file;

int LLVMFuzzerInitialize(int *count, char ***arguments) {
  FILE *weights = fopen(getenv("WEIGHTS"), "rb");
  file = malloc(pc_export.file_bytes);
  assert(fread(file, 1, pc_export.file_bytes, weights) == pc_export.file_bytes);
  fclose(weights);
  assert(!precast_open_model(PRECAST_VERSION, getenv("WEIGHTS"), 0, &model, NULL));
  return 0;
}

// Writes the bytes over the file at some place, and may end the file after them.
static void change_weights(const uint8_t *data, size_t size, bool cut) {
  if (size < 2) return;
  size_t place = (size_t)(data[0] << data[1] % 12) % pc_export.tensors_start;
  if ((size -= 2) > pc_export.file_bytes - place) return;
  size_t total = cut ? place + size : pc_export.file_bytes;
  char *copy = memcpy(malloc(total), file, total);
  memcpy(copy + place, data + 2, size);
  precast_error error;
  bool same = total == pc_export.file_bytes && !memcmp(copy, file, pc_export.tensors_start);
  assert(pc_check_weights(copy, total, "file", &error) == (same ? PRECAST_OK : PRECAST_WRONG_WEIGHTS));
  for (char *at = error.message; !same && *at; at++) assert(*at >= ' ' && *at <= '~');
  free(copy);
}

static precast_status call(precast_context *context, int which, const char *text, size_t size, precast_error *error) {
  precast_sampling sampling = precast_describe(context).sampling;
  precast_piece piece;
  precast_status status = PRECAST_OK;
  int32_t ids[8] = {0};
  char stop[256] = {0};
  switch (which % 10) {
    case 0: return precast_feed(context, text, size, error);
    case 1: return precast_feed_turn(context, text, size, error);
    case 2: return precast_reset_chat(context, size % 5 ? text : NULL, size % 5 ? size : 0, size % 2, error);
    case 3: return precast_tokenize(context, text, size, size % 2, ids, 8, &size, error);
    case 4: return precast_rewind(context, size ? (uint8_t)*text : 0, error);
    case 5:
      memcpy(ids, text, size < sizeof ids ? size : sizeof ids);
      return precast_feed_tokens(context, ids, size / 4 % 9, error);
    case 6:
      memcpy(&sampling, text, size < offsetof(precast_sampling, stops) ? size : offsetof(precast_sampling, stops));
      return precast_set_sampling(context, &sampling, error);
    case 7:
      sampling.stops = (const char *[]){memcpy(stop, text, size)}, sampling.stop_count = 1;
      return precast_set_sampling(context, &sampling, error);
    case 8: precast_interrupt(context); return PRECAST_OK;
  }
  for (int left = 1 + which / 40; left-- && !(status = precast_next(context, &piece, error));) {
    assert(piece.token >= 0 && (size_t)piece.token < pc_export.vocabulary && piece.logprob <= 0);
    memchr(piece.text, 0xff, piece.size) ? abort() : (void)0;
  }
  return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (!size--) return 0;
  uint8_t kind = *data++;
  if (kind % 4 < 2) return change_weights(data, size, kind % 2), 0;
  precast_context *context;
  precast_settings settings = {.threads = 1, .capacity = 1 + CAPACITY * (kind / 4 % 4) / 3, .step_tokens = kind / 16};
  assert(!precast_open_context(model, &settings, &context, NULL));
  while (size >= 2) {
    size_t length = data[1] < size - 2 ? data[1] : size - 2, before = precast_describe(context).length;
    char *text = memcpy(malloc(length), data + 2, length);
    precast_error error = {{0}};
    precast_status status = call(context, data[0], text, length, &error);
    precast_info info = precast_describe(context);
    assert(!status == !error.message[0] && info.cached <= info.length && info.length <= settings.capacity);
    assert(!status || data[0] % 10 == 9 || info.length == before);
    free(text);
    data += 2 + length, size -= 2 + length;
  }
  precast_close_context(context);
  return 0;
}
