// A chat's history, and its prompt: each turn's form, filled with its texts. turns.py learns the forms and the rules.

#include <stdio.h>

#include "context.h"

#define LONGEST_DATE 32

static const char NO_FORM[] =
    "The chat template refuses this chat, or shows it in a way that this export does not reproduce. The cause is an "
    "empty or blank message or answer, or whether there is a system message.";

// In the history, each turn's three texts follow one of these.
typedef struct {
  size_t sizes[3];
  bool unanswered, spelled, quotes;
  const pc_rule *rule;
} record;

bool pc_chat_supported(const void *tables) { return ((const pc_tables *)tables)->chat.forms.count > 0; }

static pc_string strip(const pc_text *text, pc_string string, uint32_t left, uint32_t right) {
  return pc_strip(text, string, text->tables->chat.spaces, left, right);
}

static bool spells(const pc_text *text, pc_string string, uint32_t flag) {
  for (size_t at = 0, length; at < string.size; at++)
    if (pc_flags(text, pc_longest_prefix(text, text->tables->chat.controls, pc_rest(string, at), &length)) & flag)
      return true;
  return false;
}

// As in `PromptEncoder`, a backtick before a control token shows that an answer only talks of them.
static bool quotes_control(const pc_text *text, pc_string string) {
  for (size_t at = 1, length; at < string.size; at++) {
    if (string.bytes[at - 1] != '`') continue;
    if (pc_longest_prefix(text, text->tables->chat.controls, pc_rest(string, at), &length) != PC_NONE) return true;
  }
  return false;
}

static void edit(const pc_text *text, const pc_rule *rule, pc_buffer *buffer) {
  pc_string string = pc_contents(buffer), literal = pc_constant(text, rule->literal);
  size_t first = pc_find(string, literal, 0) + literal.size, start = 0;
  pc_clear(buffer);
  for (size_t at; (at = pc_find(string, literal, start)) != SIZE_MAX; start = at + literal.size) {
    if (rule->action == PC_REMOVE) pc_append(buffer, pc_slice(string, start, at));
    if (rule->action == PC_SECOND_PART && start) {
      string.size = at;
      break;
    }
  }
  pc_append(buffer, pc_rest(string, rule->action == PC_KEEP ? 0 : rule->action == PC_AFTER_FIRST ? first : start));
  string = strip(text, pc_contents(buffer), rule->left, rule->right);
  pc_clear(buffer);
  pc_append(buffer, string);
}

// Puts a text in `edited`, as the rules leave it. Returns the first rule that refuses it, or else that sets a mode.
static const pc_rule *apply_rules(pc_text *text, uint32_t role, bool reasoned, pc_string string) {
  pc_array rules = text->tables->chat.rules;
  uint32_t unmet = (text->trust ? 0 : PC_IF_TRUSTED) | (reasoned ? PC_IF_UNREASONED : PC_IF_REASONED);
  bool quotes = role == PC_ANSWER && !text->trust && quotes_control(text, string);
  const pc_rule *found = NULL;
  pc_clear(&text->edited);
  pc_append(&text->edited, string);
  for (const pc_rule *rule = PC_AT(text, pc_rule, rules); rules.count--; rule++) {
    if (rule->role != role || rule->conditions & unmet) continue;
    pc_string literal = pc_constant(text, rule->literal);
    if (pc_find(pc_contents(&text->edited), literal, 0) == SIZE_MAX) continue;
    if (quotes && spells(text, literal, PC_CONTROL)) continue;
    if (rule->action == PC_REFUSE) return rule;
    if (rule->mode && !found) found = rule;
    edit(text, rule, &text->edited);
  }
  return found;
}

static bool refuses(const pc_rule *rule) { return rule && rule->action == PC_REFUSE; }

static pc_text_status refuse(pc_text *text, const pc_rule *rule) {
  static const char *const roles[] = {"a system message", "a message", "an earlier answer", "earlier reasoning"};
  pc_string literal = pc_constant(text, rule->literal);
  snprintf(text->error, sizeof text->error,
           "The chat template treats \"%.*s\" in %s in a way that this export does not reproduce.", (int)literal.size,
           literal.bytes, roles[rule->role]);
  return PC_TEXT_UNSUPPORTED;
}

static pc_text_status check(pc_text *text, pc_string message) {
  if (!pc_chat_supported(text->tables))
    return pc_text_fail(text, PC_TEXT_UNSUPPORTED, "The model has no chat template.");
  return pc_text_check(text, message);
}

pc_text_status pc_chat_reset(pc_text *text, pc_string system, bool trust) {
  pc_text_status status = system.bytes ? check(text, system) : PC_TEXT_OK;
  if (status) return status;
  bool trusted = text->trust;
  text->trust = trust;
  const pc_rule *rule = apply_rules(text, PC_SYSTEM, false, system);
  if (refuses(rule)) return text->trust = trusted, refuse(text, rule);
  text->system_rule = rule;
  text->system_spelled = spells(text, system, PC_CONTROL);
  text->has_system = system.bytes != NULL;
  pc_clear(&text->system);
  pc_append(&text->system, pc_contents(&text->edited));
  pc_clear(&text->history);
  text->turn_count = text->forgotten = 0, text->asked = false;
  return PC_TEXT_OK;
}

