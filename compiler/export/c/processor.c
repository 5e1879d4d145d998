// What this processor can run. Features have the names that runtime/host/processor.py gives them.

#include "processor.h"

#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX = 0, EBX = 1, ECX = 2, OSXSAVE = 1 << 27, YMM = 0x06, ZMM = 0xe6 };

static const struct {
  const char *name;
  unsigned leaf, word, bit;
  unsigned registers;  // Those that the system must save, as XCR0 lists them.
} FEATURES[] = {
    {"SSE3", 1, ECX, 0, 0},           {"SSSE3", 1, ECX, 9, 0},       {"SSE41", 1, ECX, 19, 0},
    {"SSE42", 1, ECX, 20, 0},         {"POPCNT", 1, ECX, 23, 0},     {"MOVBE", 1, ECX, 22, 0},
    {"AVX", 1, ECX, 28, YMM},         {"FMA3", 1, ECX, 12, YMM},     {"F16C", 1, ECX, 29, YMM},
    {"AVX2", 7, EBX, 5, YMM},         {"BMI", 7, EBX, 3, 0},         {"BMI2", 7, EBX, 8, 0},
    {"AVX512F", 7, EBX, 16, ZMM},     {"AVX512DQ", 7, EBX, 17, ZMM}, {"AVX512CD", 7, EBX, 28, ZMM},
    {"AVX512BW", 7, EBX, 30, ZMM},    {"AVX512VL", 7, EBX, 31, ZMM}, {"AVX512VNNI", 7, ECX, 11, ZMM},
    {"LZCNT", 0x80000001, ECX, 5, 0}, {"AVXVNNI", 7, EAX, 4, YMM},
};

static unsigned cpuid(unsigned leaf, unsigned word) {
  unsigned words[4] = {0};
  // In subleaf 0, EAX only counts the subleaves.
  __get_cpuid_count(leaf, word == EAX, &words[0], &words[1], &words[2], &words[3]);
  return words[word];
}

static bool has(const char *feature) {
  unsigned saved = 0;
  if (cpuid(1, ECX) & OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  for (size_t at = 0; at < sizeof FEATURES / sizeof *FEATURES; at++) {
    if (strcmp(feature, FEATURES[at].name)) continue;
    return cpuid(FEATURES[at].leaf, FEATURES[at].word) >> FEATURES[at].bit & 1 && !(FEATURES[at].registers & ~saved);
  }
  return false;
}

#elif defined(__APPLE__)
#include <sys/sysctl.h>

static bool is_set(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}

static bool has(const char *feature) {
  if (!strcmp(feature, "I8MM")) return is_set("hw.optional.arm.FEAT_I8MM");
  // Every Apple processor that runs macOS has these.
  return !strcmp(feature, "ASIMD") || !strcmp(feature, "ASIMDDP");
}

#else
#include <sys/auxv.h>

static bool has(const char *feature) {
  if (!strcmp(feature, "I8MM")) return getauxval(AT_HWCAP2) >> 13 & 1;
  if (!strcmp(feature, "ASIMDDP")) return getauxval(AT_HWCAP) >> 20 & 1;
  return !strcmp(feature, "ASIMD") && getauxval(AT_HWCAP) >> 1 & 1;
}
#endif

precast_status pc_choose_variant(const pc_variant **variant, precast_error *error) {
  const char *wanted = getenv("PRECAST_VARIANT"), *const *missing = NULL;
  bool forced = wanted && *wanted;
  for (size_t at = 0; at < pc_export.variant_count; at++) {
    if (forced && strcmp(wanted, pc_export.variants[at].name)) continue;
    *variant = &pc_export.variants[at];
    for (missing = (*variant)->features; *missing && has(*missing);) missing++;
    if (!*missing) return PRECAST_OK;
  }
  if (!missing) {
    return pc_fail(error, PRECAST_INVALID, "PRECAST_VARIANT is '%.40s', but this library has no such variant.", wanted);
  }
  return pc_fail(error, PRECAST_UNSUPPORTED, "The variant %s needs %s, which this processor lacks. %s.",
                 (*variant)->name, *missing,
                 forced ? "Unset PRECAST_VARIANT" : "Exporting with --target adds the plainest variants");
}
