// What Python hands to the kernels. `Job` is mirrored field for field in ../cpu.py.
#pragma once
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// All tensors are contiguous float32.
typedef struct {
    int64_t batch, pixels, heads, channels, queries, levels, points;
    const int64_t *level_sizes;  // (L, 2): height, width
    const float *value;          // (B, S, M, D)
    const float *offsets;        // (B, Q, M, L, P, 2)
    const float *logits;         // (B, Q, M, L, P)
    const float *anchors;        // (B, Q, L, 4)
    float *output;               // (B, Q, M, D); null in the backward pass
    const float *grad_output;    // null in the forward pass, like the three below
    float *grad_value, *grad_offsets, *grad_logits;
    int64_t parts;      // tasks for each (image, head); 1 in the backward pass, so one thread owns each sum
    int64_t next_task;  // the threads count this up
} Job;

// A factor of self-attention, padded with zeros, in 32-bit words of one float32 or two bfloat16.
typedef struct {
    const float *by_token;    // (B, M, padded N, D): a word holds neighbouring channels
    const float *by_channel;  // (B, M, padded N / packed, D, packed): a word holds neighbouring tokens
} Factor;

// Mirrored in ../cpu_layers.py. `padded_tokens` and `channels` are multiples of 8.
typedef struct {
    int64_t batch, tokens, heads, channels, padded_tokens;
    Factor query, key, value, grad_output;
    float *log_total;        // (B, M, padded N): log2 of each query's sum of 2^score; the forward pass writes it
    const float *mean_grad;  // (B, M, padded N): each query's output times its gradient
    float *output, *grad_query, *grad_key, *grad_value;  // (B, N, M, D)
    float scale;                                         // from products to scores in base 2
    int64_t next_task;
} DenseJob;

// Mirrored in ../cpu_layers.py. `channels` is a multiple of 16.
typedef struct {
    int64_t batch, height, width, channels, bands;
    const float *input;        // (B, H + 6, W + 6, C)
    const float *grad_output;  // (B, H, W, C)
    float *sums;               // (B, bands, 7, 7, C), zero at first
    int64_t next_task;
} DepthwiseJob;

static inline int64_t take_task(int64_t *next_task) { return __atomic_fetch_add(next_task, 1, __ATOMIC_RELAXED); }

// Where a token starts in (B, N, M, D), for a `head` that counts through the heads of all images.
static inline int64_t place_of(const DenseJob *job, int64_t head, int64_t token) {
    return ((head / job->heads * job->tokens + token) * job->heads + head % job->heads) * job->channels;
}
