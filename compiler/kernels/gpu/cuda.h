// The primitives of `primitives.py` on CUDA, for sm_80 and later. `metal.h` defines the same names.
#include <cuda_fp16.h>
#include <stdint.h>

#define PRIMITIVE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define TABLE(name, ...) namespace gpu { \
  static __device__ const unsigned name##_entries[] = {__VA_ARGS__}; \
  PRIMITIVE unsigned name(unsigned index) { return name##_entries[index]; } }

namespace gpu {

template <class Base> PRIMITIVE Base* either(bool first, Base* a, Base* b) { return first ? a : b; }

#define ACCESSES(prefix, Offset) \
  template <class T, class Base> PRIMITIVE T* prefix##at(Base* base, Offset offset) { \
    return reinterpret_cast<T*>(reinterpret_cast<unsigned char*>(base) + offset); } \
  template <class Base> PRIMITIVE unsigned prefix##load1(Base* base, Offset offset) { \
    return *prefix##at<unsigned char>(base, offset); } \
  template <class Base> PRIMITIVE unsigned prefix##load2(Base* base, Offset offset) { \
    return *prefix##at<unsigned short>(base, offset); } \
  template <class Base> PRIMITIVE unsigned prefix##load4(Base* base, Offset offset) { \
    return *prefix##at<unsigned>(base, offset); } \
  template <class Base> PRIMITIVE void prefix##load8(Base* base, Offset offset, unsigned* words) { \
    uint2 loaded = *prefix##at<uint2>(base, offset); \
    words[0] = loaded.x, words[1] = loaded.y; } \
  template <class Base> PRIMITIVE void prefix##load16(Base* base, Offset offset, unsigned* words) { \
    uint4 loaded = *prefix##at<uint4>(base, offset); \
    words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w; } \
  template <class Base> PRIMITIVE void prefix##store1(Base* base, Offset offset, unsigned value) { \
    *prefix##at<unsigned char>(base, offset) = value; } \
  template <class Base> PRIMITIVE void prefix##store2(Base* base, Offset offset, unsigned value) { \
    *prefix##at<unsigned short>(base, offset) = value; } \
  template <class Base> PRIMITIVE void prefix##store4(Base* base, Offset offset, unsigned value) { \
    *prefix##at<unsigned>(base, offset) = value; }
ACCESSES(, int64_t)
ACCESSES(shared_, int)

PRIMITIVE unsigned shared_address(unsigned* base, int offset) { return unsigned(__cvta_generic_to_shared(base)) + offset; }
template <class Base> PRIMITIVE void start_copy(unsigned* shared, int at_byte, Base* base, int64_t offset, int size) {
  unsigned to = shared_address(shared, at_byte);
  const void* from = at<unsigned char>(base, offset);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(size));
}
PRIMITIVE void commit_copies() {
  asm volatile("cp.async.commit_group;" : : : "memory");
}
template <int pending> PRIMITIVE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory");
}

PRIMITIVE unsigned to_bits(float x) { return __float_as_uint(x); }
PRIMITIVE float from_bits(unsigned bits) { return __uint_as_float(bits); }
PRIMITIVE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
PRIMITIVE float divide(float a, float b) { return a / b; }
PRIMITIVE float square_root(float x) { return sqrtf(x); }
PRIMITIVE float exponential(float x) { return expf(x); }
PRIMITIVE float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}
PRIMITIVE float logarithm(float x) { return logf(x); }
PRIMITIVE float nearest(float x) { return rintf(x); }

PRIMITIVE __half2 as_halves(unsigned pair) { return *reinterpret_cast<__half2*>(&pair); }
PRIMITIVE unsigned as_pair(__half2 halves) { return *reinterpret_cast<unsigned*>(&halves); }
PRIMITIVE unsigned pair_of(float low, float high) { return as_pair(__floats2half2_rn(low, high)); }
PRIMITIVE unsigned pair_of_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
PRIMITIVE float low_half(unsigned pair) { return __low2float(as_halves(pair)); }
PRIMITIVE float high_half(unsigned pair) { return __high2float(as_halves(pair)); }
PRIMITIVE unsigned repeat_low(unsigned pair) { return as_pair(__low2half2(as_halves(pair))); }
PRIMITIVE unsigned repeat_high(unsigned pair) { return as_pair(__high2half2(as_halves(pair))); }
PRIMITIVE unsigned pair_multiply(unsigned a, unsigned b) { return as_pair(__hmul2_rn(as_halves(a), as_halves(b))); }
PRIMITIVE unsigned pair_multiply_add(unsigned a, unsigned b, unsigned c) {
  return as_pair(__hfma2(as_halves(a), as_halves(b), as_halves(c)));
}
// 0x6400 is 1024 in f16, whose last place is worth 1. The table 0xea is (a & b) | c, which nvcc would make two steps.
PRIMITIVE unsigned pair_from_codes(unsigned bits, unsigned mask, unsigned zero) {
  unsigned biased, bias = 0x64006400u;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(biased) : "r"(bits), "r"(mask), "r"(bias));
  return as_pair(__hsub2_rn(as_halves(biased), as_halves(bias + 0x10001u * zero)));
}

PRIMITIVE void barrier() { __syncthreads(); }
PRIMITIVE int lane_of(int index) { return index & 31; }
PRIMITIVE unsigned exchange(unsigned value, int mask) { return __shfl_xor_sync(0xffffffffu, value, mask); }

// Zero when the module loads. Launches run one after another, so all kernels can use the same counters.
// Not static, or nvcc would name it by a hash of the temporary folder, and two builds would differ.
__device__ unsigned arrivals[4096];
PRIMITIVE int arrive(int counter, int blocks) {
  __threadfence();
  unsigned earlier = atomicInc(arrivals + counter, blocks - 1);
  __threadfence();
  return earlier == unsigned(blocks - 1);
}

PRIMITIVE unsigned token_operand(unsigned pair, int) { return pair; }

// Each lane names one line of one quarter.
PRIMITIVE unsigned line_address(unsigned* base, int offset, int line, int down, int across, int lane) {
  return shared_address(base, offset + (lane & 7) * line + (lane >> 3 & 1) * down + (lane >> 4) * across);
}
PRIMITIVE void load_operands_by_row(unsigned* base, int offset, int line, int down, int across, int lane, unsigned* b) {
  unsigned address = line_address(base, offset, line, down, across, lane);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address));
}
PRIMITIVE void load_operands_by_column(unsigned* base, int offset, int line, int down, int across, int lane, unsigned* b) {
  unsigned address = line_address(base, offset, line, down, across, lane);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address));
}

PRIMITIVE void multiply_tiles(
    unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, float* sums, int first) {
  float* c = sums + first;
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
PRIMITIVE void multiply_tiles_bf16(
    unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, float* sums, int first) {
  float* c = sums + first;
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

}  // namespace gpu
