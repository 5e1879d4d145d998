// Runs a grid on the CPU. Each GPU thread is a fiber, which gives way only at a barrier or an operation of its warp.
//
// A warp runs as far ahead of the others as barriers let it, and the order of warps and of blocks flips from one launch
// to the next. So a missing barrier, or blocks that depend on each other, change the result.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace emulator {

constexpr int WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 1 << 17;
enum State { READY, AT_BARRIER, AT_SHUFFLE, AT_MATRIX, DONE };
struct Index { unsigned x, y, z; };

#if defined(__x86_64__)
// swapcontext makes a system call, which would take most of the time.
struct Context { void* stack; };
__attribute__((naked, noinline, noipa, no_sanitize("address"))) static void swap(Context*, Context*) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov (%rsi), %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
static void prepare(Context& context, char* stack, void (*start)()) {
  void** top = reinterpret_cast<void**>(stack + STACK_BYTES);
  top[-2] = reinterpret_cast<void*>(start);
  context.stack = top - 8;
}
#else
using Context = ucontext_t;
static void swap(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context& context, char* stack, void (*start)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&context, start, 0);
}
#endif

// What the lanes of a warp hand each other. There are two in turn, since a lane may be one operation ahead.
struct Exchange { uint32_t words[WARP]; float a[16][16], b[16][8]; };
struct Fiber { Context context; State state; unsigned operations; };

static Fiber fibers[MAX_THREADS];
// The extra lines keep the tops of the stacks out of each other's way in the processor's cache.
alignas(64) static char stacks[MAX_THREADS][STACK_BYTES + 320];
static Exchange exchanges[2];
static Context scheduler;
static Index block, place;
static void (*body)(void**);
static void** arguments;

static int lane() { return place.x % WARP; }
static Exchange& next_exchange() { return exchanges[fibers[place.x].operations++ % 2]; }

__attribute__((noinline)) static void wait(State state) {
  fibers[place.x].state = state;
  swap(&fibers[place.x].context, &scheduler);
}

__attribute__((noinline)) static uint32_t shuffle(uint32_t value, int source) {
  Exchange& exchange = next_exchange();
  exchange.words[lane()] = value;
  wait(AT_SHUFFLE);
  return exchange.words[source];
}

// No vendor says how a matrix unit rounds. This one does so after each product, or if told to, only at the end.
static bool rounds_once;
static float dot(const Exchange& exchange, int row, int column, int depth, float sum) {
  if (rounds_once) {
    double exact = sum;
    for (int k = 0; k < depth; ++k) exact += double(exchange.a[row][k]) * exchange.b[k][column];
    return exact;
  }
  for (int k = 0; k < depth; ++k) sum += exchange.a[row][k] * exchange.b[k][column];
  return sum;
}

template <class To, class From> static To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Rounds once: the sum is exact in a double unless one term is too small to matter.
static _Float16 half_fma(_Float16 a, _Float16 b, _Float16 c) {
  double exact = double(float(a) * float(b)) + double(float(c));
  return exact == float(exact) ? _Float16(float(exact)) : _Float16(exact);
}

static bool fail(const char* problem) {
  fprintf(stderr, "emulator: %s, in block (%u, %u)\n", problem, block.x, block.y);
  return false;
}

// Runs a warp up to the block's next barrier, or to its end.
static bool run_warp(int first, bool backwards) {
  do {
    for (int at = 0; at < WARP; ++at) {
      place.x = first + (backwards ? WARP - 1 - at : at);
      swap(&scheduler, &fibers[place.x].context);
    }
    for (int at = 1; at < WARP; ++at)
      if (fibers[first + at].state != fibers[first].state) return fail("the lanes of a warp wait for different things");
  } while (fibers[first].state != AT_BARRIER && fibers[first].state != DONE);
  return true;
}

static bool run_block(int count, bool backwards) {
  for (int at = 0; at < count; ++at) {
    fibers[at].operations = 0;
    prepare(fibers[at].context, stacks[at], [] { body(arguments), wait(DONE); });
  }
  do {
    for (int at = 0; at < count; at += WARP)
      if (!run_warp(backwards ? count - WARP - at : at, backwards)) return false;
    for (int at = WARP; at < count; at += WARP)
      if (fibers[at].state != fibers[0].state) return fail("some warps end while others wait at a barrier");
  } while (fibers[0].state != DONE);
  return true;
}

// `extents` are the grid's x and y, and the threads of a block.
static bool launch(void (*kernel)(void**), void** given, const unsigned* extents) {
  static bool backwards;
  backwards = !backwards, body = kernel, arguments = given, rounds_once = getenv("EMULATED_ROUNDS_ONCE");
  unsigned blocks = extents[0] * extents[1], count = extents[2];
  if (!blocks || extents[1] > 65535 || !count || count > MAX_THREADS || count % WARP) return fail("an invalid launch");
  for (unsigned at = 0; at < blocks; ++at) {
    unsigned number = backwards ? blocks - 1 - at : at;
    block = {number % extents[0], number / extents[0], 0};
    if (!run_block(count, backwards)) return false;
  }
  return true;
}

// Becomes whichever pointer or 64-bit integer a kernel's parameter is.
struct Argument {
  void* bits;
  template <class T> operator T*() const { return static_cast<T*>(bits); }
  operator int64_t() const { return reinterpret_cast<int64_t>(bits); }
};

}  // namespace emulator
