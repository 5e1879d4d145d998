#include "errors.h"

#include <stdarg.h>
#include <stdio.h>

precast_status pc_fail(precast_error *error, precast_status status, const char *format, ...) {
  if (!error) return status;
  va_list values;
  va_start(values, format);
  size_t size = (size_t)vsnprintf(error->message, sizeof error->message, format, values);
  va_end(values);
  if (size < sizeof error->message) return status;
  // A long path must not leave half a character at the end.
  size = sizeof error->message - 2;
  while (size && (error->message[size] & 0xc0) == 0x80) size--;
  error->message[size] = 0;
  return status;
}
