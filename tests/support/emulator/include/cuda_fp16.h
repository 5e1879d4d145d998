// As much of CUDA C++ as the kernels use, after the CUDA Programming Guide, the Math API and the PTX ISA.
#pragma once
#include <type_traits>
#include <vector>

#include "threads.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define blockIdx emulator::block
#define threadIdx emulator::place
// C++ takes the standard spelling only ahead of `static`.
#define alignas(bytes) __attribute__((aligned(bytes)))

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(4) __half2 { _Float16 x, y; };

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline unsigned __float_as_uint(float x) { return emulator::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bit_cast<float>(x); }

inline __half2 __floats2half2_rn(float low, float high) { return {_Float16(low), _Float16(high)}; }
inline float __low2float(__half2 a) { return a.x; }
inline float __high2float(__half2 a) { return a.y; }
inline __half2 __low2half2(__half2 a) { return {a.x, a.x}; }
inline __half2 __high2half2(__half2 a) { return {a.y, a.y}; }
inline __half2 __hmul2_rn(__half2 a, __half2 b) { return __floats2half2_rn(float(a.x) * b.x, float(a.y) * b.y); }
inline __half2 __hsub2_rn(__half2 a, __half2 b) { return __floats2half2_rn(float(a.x) - b.x, float(a.y) - b.y); }
__attribute__((noinline)) static __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  return {emulator::half_fma(a.x, b.x, c.x), emulator::half_fma(a.y, b.y, c.y)};
}

inline void __syncthreads() { emulator::wait(emulator::AT_BARRIER); }
inline unsigned __shfl_xor_sync(unsigned lanes, unsigned value, int mask) {
  if (lanes != 0xffffffffu) __builtin_trap();
  return emulator::shuffle(value, emulator::lane() ^ mask);
}

// Blocks run one after another here, so this cannot show a missing fence.
inline void __threadfence() {}
inline unsigned atomicInc(unsigned* address, unsigned limit) {
  unsigned old = *address;
  return *address = old >= limit ? 0 : old + 1, old;
}

namespace emulator {
// Shared arrays are static, so 32 bits reach any of them from another static.
alignas(16) static char shared_origin[16];
static char* from_shared(unsigned address) { return reinterpret_cast<char*>(uintptr_t(shared_origin) + int(address)); }

struct Copy { char* to; const void* from; int size, group; };
static struct { std::vector<Copy> pending; int committed; } copies[MAX_THREADS];
}  // namespace emulator
inline size_t __cvta_generic_to_shared(const void* address) { return uintptr_t(address) - uintptr_t(emulator::shared_origin); }

namespace ptx {

// PTX ISA, "Data Movement and Conversion Instructions: Asynchronous copy". The destination is undefined from the start
// of a copy until the thread that started it has waited for its group. Here it is NaN for all of that time.
static void cp_async_cg_shared_global(unsigned to, const void* from, int copy_size, int source_size) {
  if (copy_size != 16 || (to | uintptr_t(from)) % 16 || source_size < 0 || source_size > 16) __builtin_trap();
  auto& own = emulator::copies[threadIdx.x];
  own.pending.push_back({emulator::from_shared(to), from, source_size, own.committed});
  memset(emulator::from_shared(to), 0xFF, 16);
}
static void cp_async_commit_group() { ++emulator::copies[threadIdx.x].committed; }
static void cp_async_wait_group(int most_recent) {
  auto& own = emulator::copies[threadIdx.x];
  auto copy = own.pending.begin();
  for (; copy != own.pending.end() && copy->group < own.committed - most_recent; ++copy)
    memset(copy->to, 0, 16), memcpy(copy->to, copy->from, copy->size);
  own.pending.erase(own.pending.begin(), copy);
}

// PTX ISA, "ldmatrix". Threads 8i to 8i + 7 give the rows of matrix i, and thread 4g + t gets the elements 2t and
// 2t + 1 of row g, or with .trans of column g.
__attribute__((noinline)) static void ldmatrix_x4(unsigned* const (&d)[4], unsigned address, bool transposed) {
  if (address % 16) __builtin_trap();
  emulator::Exchange& rows = emulator::next_exchange();
  rows.words[emulator::lane()] = address;
  emulator::wait(emulator::AT_MATRIX);
  int g = emulator::lane() / 4, t = emulator::lane() % 4;
  for (int i = 0; i < 4; ++i) {
    auto element = [&](int row, int column) -> unsigned {
      return reinterpret_cast<uint16_t*>(emulator::from_shared(rows.words[8 * i + row]))[column];
    };
    *d[i] = transposed ? element(2 * t, g) | element(2 * t + 1, g) << 16 : element(g, 2 * t) | element(g, 2 * t + 1) << 16;
  }
}
inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned* const (&d)[4], unsigned p) { ldmatrix_x4(d, p, false); }
inline void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(unsigned* const (&d)[4], unsigned p) { ldmatrix_x4(d, p, true); }

inline void ex2_approx_ftz_f32(float* d, float a) { *d = a < -126 ? 0 : exp2f(a); }

// The first operand goes to the upper half. Ties go to the even one.
inline void cvt_rn_bf16x2_f32(unsigned* d, float a, float b) {
  auto narrow = [](float x) {
    unsigned kept = __float_as_uint(x) >> 16, rest = __float_as_uint(x) & 0xFFFF;
    return x != x ? 0x7FFF : kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
  };
  *d = narrow(a) << 16 | narrow(b);
}

// The table is the wanted function of 0xf0, 0xcc and 0xaa.
inline void lop3_b32(unsigned* d, unsigned a, unsigned b, unsigned c, int table) {
  *d = 0;
  for (int i = 0; i < 8; ++i)
    if (table >> i & 1) *d |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
}

// PTX ISA, "Matrix Fragments for mma.m16n8k16 with floating point type". A register holds two values, the low one first.
template <bool bf16> __attribute__((noinline)) static void mma_m16n8k16(
    float* const (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2], const float (&c)[4]) {
  int group = emulator::lane() >> 2, in_group = emulator::lane() % 4;
  auto element = [](const unsigned* registers, int i) {
    uint16_t bits = registers[i / 2] >> (16 * (i % 2));
    return bf16 ? __uint_as_float(unsigned(bits) << 16) : float(emulator::bit_cast<_Float16>(bits));
  };
  emulator::Exchange& matrices = emulator::next_exchange();
  for (int i = 0; i < 8; ++i) {
    int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
    matrices.a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(a, i);
  }
  for (int i = 0; i < 4; ++i) matrices.b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(b, i);
  emulator::wait(emulator::AT_MATRIX);
  for (int i = 0; i < 4; ++i) *d[i] = emulator::dot(matrices, i < 2 ? group : group + 8, in_group * 2 + (i & 1), 16, c[i]);
}
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma_m16n8k16<false>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma_m16n8k16<true>;

}  // namespace ptx
