#include "flags.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "terminal.h"

typedef enum { SWITCH, TEXT, COUNT, COUNT_OR_ZERO, NUMBER, SEED, STOP } Kind;

typedef struct {
  const char *name;
  Kind kind;
  size_t place;
  const char *help;
} Flag;

#define AT(field) offsetof(Flags, field)

static const Flag FLAGS[] = {
    {"--system", TEXT, AT(system), "A system message."},
    {"--raw", SWITCH, AT(raw), "Continue the prompt as it is, with no chat template."},
    {"--max-tokens", COUNT, AT(sampling.max_tokens), "Most tokens of an answer."},
    {"--stop", STOP, 0, "End an answer before this text. May be repeated."},
    {"--seed", SEED, 0, "The same seed gives the same answer.  [default: random]"},
    {"--temperature", NUMBER, AT(sampling.temperature), "0 always picks the likeliest token."},
    {"--top-k", COUNT_OR_ZERO, AT(sampling.top_k), "Keep this many of the likeliest tokens. 0 keeps all."},
    {"--top-p", NUMBER, AT(sampling.top_p), "Keep the likeliest tokens up to this total probability."},
    {"--min-p", NUMBER, AT(sampling.min_p), "Drop tokens less likely than this share of the likeliest."},
    {"--typical-p", NUMBER, AT(sampling.typical_p), "Keep the most typical tokens up to this total probability."},
    {"--repetition-penalty", NUMBER, AT(sampling.repetition_penalty), "Above 1, lowers tokens seen so far."},
    {"--presence-penalty", NUMBER, AT(sampling.presence_penalty), "Lowers each token of the answer once."},
    {"--frequency-penalty", NUMBER, AT(sampling.frequency_penalty), "Lowers a token each time that the answer has it."},
    {"--verbose", SWITCH, AT(verbose), "Or -v. Say what was loaded, and each answer's speed and seed."},
    {"--trust-special-tokens", SWITCH, AT(trust_special_tokens), "Read control tokens in messages as those tokens."},
    {"--threads", COUNT, AT(settings.threads), "Threads for the kernels.  [default: each fast core]"},
    {"--max-context", COUNT, AT(settings.capacity), "Most tokens of a prompt and its answer."},
    {"--max-batch-tokens", COUNT, AT(settings.step_tokens), "Most tokens of one step."},
    {"--mlock", SWITCH, AT(mlock), "Pin the weights in memory."},
    {"--weights", TEXT, AT(weights), "The file of weights.  [default: the one beside this program]"},
};
static const Flag *const END = FLAGS + sizeof FLAGS / sizeof *FLAGS;

_Noreturn static void print_help(void) {
  puts(
      "Usage: run [OPTIONS] [PROMPT]\n\n"
      "  Answer PROMPT, or start a chat when there is none. A PROMPT of - is read from standard input.\n"
      "  Sampling flags that are left out take the model's own defaults.\n\n"
      "  An embedder prints a vector for PROMPT, or for each line. With no tokenizer, texts are lists of ids.\n\n"
      "Options:");
  for (const Flag *flag = FLAGS; flag < END; flag++) {
    const char *value = flag->kind == SWITCH ? "" : flag->kind == TEXT || flag->kind == STOP ? "TEXT" : "N";
    printf("  %s %-*s %s\n", flag->name, 23 - (int)strlen(flag->name), value, flag->help);
  }
  exit(0);
}

static const Flag *find(const char *argument) {
  if (!strcmp(argument, "-h") || !strcmp(argument, "--help")) print_help();
  if (!strcmp(argument, "-v")) argument = "--verbose";
  size_t size = strcspn(argument, "=");
  for (const Flag *flag = FLAGS; flag < END; flag++) {
    if (strlen(flag->name) == size && !memcmp(flag->name, argument, size)) return flag;
  }
  if (!strncmp(argument, "--dry-", 6) || !strncmp(argument, "--xtc-", 6)) {
    quit(MISUSED, "%.*s is not part of an export. DRY and XTC need `precast run`.", (int)size, argument);
  }
  if (!strncmp(argument, "--image", 7)) quit(MISUSED, "An export reads no images. They need `precast run`.");
  quit(MISUSED, "No such option: %.*s. Try --help.", (int)size, argument);
}

static void store(const Flag *flag, const char *value, Flags *flags) {
  void *field = (char *)flags + flag->place;
  char *end = NULL;
  errno = 0;
  switch (flag->kind) {
    case SWITCH: *(bool *)field = true; return;
    case TEXT: *(const char **)field = value; return;
    case STOP:
      if (flags->sampling.stop_count == MOST_STOPS) quit(MISUSED, "--stop can be given at most %d times.", MOST_STOPS);
      flags->stops[flags->sampling.stop_count++] = value;
      flags->sampling.stops = flags->stops;
      return;
    case NUMBER:
      *(double *)field = strtod(value, &end);
      if (end == value || *end) quit(MISUSED, "%s must be a number, not '%s'.", flag->name, value);
      return;
    case SEED:
      flags->sampling.seed = *value == '-' ? (uint64_t)strtoll(value, &end, 10) : strtoull(value, &end, 10);
      if (end == value || *end || errno) quit(MISUSED, "--seed must be a whole number of 64 bits, not '%s'.", value);
      flags->has_seed = true;
      return;
    case COUNT:
    case COUNT_OR_ZERO: {
      long long number = strtoll(value, &end, 10), least = flag->kind == COUNT;
      if (end == value || *end || errno || number < least) {
        quit(MISUSED, "%s must be a whole number of at least %d, not '%s'.", flag->name, (int)least, value);
      }
      *(size_t *)field = (size_t)number;
    }
  }
}

void read_flags(int count, char **arguments, Flags *flags) {
  bool literal = false;
  for (int at = 1; at < count; at++) {
    const char *argument = arguments[at];
    if (literal || argument[0] != '-' || !argument[1]) {
      if (flags->prompt) quit(MISUSED, "Got the extra argument '%s'. Put a prompt in quotes.", argument);
      flags->prompt = argument;
    } else if (!strcmp(argument, "--")) {
      literal = true;
    } else {
      const Flag *flag = find(argument);
      const char *equals = strchr(argument, '=');
      if (flag->kind == SWITCH && equals) quit(MISUSED, "%s takes no value.", flag->name);
      if (flag->kind != SWITCH && !equals && ++at == count) quit(MISUSED, "%s needs a value.", flag->name);
      store(flag, equals ? equals + 1 : arguments[at], flags);
    }
  }
  if (flags->raw && flags->system) quit(MISUSED, "--system needs the chat template, which --raw leaves out.");
}
