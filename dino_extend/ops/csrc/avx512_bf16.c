// Self-attention on pairs of bfloat16, where the compiler knows the instructions.
#if defined(__x86_64__) && __has_include(<avx512bf16intrin.h>)
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512bf16,avx512bw,avx512f,avx2,fma")))
#define NAMED(entry) entry##_avx512_bf16
#include "vectors.h"

#define PACKED 2
typedef uint16_t number;

INLINE floats multiply_add(floats sum, const void *scalar, floats words) {
    int32_t pair;
    memcpy(&pair, scalar, sizeof pair);
    return _mm512_dpbf16_ps(sum, (__m512bh)words, (__m512bh)_mm512_set1_epi32(pair));
}

INLINE floats pack_across(const floats *vectors) {
    const ints order = (ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LANES << 16);
    return (floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(vectors[1], vectors[0]));
}

INLINE void store_numbers(number *target, floats x) {
    __m256bh rounded = _mm512_cvtneps_pbh(x);
    memcpy(target, &rounded, sizeof rounded);
}

#include "dense.h"
#endif
