// Answers each argument after the weights, as the turns of one chat.

#include <precast.h>
#include <stdio.h>
#include <string.h>

static precast_status answer(precast_context *context, const char *message, precast_error *error) {
  precast_status status = precast_feed_turn(context, message, strlen(message), error);
  for (precast_piece piece = {0}; !status && !piece.finish;) {
    status = precast_next(context, &piece, error);
    fwrite(piece.text, 1, piece.size, stdout);
    fflush(stdout);
  }
  putchar('\n');
  return status;
}

int main(int count, char **arguments) {
  precast_error error;
  precast_model *model = NULL;
  precast_context *context = NULL;
  precast_status status = precast_open_model(PRECAST_VERSION, arguments[1], 0, &model, &error);
  if (!status) status = precast_open_context(model, NULL, &context, &error);

  precast_sampling sampling = precast_describe(context).sampling;
  sampling.max_tokens = 64;
  if (!status) status = precast_set_sampling(context, &sampling, &error);
  for (int at = 2; !status && at < count; at++) status = answer(context, arguments[at], &error);

  if (status) fprintf(stderr, "%s\n", error.message);
  precast_close_context(context);
  precast_close_model(model);
  return status != PRECAST_OK;
}
