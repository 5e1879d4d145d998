// The program's arguments, input and output, all as UTF-8 on any system.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

// `bytes` ends in a NUL that `size` does not count, unless nothing has been appended.
typedef struct {
  char *bytes;
  size_t size, room;
} Text;

enum { FAILED = 1, MISUSED = 2, INTERRUPTED = 130 };

// Prints an error, and ends the program.
__attribute__((format(printf, 2, 3))) _Noreturn void quit(int status, const char *format, ...);
void append(Text *text, const char *bytes, size_t size);

// Prepares the standard streams, has Ctrl-C call `on_interrupt`, and returns the arguments.
char **open_terminal(int *count, char **arguments, void (*on_interrupt)(void));
bool is_terminal(FILE *stream);
// Appends a line without its end, or returns false at the end of the input or on Ctrl-C.
bool read_line(Text *text);
// Appends all of standard input, which may be UTF-16 if a byte order mark says so.
void read_all(Text *text);
// A terminal gets control characters spelled out: a model's text must not move the cursor or retitle the window.
void show(const char *bytes, size_t size);

// Appends the folder of this program, with a separator at its end.
void append_own_folder(Text *path);
uint64_t random_seed(void);
