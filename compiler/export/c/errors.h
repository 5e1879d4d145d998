#pragma once

#include "precast.h"

// Writes the message, if the caller wants one, and returns `status`.
__attribute__((format(printf, 3, 4))) precast_status pc_fail(precast_error *error, precast_status status,
                                                             const char *format, ...);

#define REQUIRE(argument)                                                                           \
  do {                                                                                              \
    if (!(argument)) return pc_fail(error, PRECAST_INVALID, "The argument " #argument " is NULL."); \
  } while (0)

#define TRY(call)                  \
  do {                             \
    precast_status tried = (call); \
    if (tried) return tried;       \
  } while (0)
