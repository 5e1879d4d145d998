#pragma once

#include "errors.h"

// Accepts only the file that this library was exported with. Its tensors are not read: damage there crashes nothing.
precast_status pc_check_weights(const char *bytes, size_t size, const char *path, precast_error *error);
