#ifdef __x86_64__
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx2,fma")))
#define ENTRY attend_avx512
#define DENSE_ENTRY attend_densely_avx512
#include "dense.h"
#include "kernel.h"
#endif
