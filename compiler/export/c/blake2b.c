#include "blake2b.h"

#include <stdbool.h>
#include <string.h>

enum { BLOCK = 128, ROUNDS = 12 };

static const uint64_t INITIAL[8] = {
    0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
    0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179,
};

// The order in which each round takes the block's words, one hexadecimal digit each, from the left.
static const uint64_t ORDERS[10] = {
    0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8, 0x905724afe1bc683d,
    0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0,
};

static uint64_t rotate(uint64_t word, int bits) { return word >> bits | word << (64 - bits); }

static inline void mix(uint64_t *a, uint64_t *b, uint64_t *c, uint64_t *d, const uint64_t *words, uint64_t *order) {
  for (int half = 0; half < 2; half++, *order <<= 4) {
    *a += *b + words[*order >> 60];
    *d = rotate(*d ^ *a, half ? 16 : 32);
    *c += *d;
    *b = rotate(*b ^ *c, half ? 63 : 24);
  }
}

static void compress(uint64_t *state, const char *block, size_t size, uint64_t total, bool last) {
  uint64_t words[16] = {0}, v[16];
  memcpy(words, block, size);
  memcpy(v, state, sizeof INITIAL);
  memcpy(v + 8, INITIAL, sizeof INITIAL);
  v[12] ^= total;
  if (last) v[14] = ~v[14];
  for (int round = 0; round < ROUNDS; round++) {
    uint64_t order = ORDERS[round % 10];
    for (int at = 0; at < 4; at++) mix(v + at, v + 4 + at, v + 8 + at, v + 12 + at, words, &order);
    for (int at = 0; at < 4; at++) {
      mix(v + at, v + 4 + (at + 1) % 4, v + 8 + (at + 2) % 4, v + 12 + (at + 3) % 4, words, &order);
    }
  }
  for (int at = 0; at < 8; at++) state[at] ^= v[at] ^ v[at + 8];
}

uint64_t pc_blake2b(const void *bytes, size_t size) {
  uint64_t state[8];
  memcpy(state, INITIAL, sizeof state);
  state[0] ^= 0x01010008;  // A depth and a fan-out of 1, and the size of the digest.
  size_t done = 0;
  for (; size - done > BLOCK; done += BLOCK) compress(state, (const char *)bytes + done, BLOCK, done + BLOCK, false);
  compress(state, (const char *)bytes + done, size - done, size, true);
  return state[0];
}