static pc_turn read_turn(const pc_text *text, size_t *at) {
  record head;
  pc_string texts[3];
  memcpy(&head, text->history.bytes + *at, sizeof head);
  *at += sizeof head;
  for (size_t index = 0; index < 3; *at += head.sizes[index++])
    texts[index] = (pc_string){text->history.bytes + *at, head.sizes[index]};
  return (pc_turn){texts[0], texts[1], texts[2], head.unanswered, head.spelled, head.quotes, head.rule};
}

static size_t skip_turns(const pc_text *text, size_t count) {
  size_t at = 0;
  while (count--) read_turn(text, &at);
  return at;
}

static void forget(pc_text *text, size_t count) {
  pc_string kept = pc_rest(pc_contents(&text->history), skip_turns(text, count));
  pc_clear(&text->history);
  pc_append(&text->history, kept);
  text->turn_count -= count;
}

static void write_text(pc_text *text, pc_string string, uint32_t owner) {
  size_t start = text->prompt.size;
  pc_append(&text->prompt, string);
  memset(text->owners + start, (int)owner, text->prompt.size - start);
}

// Not strftime, whose names of months follow the program's locale.
static void write_date(pc_text *text, pc_string format, const struct tm *now, bool yesterday) {
  static const char *const months[] = {"January", "February", "March",     "April",   "May",      "June",
                                       "July",    "August",   "September", "October", "November", "December"};
  long long year = now->tm_year + 1900LL;
  unsigned month = (unsigned)now->tm_mon % 12, day = (unsigned)now->tm_mday;
  if (yesterday && !--day) {
    year -= !month, month = (month + 11) % 12;
    day = month == 1 ? 28u + (year % 4 == 0 && (year % 100 || year % 400 == 0)) : 31 - month % 7 % 2;
  }
  for (size_t at = 0; at < format.size; at++) {
    char field[LONGEST_DATE] = {format.bytes[at]};
    switch (field[0] == '%' ? format.bytes[++at] : 0) {
      case 'Y': snprintf(field, sizeof field, "%ld", (long)year); break;
      case 'm': snprintf(field, sizeof field, "%02u", month + 1); break;
      case 'd': snprintf(field, sizeof field, "%02u", day); break;
      case 'b': snprintf(field, sizeof field, "%.3s", months[month]); break;
      case 'B': snprintf(field, sizeof field, "%s", months[month]); break;
    }
    write_text(text, (pc_string){field, strlen(field)}, PC_LITERAL);
  }
}

static size_t kind_of(const pc_text *text, pc_string string) {
  return !string.size ? PC_EMPTY : strip(text, string, PC_SPACES, PC_KEEP_ENDS).size ? PC_PLAIN : PC_BLANK;
}

static bool write_turn(pc_text *text, const pc_turn *turn, size_t mode, bool later, size_t after,
                       const struct tm *now) {
  const pc_string texts[] = {pc_contents(&text->system), turn->user, turn->answer, turn->reasoning};
  size_t index = mode * 4 + (text->has_system ? kind_of(text, texts[PC_SYSTEM]) : PC_ABSENT);
  index = (index * 2 + later) * 3 + (after < 2 ? after : 2);
  for (size_t role = PC_USER; role <= PC_REASONING; role++) index = index * 3 + kind_of(text, texts[role]);
  pc_array form = PC_AT(text, pc_array, text->tables->chat.forms)[index];
  for (const pc_part *part = PC_AT(text, pc_part, form); form.count--; part++)
    if (part->kind < PC_LITERAL)
      write_text(text, strip(text, texts[part->kind], part->left, part->right),
                 part->kind == PC_ANSWER && turn->quotes ? PC_USER : part->kind);
    else if (part->kind == PC_LITERAL) write_text(text, pc_constant(text, part->text), PC_LITERAL);
    else write_date(text, pc_constant(text, part->text), now, part->kind == PC_YESTERDAY);
  return form.offset != 0;
}

