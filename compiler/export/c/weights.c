// The header is never parsed for a place or a size: those are compiled in. It is read only to say whose file this is.

#include "weights.h"

#include <string.h>

#include "blake2b.h"
#include "program.h"

enum { LENGTH_BYTES = 8, FIELD_BYTES = 160 };

// Reads past `before` and the string after it, which is copied with '?' for what a terminal should not get.
static bool read_field(const char *bytes, size_t size, size_t *at, const char *before, char field[FIELD_BYTES]) {
  size_t skipped = strlen(before), count = 0;
  if (size < *at + skipped || memcmp(bytes + *at, before, skipped)) return false;
  for (*at += skipped; *at < size && bytes[*at] != '"' && count + 1 < FIELD_BYTES; ++*at) {
    field[count++] = bytes[*at] >= ' ' && bytes[*at] <= '~' ? bytes[*at] : '?';
  }
  field[count] = 0;
  return *at < size;
}

precast_status pc_check_weights(const char *bytes, size_t size, const char *path, precast_error *error) {
  if (size == pc_export.file_bytes && pc_blake2b(bytes, pc_export.tensors_start) == pc_export.digest) return PRECAST_OK;

  const precast_status wrong = PRECAST_WRONG_WEIGHTS;
  char format[FIELD_BYTES], label[FIELD_BYTES];
  size_t at = LENGTH_BYTES;
  if (!read_field(bytes, size, &at, "{\"__metadata__\":{\"precast_export\":\"", format)) {
    return pc_fail(error, wrong, "%s is not the weights of an export. This library needs those of %s.", path,
                   pc_export.label);
  }
  if (strcmp(format, pc_export.file_format)) {
    return pc_fail(error, wrong, "%s has format %s, and this library reads format %s. Use the files of one export.",
                   path, format, pc_export.file_format);
  }
  if (read_field(bytes, size, &at, "\",\"model\":\"", label) && strcmp(label, pc_export.label)) {
    return pc_fail(error, wrong, "%s holds %s, and this library was exported with %s. Use the files of one export.",
                   path, label, pc_export.label);
  }
  if (size != pc_export.file_bytes) {
    return pc_fail(error, wrong, "%s %s: it has %zu bytes, and should have %zu. Copy it again.", path,
                   size < pc_export.file_bytes ? "is truncated" : "has changed", size, pc_export.file_bytes);
  }
  return pc_fail(error, wrong, "%s is damaged in its header or its tokenizer. Copy it again.", path);
}
