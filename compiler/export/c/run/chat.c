// Reading messages and commands, as `precast run` does.

#include <stdlib.h>
#include <string.h>

#include "conversation.h"

#define FENCE "\"\"\""
#define FENCE_SIZE (sizeof FENCE - 1)
#define IMAGE "/image "
#define SPACES " \t\n\v\f\r"

static const char HELP[] =
    "/clear   Forget the conversation.\n"
    "/exit    Leave. So does the end of the input.\n" FENCE
    "      Begin or end a message of several lines.\n"
    "Ctrl-C   Stop an answer.\n";

static Text trimmed(Text text, const char *unwanted) {
  while (text.size && *text.bytes && strchr(unwanted, *text.bytes)) text.bytes++, text.size--;
  while (text.size && text.bytes[text.size - 1] && strchr(unwanted, text.bytes[text.size - 1])) text.size--;
  return text;
}

static bool is(Text text, const char *word) {
  return text.size == strlen(word) && !memcmp(text.bytes, word, text.size);
}

static bool is_command(Text text) {
  return is(text, "/?") ||
         (text.size > 1 && *text.bytes == '/' && strspn(text.bytes + 1, "abcdefghijklmnopqrstuvwxyz") == text.size - 1);
}

static bool is_closed(const Text *text) {
  return text->size >= 2 * FENCE_SIZE && !strcmp(text->bytes + text->size - FENCE_SIZE, FENCE);
}

// `message` becomes a part of `lines`.
static bool read_message(Text *lines, Text *message, bool interactive) {
  lines->size = 0;
  if (interactive) fputs("\n> ", stderr);
  if (!read_line(lines)) return false;
  *message = *lines;
  if (strncmp(lines->bytes, FENCE, FENCE_SIZE)) return true;
  for (bool more = true; more && !is_closed(lines); more = read_line(lines)) {
    append(lines, "\n", 1);
    if (interactive) fputs(". ", stderr);
  }
  size_t fences = FENCE_SIZE + (is_closed(lines) ? FENCE_SIZE : 0);
  *message = trimmed((Text){.bytes = lines->bytes + FENCE_SIZE, .size = lines->size - fences}, "\n");
  message->bytes[message->size] = 0;
  return true;
}

precast_status chat(Conversation *conversation, precast_error *error) {
  bool interactive = is_terminal(stdin);
  if (interactive) fputs("Type a message, or /help.\n", stderr);
  precast_status status = PRECAST_OK;
  Text lines = {0}, message = {0};
  while (!status) {
    bool found = read_message(&lines, &message, interactive);
    Text bare = found ? trimmed(message, SPACES) : (Text){0};
    if (conversation->interrupted) {
      status = PRECAST_INTERRUPTED;
    } else if (!found || is(bare, "/exit") || is(bare, "/quit") || is(bare, "/bye")) {
      if (!found && interactive) fputc('\n', stderr);
      break;
    } else if (is(bare, "/clear")) {
      if (!(status = forget(conversation, error))) fputs("Forgot the conversation.\n", stderr);
    } else if (bare.size > strlen(IMAGE) && !memcmp(bare.bytes, IMAGE, strlen(IMAGE))) {
      strcpy(error->message, "An export reads no images. They need `precast run`.");
      status = PRECAST_UNSUPPORTED;
    } else if (is_command(bare)) {
      fputs(HELP, stderr);
    } else if (bare.size) {
      status = answer(conversation, &message, error);
    }
    if (!interactive) continue;
    if (status && status != PRECAST_INTERRUPTED) fprintf(stderr, "Error: %s\n", error->message);
    conversation->interrupted = false;
    status = PRECAST_OK;
  }
  free(lines.bytes);
  return status;
}
