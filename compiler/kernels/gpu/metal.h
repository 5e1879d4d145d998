// The primitives of `primitives.py` in Metal Shading Language 2.3, for Apple silicon. `cuda.h` defines the same names.
#include <metal_stdlib>
using namespace metal;

// TVM's runtime compiles with fast math, which may reorder sums and assume that nothing is NaN.
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)

#define PRIMITIVE inline __attribute__((always_inline))
#define TABLE(name, ...) namespace gpu { \
  constant uint name##_entries[] = {__VA_ARGS__}; \
  PRIMITIVE uint name(uint index) { return name##_entries[index]; } }

namespace gpu {

template <class T, class Base> PRIMITIVE device T* at(device Base* base, long offset) {
  return reinterpret_cast<device T*>(reinterpret_cast<device uchar*>(base) + offset);
}
template <class Base> PRIMITIVE device Base* either(bool first, device Base* a, device Base* b) { return first ? a : b; }

template <class Base> PRIMITIVE uint load1(device Base* base, long offset) { return *at<uchar>(base, offset); }
template <class Base> PRIMITIVE uint load2(device Base* base, long offset) { return *at<ushort>(base, offset); }
template <class Base> PRIMITIVE uint load4(device Base* base, long offset) { return *at<uint>(base, offset); }
template <class Base> PRIMITIVE void load8(device Base* base, long offset, thread uint* words) {
  uint2 loaded = *at<uint2>(base, offset);
  words[0] = loaded.x, words[1] = loaded.y;
}
template <class Base> PRIMITIVE void load16(device Base* base, long offset, thread uint* words) {
  uint4 loaded = *at<uint4>(base, offset);
  words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
}
template <class Base> PRIMITIVE void store1(device Base* base, long offset, uint value) {
  *at<uchar>(base, offset) = uchar(value);
}
template <class Base> PRIMITIVE void store2(device Base* base, long offset, uint value) {
  *at<ushort>(base, offset) = ushort(value);
}
template <class Base> PRIMITIVE void store4(device Base* base, long offset, uint value) {
  *at<uint>(base, offset) = value;
}

PRIMITIVE uint to_bits(float x) { return as_type<uint>(x); }
PRIMITIVE float from_bits(uint bits) { return as_type<float>(bits); }
PRIMITIVE float multiply_add(float a, float b, float c) { return fma(a, b, c); }
PRIMITIVE float divide(float a, float b) { return precise::divide(a, b); }
PRIMITIVE float square_root(float x) { return precise::sqrt(x); }
PRIMITIVE float exponential(float x) { return precise::exp(x); }
PRIMITIVE float logarithm(float x) { return precise::log(x); }
PRIMITIVE float nearest(float x) { return rint(x); }

PRIMITIVE half2 as_halves(uint pair) { return as_type<half2>(pair); }
PRIMITIVE uint as_pair(half2 halves) { return as_type<uint>(halves); }
PRIMITIVE uint pair_of(float low, float high) { return as_pair(half2(half(low), half(high))); }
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

PRIMITIVE simdgroup_half8x8 matrix_of(uint pair) {
  simdgroup_half8x8 result;
  result.thread_elements()[0] = as_halves(pair).x;
  result.thread_elements()[1] = as_halves(pair).y;
  return result;
}

PRIMITIVE void multiply_rows(uint a0, uint a1, uint b0, uint b1, thread float* c) {
  simdgroup_float8x8 sums;
  sums.thread_elements()[0] = c[0];
  sums.thread_elements()[1] = c[1];
  simdgroup_multiply_accumulate(sums, matrix_of(a0), matrix_of(b0), sums);
  simdgroup_multiply_accumulate(sums, matrix_of(a1), matrix_of(b1), sums);
  c[0] = sums.thread_elements()[0];
  c[1] = sums.thread_elements()[1];
}

PRIMITIVE void multiply_tiles(uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, thread float* c) {
  multiply_rows(a0, a2, b0, b1, c);
  multiply_rows(a1, a3, b0, b1, c + 2);
}

}  // namespace gpu
