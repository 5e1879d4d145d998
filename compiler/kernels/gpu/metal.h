// The primitives of `primitives.py` in Metal Shading Language 2.3, for Apple silicon. `cuda.h` defines the same names.

// TVM's runtime compiles with fast math, which may reorder sums and assume that nothing is NaN. These come first so
// that they hold for the library's inline functions too.
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)

#include <metal_stdlib>
using namespace metal;

#define UNROLL _Pragma("clang loop unroll(full)")
#define PRIMITIVE inline __attribute__((always_inline))
#define TABLE(name, ...) namespace gpu { \
  constant uint name##_entries[] = {__VA_ARGS__}; \
  PRIMITIVE uint name(uint index) { return name##_entries[index]; } }

namespace gpu {

template <class Base> PRIMITIVE device Base* either(bool first, device Base* a, device Base* b) { return first ? a : b; }

#define ACCESSES(prefix, space, Offset) \
  template <class T, class Base> PRIMITIVE space T* prefix##at(space Base* base, Offset offset) { \
    return reinterpret_cast<space T*>(reinterpret_cast<space uchar*>(base) + offset); } \
  template <class Base> PRIMITIVE uint prefix##load1(space Base* base, Offset offset) { \
    return *prefix##at<uchar>(base, offset); } \
  template <class Base> PRIMITIVE uint prefix##load2(space Base* base, Offset offset) { \
    return *prefix##at<ushort>(base, offset); } \
  template <class Base> PRIMITIVE uint prefix##load4(space Base* base, Offset offset) { \
    return *prefix##at<uint>(base, offset); } \
  template <class Base> PRIMITIVE void prefix##load8(space Base* base, Offset offset, thread uint* words) { \
    uint2 loaded = *prefix##at<uint2>(base, offset); \
    words[0] = loaded.x, words[1] = loaded.y; } \
  template <class Base> PRIMITIVE void prefix##load16(space Base* base, Offset offset, thread uint* words) { \
    uint4 loaded = *prefix##at<uint4>(base, offset); \
    words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w; } \
  template <class Base> PRIMITIVE void prefix##store1(space Base* base, Offset offset, uint value) { \
    *prefix##at<uchar>(base, offset) = uchar(value); } \
  template <class Base> PRIMITIVE void prefix##store2(space Base* base, Offset offset, uint value) { \
    *prefix##at<ushort>(base, offset) = ushort(value); } \
  template <class Base> PRIMITIVE void prefix##store4(space Base* base, Offset offset, uint value) { \
    *prefix##at<uint>(base, offset) = value; }
ACCESSES(, device, long)
ACCESSES(shared_, threadgroup, int)

// Metal has no asynchronous copy, so this one is done when it returns.
PRIMITIVE uint first_bytes(uint word, int count) { return count >= 4 ? word : count <= 0 ? 0u : word & ((1u << (8 * count)) - 1u); }
template <class Base> PRIMITIVE void start_copy(threadgroup uint* to, int at_byte, device Base* base, long offset, int size) {
  uint4 words = *at<uint4>(base, offset);
  words.x = first_bytes(words.x, size), words.y = first_bytes(words.y, size - 4);
  words.z = first_bytes(words.z, size - 8), words.w = first_bytes(words.w, size - 12);
  *shared_at<uint4>(to, at_byte) = words;
}
PRIMITIVE void commit_copies() {}
template <int pending> PRIMITIVE void wait_for_copies() {}

PRIMITIVE uint to_bits(float x) { return as_type<uint>(x); }
PRIMITIVE float from_bits(uint bits) { return as_type<float>(bits); }
PRIMITIVE float multiply_add(float a, float b, float c) { return fma(a, b, c); }
PRIMITIVE float divide(float a, float b) { return precise::divide(a, b); }
PRIMITIVE float square_root(float x) { return precise::sqrt(x); }
PRIMITIVE float exponential(float x) { return precise::exp(x); }
PRIMITIVE float power_of_two(float x) { return precise::exp2(x); }
PRIMITIVE float logarithm(float x) { return precise::log(x); }
PRIMITIVE float nearest(float x) { return rint(x); }

PRIMITIVE half2 as_halves(uint pair) { return as_type<half2>(pair); }
PRIMITIVE uint as_pair(half2 halves) { return as_type<uint>(halves); }
PRIMITIVE uint pair_of(float low, float high) { return as_pair(half2(half(low), half(high))); }
// This version of the language has no bfloat. A NaN must not round to zero or infinity.
PRIMITIVE uint to_bf16(uint bits) {
  return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}
