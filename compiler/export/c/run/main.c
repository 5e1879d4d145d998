// The program `run`. It uses the library through precast.h alone.

#include <stdlib.h>
#include <string.h>

#include "conversation.h"

#define WEIGHTS "weights.safetensors"

static Conversation conversation;
static _Atomic(precast_context *) interruptible;

static void on_interrupt(void) {
  if (!interruptible) _Exit(INTERRUPTED);
  conversation.interrupted = true;
  precast_interrupt(interruptible);
}

static void check(precast_status status, const precast_error *error) {
  if (status == PRECAST_INTERRUPTED) exit(INTERRUPTED);
  if (status) quit(FAILED, "%s", error->message);
}

static precast_context *open_context(const Flags *flags) {
  Text path = {0};
  if (!flags->weights) append_own_folder(&path);
  append(&path, WEIGHTS, strlen(WEIGHTS));
  precast_error error;
  precast_model *model;
  precast_context *context;
  unsigned lock = flags->mlock ? PRECAST_LOCK_WEIGHTS : 0;
  check(precast_open_model(PRECAST_VERSION, flags->weights ? flags->weights : path.bytes, lock, &model, &error),
        &error);
  check(precast_open_context(model, &flags->settings, &context, &error), &error);
  precast_close_model(model);
  free(path.bytes);
  return context;
}

static void describe(const precast_info *info, bool pinned) {
  size_t threads = info->settings.threads;
  fprintf(stderr, "Model    %s, %s weights, context of %zu tokens\n", info->name, info->quantization,
          info->settings.capacity);
  fprintf(stderr, "Kernels  %s on %zu thread%s\n", info->variant, threads, threads > 1 ? "s" : "");
  fprintf(stderr, "Memory   %.1f MB of weights%s", (double)info->weight_bytes / 1e6, pinned ? ", pinned" : "");
  if (info->cache_bytes) fprintf(stderr, ", and up to %.1f MB of cache", (double)info->cache_bytes / 1e6);
  fputc('\n', stderr);
}

int main(int count, char **arguments) {
  arguments = open_terminal(&count, arguments, on_interrupt);
  Flags *flags = &conversation.flags;
  read_flags(count, arguments, flags);
  static Text prompt;
  if (flags->prompt) {
    if (strcmp(flags->prompt, "-"))
      append(&prompt, flags->prompt, strlen(flags->prompt));
    else
      read_all(&prompt);
    if (!prompt.size) quit(FAILED, "The prompt is empty. Give some text, or leave PROMPT out to chat.");
  }

  conversation.context = open_context(flags);
  const precast_info info = precast_describe(conversation.context);
  // Again, now over the model's own defaults.
  *flags = (Flags){.sampling = info.sampling};
  read_flags(count, arguments, flags);
  precast_error error;
  check(precast_set_sampling(conversation.context, &flags->sampling, &error), &error);
  if (flags->verbose || !flags->prompt) describe(&info, flags->mlock);
  if (!flags->raw && !info.has_template) {
    if (flags->system) quit(FAILED, "%s has no chat template, so it takes no --system message.", info.name);
    if (info.has_tokenizer && !info.dimensions) {
      fprintf(stderr, "%s has no chat template, so it continues the text as it is.\n", info.name);
    }
    flags->raw = true;
  }
  check(forget(&conversation, &error), &error);

  interruptible = conversation.context;
  precast_status status = flags->prompt ? answer(&conversation, &prompt, &error) : chat(&conversation, &error);
  interruptible = NULL;
  precast_close_context(conversation.context);
  check(status, &error);
  return 0;
}
