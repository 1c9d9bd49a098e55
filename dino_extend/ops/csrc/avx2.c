#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx2,fma")))
#define ENTRY attend_avx2
#include "kernel.h"
#endif
