// The gradients of self-attention. A tile of keys goes through all the queries, and computes their weights again.
#pragma once
#include <stdlib.h>

#include "tiles.h"

// A block of queries against a tile of keys.
typedef struct {
    Row weights[BLOCK / PACKED], grad_scores[BLOCK / PACKED];  // packed across queries
    number grad_scores_by_query[BLOCK][TILE];                  // so packed along keys
} Softmax;

INLINE void differentiate_softmax(const DenseJob *job, Softmax *softmax, Row *products, Row *grad_weights, int64_t first,
                                  int64_t count) {
    const float scale = job->scale, natural_scale = scale * 0.6931472f;
    for (int64_t query = 0; query < count; query += PACKED)
        for (int v = 0; v < VECTORS; v++) {
            floats weight[PACKED], grad[PACKED];
            for (int k = 0; k < PACKED; k++) {
                int64_t q = query + k;
                floats score = products[q][v] * scale - job->log_total[first + q];
                weight[k] = power_of_two(keep(~(score > 0), score));  // a padded key can be above the total
                grad[k] = weight[k] * (grad_weights[q][v] - job->mean_grad[first + q]) * natural_scale;
                store_numbers(softmax->grad_scores_by_query[q] + v * LANES, grad[k]);
            }
            softmax->weights[query / PACKED][v] = pack_across(weight);
            softmax->grad_scores[query / PACKED][v] = pack_across(grad);
        }
}

// `grad_query` is (spans, padded tokens), where a span is TILE channels along the lanes.
INLINE void differentiate_tile(const DenseJob *job, int64_t head, int64_t first, Row *grad_query, int64_t spans) {
    int64_t channels = job->channels, words = channels / PACKED, padded = job->padded_tokens, own = head * padded;
    int64_t size = at_most(job->tokens - first, TILE), depth = (size + PACKED - 1) / PACKED;
    Row key[words], value[words], key_spans[spans][TILE / PACKED], grad_key[channels], grad_value[channels];
    load_tile(key, job->key.by_token + (own + first) * words, size, words);
    load_tile(value, job->value.by_token + (own + first) * words, size, words);
    memset(key_spans, 0, sizeof key_spans);
    for (int64_t span = 0; span < spans; span++)
        for (int64_t k = 0; k < depth; k++)
            copy_floats(key_spans[span][k], job->key.by_channel + (own + first) * words + k * channels + span * TILE,
                        at_most(channels - span * TILE, TILE));
    memset(grad_key, 0, sizeof grad_key);
    memset(grad_value, 0, sizeof grad_value);

    for (int64_t done = 0; done < padded; done += BLOCK) {
        int64_t count = at_most(padded - done, BLOCK), start = (own + done) * words;
        Row products[BLOCK], grad_weights[BLOCK];
        Softmax softmax;
        dot_tokens(products, job->query.by_token + start, count, key, words);
        dot_tokens(grad_weights, job->grad_output.by_token + start, count, value, words);
        differentiate_softmax(job, &softmax, products, grad_weights, own + done, count);
        add_weighted(grad_value, job->grad_output.by_channel + start, count, softmax.weights, channels);
        add_weighted(grad_key, job->query.by_channel + start, count, softmax.grad_scores, channels);
        for (int64_t span = 0; span < spans; span++)
            for (int64_t q = 0; q < count; q += ROWS)
                multiply(grad_query + span * padded + done + q, 1, (word *)softmax.grad_scores_by_query[q], TILE / PACKED,
                         1, key_spans[span], depth);
    }

    store_tile(job->grad_key + place_of(job, head, first), job->heads * channels, grad_key, size, channels);
    store_tile(job->grad_value + place_of(job, head, first), job->heads * channels, grad_value, size, channels);
}

// Each thread calls this, and takes whole heads, so that it alone adds to their queries' gradients.
EXPORT TARGET void NAMED(differentiate_densely)(DenseJob *job) {
    int64_t spans = (job->channels + TILE - 1) / TILE, bytes = spans * job->padded_tokens * sizeof(Row), head;
    Row *grad_query = aligned_alloc(sizeof(floats), bytes);
    while (grad_query && (head = take_task(&job->next_task)) < job->batch * job->heads) {
        memset(grad_query, 0, bytes);
        for (int64_t first = 0; first < job->tokens; first += TILE)
            differentiate_tile(job, head, first, grad_query, spans);
        for (int64_t span = 0; span < spans; span++)
            for (int64_t q = 0; q < job->tokens; q++)
                copy_floats(job->grad_query + place_of(job, head, q) + span * TILE,
                            grad_query[span * job->padded_tokens + q], at_most(job->channels - span * TILE, TILE));
    }
    free(grad_query);
}
