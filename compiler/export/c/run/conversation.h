// Answers go to standard output, and everything else to standard error.

#pragma once

#include <stdatomic.h>

#include "flags.h"
#include "terminal.h"

typedef struct {
  precast_context *context;
  Flags flags;
  atomic_bool interrupted;
} Conversation;

precast_status forget(Conversation *conversation, precast_error *error);
precast_status answer(Conversation *conversation, const Text *message, precast_error *error);
// Answers each line of standard input, until that ends or, unless it is a terminal, an answer fails.
precast_status chat(Conversation *conversation, precast_error *error);
