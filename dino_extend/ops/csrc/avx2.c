#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx2,fma")))
#define ENTRY attend_avx2
#define DENSE_ENTRY attend_densely_avx2
#include "dense.h"
#include "kernel.h"
#endif
