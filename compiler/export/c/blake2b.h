#pragma once

#include <stddef.h>
#include <stdint.h>

// BLAKE2b (RFC 7693) with no key and a digest of 8 bytes, which are read as a little-endian number.
uint64_t pc_blake2b(const void *bytes, size_t size);
