// Ordinary self-attention, forward only, with a running softmax (Dao et al., 2022).
// Queries lie along the vector lanes, so the softmax needs no sum across lanes and both products are one loop.
#pragma once
#include <float.h>

#include "job.h"
#include "vectors.h"

enum { VECTORS = 3, TILE = VECTORS * LANES, ROWS = 4, KEY_BLOCK = 128 };  // ROWS x VECTORS sums fit 16 registers

typedef floats Row[VECTORS];  // one number for each query of a tile

// sums[r] += the sum over i < depth of scalars[r * row_step + i * depth_step] * rows[i], for r < ROWS.
INLINE void add_product(Row *sums, const float *scalars, int64_t row_step, int64_t depth_step, Row *rows,
                        int64_t depth) {
    Row held[ROWS];
    for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++) held[r][v] = sums[r][v];
#pragma GCC unroll 4
    for (int64_t i = 0; i < depth; i++)
        for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < VECTORS; v++) held[r][v] += scalars[r * row_step + i * depth_step] * rows[i][v];
    for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++) sums[r][v] = held[r][v];
}

// 2^x for x <= 0, and at least 2^-80, so that no product is subnormal. Fewer steps in a chain than `exponential`.
INLINE floats power_of_two(floats x) {
    const float shift = 0x1.8p23f + 127;  // adding it rounds x, and leaves a float's exponent in the lowest bits
    x = larger((floats){0} - 80, x);
    floats shifted = x + shift, r = x - (shifted - shift), square = r * r;  // then a Taylor series in |r| <= 1/2
    floats high = 9.618129e-3f + r * 1.333356e-3f + square * 1.540353e-4f, middle = 0.2402265f + r * 5.550411e-2f;
    return (1 + r * 0.6931472f + square * (middle + square * high)) * (floats)((ints)shifted << 23);
}

// Turns a block's scores into weights, and fades what was summed before if it holds a higher score.
INLINE void weigh(Row *scores, int64_t count, Row highest, Row total, Row *output, int64_t channels) {
    Row before;
    for (int v = 0; v < VECTORS; v++) before[v] = highest[v];
    for (int64_t key = 0; key < count; key++)
        for (int v = 0; v < VECTORS; v++) highest[v] = larger(highest[v], scores[key][v]);
    for (int v = 0; v < VECTORS; v++) {
        floats fade = power_of_two(before[v] - highest[v]);
        total[v] *= fade;
        for (int64_t channel = 0; channel < channels; channel++) output[channel][v] *= fade;
    }
    for (int64_t key = 0; key < count; key++)
        for (int v = 0; v < VECTORS; v++) total[v] += scores[key][v] = power_of_two(scores[key][v] - highest[v]);
}

INLINE void attend_tile(const DenseJob *job, int64_t image, int64_t head, int64_t first) {
    int64_t channels = job->channels, tokens = job->tokens, size = tokens - first < TILE ? tokens - first : TILE;
    int64_t start = (image * tokens + first) * job->heads + head;  // in (B, N, M)
    int64_t own = (image * job->heads + head) * job->padded_tokens * channels;
    Row query[channels], output[channels], scores[KEY_BLOCK], highest, total = {0};
    memset(query, 0, sizeof query);
    memset(output, 0, sizeof output);
    for (int v = 0; v < VECTORS; v++) highest[v] = (floats){0} - FLT_MAX;
    for (int64_t q = 0; q < size; q++)
        for (int64_t c = 0; c < channels; c++)
            query[c][q / LANES][q % LANES] = job->query[(start + q * job->heads) * channels + c] * job->scale;

    for (int64_t done = 0; done < tokens; done += KEY_BLOCK) {
        int64_t count = tokens - done < KEY_BLOCK ? tokens - done : KEY_BLOCK;
        const float *keys = job->key + own + done * channels, *values = job->value + own + done * channels;
        memset(scores, 0, sizeof scores);
        for (int64_t k = 0; k < count; k += ROWS)
            add_product(scores + k, keys + k * channels, channels, 1, query, channels);
        weigh(scores, count, highest, total, output, channels);
        for (int64_t c = 0; c < channels; c += ROWS) add_product(output + c, values + c, 1, channels, scores, count);
    }

    for (int64_t q = 0; q < size; q++) {
        int64_t place = start + q * job->heads, v = q / LANES, lane = q % LANES;
        job->highest[place] = highest[v][lane];
        job->total[place] = total[v][lane];
        for (int64_t c = 0; c < channels; c++) job->output[place * channels + c] = output[c][v][lane] / total[v][lane];
    }
}

// Each thread calls this, and takes tiles until none is left.
EXPORT TARGET void DENSE_ENTRY(DenseJob *job) {
    int64_t tiles = (job->tokens + TILE - 1) / TILE, task;
    while ((task = __atomic_fetch_add(&job->next_task, 1, __ATOMIC_RELAXED)) < job->batch * job->heads * tiles)
        attend_tile(job, task / tiles / job->heads, task / tiles % job->heads, task % tiles * TILE);
}
