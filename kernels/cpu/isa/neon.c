#if defined(__aarch64__)

#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "arm.h"

#include "../algorithms/all.h"
const InstructionSet neon_set = {"neon", ALL_KERNELS};
#endif
