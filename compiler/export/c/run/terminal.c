#define _CRT_RAND_S

#include "terminal.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static void (*interrupt_handler)(void);

void quit(int status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  fputs("Error: ", stderr);
  vfprintf(stderr, format, values);
  fputc('\n', stderr);
  va_end(values);
  exit(status);
}

void append(Text *text, const char *bytes, size_t size) {
  if (text->size + size >= text->room) {
    text->room = 2 * (text->size + size) + 64;
    if (!(text->bytes = realloc(text->bytes, text->room))) quit(FAILED, "Out of memory.");
  }
  memcpy(text->bytes + text->size, bytes, size);
  text->bytes[text->size += size] = 0;
}

// Half of a pair of surrogates becomes bytes that are not UTF-8, for the library to refuse.
static void append_utf16(Text *text, const void *units, size_t count, bool big_endian) {
  const unsigned char *bytes = units;
  append(text, "", 0);
  for (size_t at = 0; at < count; at++) {
    uint32_t code = (uint32_t)bytes[2 * at + !big_endian] << 8 | bytes[2 * at + big_endian];
    if (code >> 10 == 0x36 && at + 1 < count && bytes[2 * at + 2 + !big_endian] >> 2 == 0x37) {
      at++;
      code = 0x10000 + ((code & 0x3ff) << 10 | (bytes[2 * at + !big_endian] & 3u) << 8 | bytes[2 * at + big_endian]);
    }
    size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    char encoded[4];
    for (size_t place = size - 1; place; place--, code >>= 6) encoded[place] = (char)(0x80 | (code & 0x3f));
    encoded[0] = (char)(size == 1 ? code : 0xff00u >> size | code);
    append(text, encoded, size);
  }
}

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <fcntl.h>
#include <io.h>
#include <windows.h>

#include <shellapi.h>

static UINT first_code_page;

static void restore_code_page(void) { SetConsoleOutputCP(first_code_page); }

static BOOL WINAPI on_control(DWORD event) {
  if (event == CTRL_C_EVENT) interrupt_handler();
  return event == CTRL_C_EVENT;
}

char **open_terminal(int *count, char **arguments, void (*on_interrupt)(void)) {
  interrupt_handler = on_interrupt;
  SetConsoleCtrlHandler(on_control, TRUE);
  first_code_page = GetConsoleOutputCP();
  if (SetConsoleOutputCP(CP_UTF8)) atexit(restore_code_page);
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
  wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), count);
  if (!wide || !(arguments = calloc((size_t)*count + 1, sizeof *arguments))) quit(FAILED, "Out of memory.");
  for (int at = 0; at < *count; at++) {
    Text text = {0};
    append_utf16(&text, wide[at], wcslen(wide[at]), false);
    arguments[at] = text.bytes;
  }
  return arguments;
}

bool is_terminal(FILE *stream) {
  DWORD mode;
  return GetConsoleMode((HANDLE)_get_osfhandle(_fileno(stream)), &mode);
}

// A console gives no UTF-8, whatever its code page.
static int read_byte(void) {
  static Text line;
  static size_t next;
  if (!is_terminal(stdin)) return getchar();
  if (next == line.size) {
    static wchar_t units[32768];
    const wchar_t control_z = 26;
    DWORD count = 0;
    ReadConsoleW(GetStdHandle(STD_INPUT_HANDLE), units, sizeof units / sizeof *units, &count, NULL);
    // Ctrl-C ends the read before its handler, on another thread, has run.
    if (!count) Sleep(100);
    if (!count || units[0] == control_z) return EOF;
    next = line.size = 0;
    append_utf16(&line, units, count, false);
  }
  return (unsigned char)line.bytes[next++];
}

static void append_own_path(Text *path) {
  static wchar_t units[32768];
  append_utf16(path, units, GetModuleFileNameW(NULL, units, sizeof units / sizeof *units), false);
}

uint64_t random_seed(void) {
  unsigned high = 0, low = 0;
  rand_s(&high);
  rand_s(&low);
  return ((uint64_t)high << 32 | low) >> 1;
}

#define SEPARATOR '\\'

#else
#include <signal.h>
#include <sys/random.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

static void on_signal(int number) { interrupt_handler(); }

char **open_terminal(int *count, char **arguments, void (*on_interrupt)(void)) {
  interrupt_handler = on_interrupt;
  // With no SA_RESTART, so that it ends a read.
  sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL);
  return arguments;
}

bool is_terminal(FILE *stream) { return isatty(fileno(stream)); }

static int read_byte(void) { return getchar(); }

static void append_own_path(Text *path) {
  char link[4096] = "/proc/self/exe";
#ifdef __APPLE__
  _NSGetExecutablePath(link, &(uint32_t){sizeof link});
#endif
  char *real = realpath(link, NULL);
  if (!real) quit(FAILED, "Cannot find this program's folder. Name the weights with --weights.");
  append(path, real, strlen(real));
  free(real);
}

uint64_t random_seed(void) {
  uint64_t bits;
  if (getentropy(&bits, sizeof bits)) quit(FAILED, "The system gives no random bits. Choose a --seed.");
  return bits >> 1;
}

#define SEPARATOR '/'
#endif

static size_t mark_size(const char *bytes, size_t size) {
  return size >= 3 && !memcmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0;
}

bool read_line(Text *text) {
  Text line = {0};
  int byte;
  append(&line, "", 0);
  while ((byte = read_byte()) != EOF && byte != '\n') append(&line, &(char){(char)byte}, 1);
  bool found = byte != EOF || (line.size && !ferror(stdin));
  size_t start = mark_size(line.bytes, line.size), end = line.size - (line.size && line.bytes[line.size - 1] == '\r');
  if (found) append(text, line.bytes + start, end - start);
  free(line.bytes);
  clearerr(stdin);
  return found;
}

void read_all(Text *text) {
  Text all = {0};
  append(&all, "", 0);
  for (int byte; (byte = read_byte()) != EOF;) append(&all, &(char){(char)byte}, 1);
  bool big_endian = !strncmp(all.bytes, "\xfe\xff", 2);
  if ((big_endian || !strncmp(all.bytes, "\xff\xfe", 2)) && all.size % 2 == 0) {
    append_utf16(text, all.bytes + 2, all.size / 2 - 1, big_endian);
  } else {
    append(text, all.bytes + mark_size(all.bytes, all.size), all.size - mark_size(all.bytes, all.size));
  }
  free(all.bytes);
}

void show(const char *bytes, size_t size) {
  bool careful = is_terminal(stdout);
  for (size_t at = 0; at < size; at++) {
    unsigned char byte = (unsigned char)bytes[at];
    bool control = (byte < ' ' && byte != '\t' && byte != '\n') || byte == 0x7f;
    if (careful && byte == 0xc2 && at + 1 < size && (unsigned char)bytes[at + 1] < 0xa0) {
      printf("\\x%02x", (unsigned char)bytes[++at]);
    } else if (!careful || !control) {
      putchar(byte);
    } else if (byte != '\r') {
      printf("\\x%02x", byte);
    }
  }
  if (fflush(stdout)) quit(FAILED, "Cannot write to standard output.");
}

void append_own_folder(Text *path) {
  append_own_path(path);
  while (path->size && path->bytes[path->size - 1] != SEPARATOR) path->bytes[--path->size] = 0;
}