// Encodes the prompt for `question`, after all of the history but its first `skipped` turns.
static pc_text_status encode(pc_text *text, const pc_turn *question, size_t skipped, const struct tm *now,
                             pc_tokens *tokens) {
  bool joins = text->tables->chat.joins_unanswered, spelled = text->system_spelled, later = false;
  size_t start = skip_turns(text, skipped), after = 0;
  const pc_rule *rule = text->system_rule;
  tokens->count = 0;
  for (size_t at = start, left = text->turn_count - skipped + 1; left--;) {
    pc_turn turn = left ? read_turn(text, &at) : *question;
    if (refuses(turn.rule)) return refuse(text, turn.rule);
    rule = turn.rule ? turn.rule : rule;
    spelled |= turn.spelled;
    after += left && !(turn.unanswered && joins);
  }
  pc_clear(&text->prompt), pc_clear(&text->joined);
  for (size_t at = start, left = text->turn_count - skipped + 1; left--;) {
    pc_turn turn = left ? read_turn(text, &at) : *question;
    if (text->joined.size && turn.user.size) pc_append(&text->joined, (pc_string){"\n", 1});
    pc_append(&text->joined, turn.user);
    if (text->joined.overflowed) return pc_text_too_long(text);
    if (turn.unanswered && joins) continue;
    turn.user = pc_contents(&text->joined);
    if (!write_turn(text, &turn, rule ? rule->mode - 1 : 0, later, after--, now))
      return pc_text_fail(text, PC_TEXT_UNSUPPORTED, NO_FORM);
    later = true;
    pc_clear(&text->joined);
  }
  return text->prompt.overflowed ? pc_text_too_long(text) : pc_encode_prompt(text, spelled, tokens);
}

static bool is_too_long(pc_text_status status, const pc_tokens *tokens, size_t fit) {
  return tokens->count > fit || (status == PC_TEXT_TOO_LONG && !tokens->count);
}

pc_text_status pc_chat_prompt(pc_text *text, pc_string message, const struct tm *now, size_t fit, pc_tokens *tokens,
                              size_t *dropped) {
  const pc_template *chat = &text->tables->chat;
  tokens->count = *dropped = 0;
  pc_text_status status = check(text, message);
  if (status) return status;
  const pc_rule *rule = apply_rules(text, PC_USER, false, message);
  pc_turn question = {pc_contents(&text->edited), {"", 0}, {"", 0}, .spelled = spells(text, message, PC_CONTROL),
                      .rule = rule};

  // Fewer turns never have more tokens, so the fewest to drop are found by halving.
  size_t low = 0, high = text->turn_count, tried = 0;
  for (;;) {
    status = encode(text, &question, tried, now, tokens);
    if (tried < high && is_too_long(status, tokens, fit)) low = tried + 1;
    else high = tried;
    if (low == high && tried == low) break;
    tried = low + (high - low) / 2;
  }
  if (status) return status;

  forget(text, low);
  *dropped = low + text->forgotten, text->forgotten = 0;
  pc_clear(&text->question);
  pc_append(&text->question, question.user);
  text->question_spelled = question.spelled, text->question_rule = rule, text->asked = true, text->chat = false;
  pc_string end = strip(text, pc_contents(&text->prompt), PC_KEEP_ENDS, PC_SPACES);
  bool closed = chat->prompt_can_close && pc_ends_with(end, pc_constant(text, chat->reasoning_closing));
  text->may_reason = chat->reasoning_closing.count && !closed;
  text->reasoning_opened = pc_ends_with(end, pc_constant(text, chat->reasoning_opening));
  return PC_TEXT_OK;
}

void pc_chat_commit(pc_text *text) {
  if (!text->asked || !text->chat || !text->reader.released) return;
  text->asked = false;
  pc_string answer, reasoning;
  pc_divide_answer(text, &answer, &reasoning);
  bool quotes = reasoning.size || quotes_control(text, answer);
  bool spelled = text->question_spelled || spells(text, answer, quotes ? PC_CONTROL : PC_FRAMING) ||
                 spells(text, reasoning, PC_FRAMING);
  const pc_rule *reasoning_rule = apply_rules(text, PC_REASONING, true, reasoning);
  const pc_rule *rule = apply_rules(text, PC_ANSWER, reasoning.size, answer);
  rule = rule ? rule : reasoning_rule ? reasoning_rule : text->question_rule;
  // Where no form shows the reasoning, all that matters is its kind.
  if (!text->tables->chat.shows_reasoning && reasoning.size)
    reasoning = (pc_string){kind_of(text, reasoning) == PC_PLAIN ? "." : " ", 1};
  const pc_string texts[] = {pc_contents(&text->question), pc_contents(&text->edited), reasoning};
  record head = {{texts[0].size, texts[1].size, texts[2].size}, !answer.size, spelled, quotes, rule};

  // What outgrows the memory has long outgrown the context, so the next prompt would drop it.
  size_t size = sizeof head + texts[0].size + texts[1].size + texts[2].size, count = 0;
  if (text->edited.overflowed) size = text->history.capacity + 1;
  for (size_t at = 0; count < text->turn_count && text->history.size - at + size > text->history.capacity; count++)
    read_turn(text, &at);
  forget(text, count);
  text->forgotten += count + (size > text->history.capacity);
  if (size > text->history.capacity) return;
  pc_append(&text->history, (pc_string){(const char *)&head, sizeof head});
  for (size_t index = 0; index < 3; index++) pc_append(&text->history, texts[index]);
  text->turn_count++;
}