PRIMITIVE uint pair_of_bf16(float low, float high) { return to_bf16(to_bits(low)) | (to_bf16(to_bits(high)) << 16); }
PRIMITIVE float low_half(uint pair) { return float(as_halves(pair).x); }
PRIMITIVE float high_half(uint pair) { return float(as_halves(pair).y); }
PRIMITIVE uint repeat_low(uint pair) { return as_pair(half2(as_halves(pair).x)); }
PRIMITIVE uint repeat_high(uint pair) { return as_pair(half2(as_halves(pair).y)); }
PRIMITIVE uint pair_multiply(uint a, uint b) { return as_pair(as_halves(a) * as_halves(b)); }
PRIMITIVE uint pair_multiply_add(uint a, uint b, uint c) {
  return as_pair(fma(as_halves(a), as_halves(b), as_halves(c)));
}
// Through integers: were the sum with 1024 that CUDA uses ever reordered, it would lose the code's low bits.
PRIMITIVE uint pair_from_codes(uint bits, uint mask, uint zero) {
  uint codes = bits & mask;
  return as_pair(half2(half(int(codes & 0xffffu) - int(zero)), half(int(codes >> 16) - int(zero))));
}

// In an 8 x 8 matrix, bits 4, 2 and 1 of a thread's index give its row, and bits 3 and 0 its pair of columns. The
// specification leaves this open; Apple's own MLX library relies on it. Lanes are numbered as on CUDA, 4 * row + pair.
PRIMITIVE int lane_of(int index) { return (index & 17) | ((index & 6) << 1) | ((index & 8) >> 2); }
PRIMITIVE ushort thread_of(int lane) { return ushort((lane & 17) | ((lane & 12) >> 1) | ((lane & 2) << 2)); }

PRIMITIVE void barrier() { threadgroup_barrier(mem_flags::mem_threadgroup); }
PRIMITIVE uint exchange(uint value, int mask) { return simd_shuffle_xor(value, thread_of(mask)); }

// A lane has loaded two columns of one token, and the right-hand matrix wants one column of two tokens from it.
PRIMITIVE uint token_operand(uint pair, int lane) {
  int source = 8 * (lane & 3) + (lane >> 3);
  uint shift = uint(4 * (lane & 4));
  uint even = simd_shuffle(pair, thread_of(source)) >> shift;
  uint odd = simd_shuffle(pair, thread_of(source + 4)) >> shift;
  return (even & 0xffffu) | (odd << 16);
}

// Of a right-hand matrix, the lane 4 * g + t holds the columns 2t and 2t + 1 of row g.
PRIMITIVE void load_operands_by_row(threadgroup uint* base, int offset, int line, int down, int across, int lane, thread uint* b) {
  int own = offset + (lane >> 2) * line + 4 * (lane & 3);
  UNROLL for (int i = 0; i < 4; ++i) b[i] = shared_load4(base, own + (i & 1) * down + (i >> 1) * across);
}
PRIMITIVE void load_operands_by_column(threadgroup uint* base, int offset, int line, int down, int across, int lane, thread uint* b) {
  UNROLL for (int i = 0; i < 4; ++i) {
    int own = offset + 2 * (lane >> 2) + 2 * (lane & 3) * line + (i & 1) * down + (i >> 1) * across;
    b[i] = shared_load2(base, own) | (shared_load2(base, own + line) << 16);
  }
}

PRIMITIVE simdgroup_half8x8 matrix_of(uint pair) {
  simdgroup_half8x8 result;
  result.thread_elements()[0] = as_halves(pair).x;
  result.thread_elements()[1] = as_halves(pair).y;
  return result;
}

PRIMITIVE simdgroup_float8x8 matrix_of_bf16(uint pair) {
  simdgroup_float8x8 result;
  result.thread_elements()[0] = from_bits(pair << 16);
  result.thread_elements()[1] = from_bits(pair & 0xffff0000u);
  return result;
}

template <class Matrix> PRIMITIVE void multiply_rows(Matrix a0, Matrix a1, Matrix b0, Matrix b1, thread float* c) {
  simdgroup_float8x8 sums;
  sums.thread_elements()[0] = c[0];
  sums.thread_elements()[1] = c[1];
  simdgroup_multiply_accumulate(sums, a0, b0, sums);
  simdgroup_multiply_accumulate(sums, a1, b1, sums);
  c[0] = sums.thread_elements()[0];
  c[1] = sums.thread_elements()[1];
}

#define MULTIPLY_TILES(name, widen) \
  PRIMITIVE void name(uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, thread float* sums, int first) { \
    multiply_rows(widen(a0), widen(a2), widen(b0), widen(b1), sums + first); \
    multiply_rows(widen(a1), widen(a3), widen(b0), widen(b1), sums + first + 2); }
MULTIPLY_TILES(multiply_tiles, matrix_of)
MULTIPLY_TILES(multiply_tiles_bf16, matrix_of_bf16)

}  // namespace gpu
