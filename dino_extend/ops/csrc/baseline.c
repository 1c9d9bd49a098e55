// The kernels for any processor: SSE2 on x86-64, NEON on ARM.
#define LANES 4
#define TARGET
#define NAMED(entry) entry##_baseline
#include "dense.h"
#include "depthwise.h"
#include "kernel.h"

// The widest kernels that this processor and system can run: 0 baseline, 1 AVX2, 2 AVX-512.
EXPORT int widest_instruction_set(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") ? 2 : 1;
#endif
    return 0;
}
