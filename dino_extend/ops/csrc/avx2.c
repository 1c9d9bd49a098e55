#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx2,fma")))
#define NAMED(entry) entry##_avx2
#include "dense.h"
#include "depthwise.h"
#include "kernel.h"
#endif
