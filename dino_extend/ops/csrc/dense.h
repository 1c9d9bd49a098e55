// Ordinary self-attention, with a running softmax (Dao et al., 2022). A tile of queries goes through all the keys.
#pragma once
#include <float.h>

#include "dense_backward.h"
#include "tiles.h"

// Turns a block's products into weights, and fades what was summed before if it holds a higher score.
INLINE void weigh(const DenseJob *job, Row *weights, Row *products, int64_t count, Row highest, Row total, Row *output) {
    Row best;
    for (int v = 0; v < VECTORS; v++) best[v] = products[0][v];
    for (int64_t key = 1; key < count; key++)
        for (int v = 0; v < VECTORS; v++) best[v] = larger(best[v], products[key][v]);
    for (int64_t key = count; key % PACKED; key++)  // padding that shares a word with a key
        for (int v = 0; v < VECTORS; v++) products[key][v] = (floats){0} - FLT_MAX;
    const float scale = job->scale;
    for (int v = 0; v < VECTORS; v++) {
        floats top = larger(highest[v], best[v] * scale), fade = power_of_two(highest[v] - top), sum = {0};
        for (int64_t channel = 0; channel < job->channels; channel++) output[channel][v] *= fade;
        for (int64_t key = 0; key < count; key += PACKED) {
            floats weight[PACKED];
            for (int k = 0; k < PACKED; k++) sum += weight[k] = power_of_two(products[key + k][v] * scale - top);
            weights[key / PACKED][v] = pack_across(weight);
        }
        highest[v] = top;
        total[v] = total[v] * fade + sum;
    }
}

// `head` counts through the heads of all images.
INLINE void attend_tile(const DenseJob *job, int64_t head, int64_t first) {
    int64_t channels = job->channels, words = channels / PACKED, size = at_most(job->tokens - first, TILE);
    int64_t own = head * job->padded_tokens;
    Row query[words], output[channels], products[BLOCK], weights[BLOCK / PACKED], highest, total = {0};
    load_tile(query, job->query.by_token + (own + first) * words, size, words);
    memset(output, 0, sizeof output);
    for (int v = 0; v < VECTORS; v++) highest[v] = (floats){0} - FLT_MAX;

    for (int64_t done = 0; done < job->tokens; done += BLOCK) {
        int64_t count = at_most(job->tokens - done, BLOCK), start = (own + done) * words;
        dot_tokens(products, job->key.by_token + start, count, query, words);
        weigh(job, weights, products, count, highest, total, output);
        add_weighted(output, job->value.by_channel + start, count + PACKED - 1, weights, channels);
    }

    for (int64_t c = 0; c < channels; c++)
        for (int v = 0; v < VECTORS; v++) output[c][v] /= total[v];
    store_tile(job->output + place_of(job, head, first), job->heads * channels, output, size, channels);
    for (int64_t q = 0; q < size; q++)
        job->log_total[own + first + q] = ((word *)highest)[q] + __builtin_log2f(((word *)total)[q]);
}

// Each thread calls this, and takes tiles until none is left.
EXPORT TARGET void NAMED(attend_densely)(DenseJob *job) {
    int64_t tiles = (job->tokens + TILE - 1) / TILE, task;
    while ((task = take_task(&job->next_task)) < job->batch * job->heads * tiles)
        attend_tile(job, task / tiles, task % tiles * TILE);
}
