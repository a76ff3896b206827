#include "program.h"

#include <stdlib.h>
#include <time.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

extern const InstructionSet portable_set, avx2_set, avx_vnni_set, avx512_vnni_set, neon_set, neon_i8mm_set;

#if defined(HAS_I8MM) && defined(__APPLE__)
static bool has_i8mm(void) {
  int is_present = 0;
  size_t size = sizeof is_present;
  return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &is_present, &size, NULL, 0) && is_present;
}
#elif defined(HAS_I8MM) && defined(__linux__)
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) & 1 << 13; } // HWCAP2_I8MM, which older headers lack.
#endif

const InstructionSet *instruction_set(int index) {
  const InstructionSet *sets[4];
  int count = 0;
#if defined(__x86_64__)
  unsigned a, b, c, d;
  bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq"))
      sets[count++] = &avx512_vnni_set;
#ifdef HAS_AVX_VNNI
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & (1 << 4)))
      sets[count++] = &avx_vnni_set;
#endif
    sets[count++] = &avx2_set;
  }
#elif defined(__aarch64__) && (defined(__APPLE__) || defined(__linux__))
#ifdef HAS_I8MM
  if (has_i8mm())
    sets[count++] = &neon_i8mm_set;
#endif
#ifdef __linux__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif
    sets[count++] = &neon_set;
#endif
  sets[count++] = &portable_set;
  return index >= 0 && index < count ? sets[index] : NULL;
}

void *runtime_scratch(Runtime *runtime, size_t bytes) {
  if (bytes > runtime->scratch_bytes) {
    free(runtime->scratch);
    if (posix_memalign(&runtime->scratch, 64, bytes))
      runtime->scratch = NULL;
    runtime->scratch_bytes = runtime->scratch ? bytes : 0;
  }
  return runtime->scratch;
}

void set_step(Runtime *runtime, const Chunk *chunks, int64_t chunk_count, const int64_t *page_tables) {
  const Chunk *last = chunks + chunk_count - 1;
  runtime->count = last->first_row + last->tokens;
  runtime->chunks = chunks;
  runtime->chunk_count = chunk_count;
  runtime->page_tables = page_tables;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

bool run_program(Runtime *runtime, const InstructionSet *set, const uint8_t *program, size_t bytes, double *seconds) {
  for (size_t at = 0; at < bytes;) {
    const Header *header = (const Header *)(program + at);
    double start = seconds ? now() : 0;
    if (!set->kernels[header->operation](runtime, header + 1))
      return false;
    if (seconds)
      seconds[header->operation] += now() - start;
    at += (size_t)header->bytes;
  }
  return true;
}
