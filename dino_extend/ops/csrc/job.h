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

// For self-attention, mirrored in ../dense.py. `padded_tokens` and `channels` are multiples of 4.
typedef struct {
    int64_t batch, tokens, heads, channels, padded_tokens;
    const float *query;        // (B, N, M, D)
    const float *key, *value;  // (B, M, padded N, D)
    float *output;             // (B, N, M, D)
    float *highest, *total;    // (B, N, M): each query's highest score, and its sum of 2^(score - highest)
    float scale;               // from products to scores in base 2
    int64_t next_task;
} DenseJob;
