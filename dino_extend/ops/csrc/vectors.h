// Vectors of LANES numbers, in the notation that GCC and Clang share.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));  // comparisons give -1 or 0 in each lane
typedef float quad __attribute__((vector_size(16)));

// Zero where the mask is off, even for NaN.
INLINE floats keep(ints mask, floats x) { return (floats)(mask & (ints)x); }

INLINE floats larger(floats a, floats b) { return (floats)(((a > b) & (ints)a) | (~(a > b) & (ints)b)); }

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

INLINE ints round_down(floats x) {
    ints whole = __builtin_convertvector(x, ints);
    return whole + (to_floats(whole) > x);
}

// exp(x) for x <= 0, as 2^n * exp(r) with a Taylor series in |r| <= ln(2) / 2. NaN stays NaN.
INLINE floats exponential(floats x) {
    ints counts = ~(x < -60.0f);  // less than this becomes 0, as it would lead to slow subnormal products
    ints n = round_down(keep(x >= -60.0f, x) * 1.44269504f + 0.5f);
    floats r = x - to_floats(n) * 0.693359375f + to_floats(n) * 2.12194440e-4f;  // ln(2) in two parts
    floats series = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    series = 1.0f + r * (1.0f + r * (1 / 2.0f + r * (1 / 6.0f + r * series)));
    return keep(counts, series * (floats)((n + 127) << 23));
}

INLINE quad fold(floats x) {
    union { floats whole; quad parts[LANES / 4]; } split = {x};
    quad sum = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return sum;
}

INLINE quad add_pairs(quad a, quad b) { return (quad){a[0], a[2], b[0], b[2]} + (quad){a[1], a[3], b[1], b[3]}; }

// The sum of the lanes of each of four vectors.
INLINE quad four_sums(floats a, floats b, floats c, floats d) {
    return add_pairs(add_pairs(fold(a), fold(b)), add_pairs(fold(c), fold(d)));
}

// A copy between unaligned rows, without the cost of a call to memcpy.
INLINE void copy_floats(void *target, const void *source, int64_t count) {
    int64_t done = 0;
    for (; done + LANES <= count; done += LANES)
        memcpy((float *)target + done, (const float *)source + done, sizeof(floats));
    for (int rest = 0; rest < LANES && done + rest < count; rest++)
        memcpy((float *)target + done + rest, (const float *)source + done + rest, sizeof(float));
}

INLINE void prefetch_floats(const float *start, int64_t count) {
    for (int64_t done = 0; done < count; done += 16) __builtin_prefetch(start + done);
}
