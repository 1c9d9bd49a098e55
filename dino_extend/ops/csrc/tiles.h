// What the two passes of self-attention share. A tile's tokens lie along the vector lanes, so the softmax needs no sum
// across lanes and every product is the same loop.
// The factors of a product come in 32-bit words of PACKED numbers along its depth: one float32, or two bfloat16.
#pragma once
#include "job.h"
#include "vectors.h"

enum { VECTORS = 3, TILE = VECTORS * LANES, ROWS = LANES == 16 ? 8 : 4, BLOCK = 64 };  // the sums fill the registers

typedef floats Row[VECTORS];  // one number or word for each token of a tile
typedef float __attribute__((may_alias)) word;

#ifndef PACKED
#define PACKED 1
typedef float number;

INLINE floats multiply_add(floats sum, const word *scalar, floats words) { return sum + *scalar * words; }

// One word a lane, from that lane of PACKED vectors.
INLINE floats pack_across(const floats *vectors) { return vectors[0]; }

INLINE void store_numbers(number *target, floats x) { memcpy(target, &x, sizeof x); }
#endif

// sums[r] is the sum over i < depth of scalars[r * row_step + i * depth_step] * rows[i], for r < ROWS, and what it held
// before if `adds`.
INLINE void multiply(Row *sums, int adds, const word *scalars, int64_t row_step, int64_t depth_step, Row *rows,
                     int64_t depth) {
    Row held[ROWS];
    for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++) held[r][v] = adds ? sums[r][v] : (floats){0};
#pragma GCC unroll 2
    for (int64_t i = 0; i < depth; i++)
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < VECTORS; v++)
                held[r][v] = multiply_add(held[r][v], scalars + r * row_step + i * depth_step, rows[i][v]);
    for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++) sums[r][v] = held[r][v];
}

// products[t]: the dot products of token t < count of `tokens`, (count, words), with each token of the tile.
INLINE void dot_tokens(Row *products, const word *tokens, int64_t count, Row *tile, int64_t words) {
    for (int64_t t = 0; t < count; t += ROWS) multiply(products + t, 0, tokens + t * words, words, 1, tile, words);
}

// sums[c] += channel c of `tokens`, (count / PACKED, channels), weighted by `weights` for each token of the tile.
INLINE void add_weighted(Row *sums, const word *tokens, int64_t count, Row *weights, int64_t channels) {
    for (int64_t c = 0; c < channels; c += ROWS) multiply(sums + c, 1, tokens + c, 1, channels, weights, count / PACKED);
}

// Lays `size` tokens of `words` words along the lanes, with zeros after them.
INLINE void load_tile(Row *tile, const word *tokens, int64_t size, int64_t words) {
    memset(tile, 0, words * sizeof(Row));
    for (int64_t t = 0; t < size; t++)
        for (int64_t w = 0; w < words; w++) memcpy((word *)tile[w] + t, tokens + t * words + w, sizeof(word));
}

INLINE void store_tile(float *tokens, int64_t token_step, Row *tile, int64_t size, int64_t channels) {
    for (int64_t t = 0; t < size; t++)
        for (int64_t c = 0; c < channels; c++) tokens[t * token_step + c] = ((word *)tile[c])[t];
}

// 2^x for x <= 0, and at least 2^-80, so that no product is subnormal. Fewer steps in a chain than `exponential`.
INLINE floats power_of_two(floats x) {
    const float shift = 0x1.8p23f + 127;  // adding it rounds x, and leaves a float's exponent in the lowest bits
    x = larger((floats){0} - 80, x);
    floats shifted = x + shift, r = x - (shifted - shift), square = r * r;  // then a Taylor series in |r| <= 1/2
    floats series = 0.2402265f + r * 5.550411e-2f;
    if (PACKED == 1) series += square * (9.618129e-3f + r * 1.333356e-3f + square * 1.540353e-4f);  // bf16 has no room
    return (1 + r * 0.6931472f + square * series) * (floats)((ints)shifted << 23);
}

INLINE int64_t at_most(int64_t count, int64_t limit) { return count < limit ? count : limit; }
