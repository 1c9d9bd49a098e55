#ifdef __x86_64__
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx2,fma")))
#define NAMED(entry) entry##_avx512
#include "dense.h"
#include "depthwise.h"
#include "kernel.h"
#endif
