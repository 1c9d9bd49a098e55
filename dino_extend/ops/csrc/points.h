// Softmax and location arithmetic, and their gradients, for a block of queries: one query in each lane.
#pragma once
#include "job.h"
#include "vectors.h"

// Up to LANES neighbouring queries of one image and head.
typedef struct {
    int64_t first;  // image * Q + query
    int64_t count, head;
} Block;

// One of the L * P sampling points of each query in a block.
typedef struct {
    floats x, y;              // offsets on reading, then the position between the four pixels, in 0..1
    floats weight;            // logits on reading, then their softmax
    floats x_scale, y_scale;  // pixels moved for an offset of 1
    floats shares[4];         // of the pixels top left, top right, bottom left and bottom right
    ints top, bottom;         // the two left pixels, as indices into the bordered levels
    ints inside;
    quad dots[LANES];         // backward: each of the four pixels times the output's gradient
    floats grad_weight;
} Point;

// The index of a query's row in tensors that start with (B, Q, M).
INLINE int64_t row_of(const Job *job, Block block, int64_t lane) {
    return (block.first + lane) * job->heads + block.head;
}

INLINE void read_points(const Job *job, Block block, Point *points) {
    int64_t count = job->levels * job->points;
    for (int64_t lane = 0; lane < block.count; lane++) {
        const float *logits = job->logits + row_of(job, block, lane) * count;
        const float *offsets = job->offsets + row_of(job, block, lane) * count * 2;
        for (int64_t i = 0; i < count; i++) {
            points[i].weight[lane] = logits[i];
            points[i].x[lane] = offsets[2 * i];
            points[i].y[lane] = offsets[2 * i + 1];
        }
    }
}

INLINE void softmax(Point *points, int64_t count) {
    floats peak = points[0].weight, total = {0};
    for (int64_t i = 1; i < count; i++) peak = larger(peak, points[i].weight);
    for (int64_t i = 0; i < count; i++) total += points[i].weight = exponential(points[i].weight - peak);
    floats share = 1.0f / total;
    for (int64_t i = 0; i < count; i++) points[i].weight *= share;
}

// A point outside its level, or not finite, is sent to pixels 0 and 1, which are border.
INLINE void locate(Point *point, const floats anchor[4], int32_t height, int32_t width, int32_t start) {
    floats x = (anchor[0] + point->x * anchor[2]) * (float)width - 0.5f;
    floats y = (anchor[1] + point->y * anchor[3]) * (float)height - 0.5f;
    ints inside = (x >= -1.0f) & (x < (float)width) & (y >= -1.0f) & (y < (float)height);
    x = keep(inside, x);
    y = keep(inside, y);
    ints column = round_down(x), row = round_down(y);
    ints top = start + (row + 1) * (width + 2) + column + 1;
    point->inside = inside;
    point->top = inside & top;
    point->bottom = inside & (top + width + 2);
    point->x = x -= to_floats(column);
    point->y = y -= to_floats(row);
    point->x_scale = anchor[2] * (float)width;
    point->y_scale = anchor[3] * (float)height;
    floats upper = point->weight * (1.0f - y), lower = point->weight * y;
    point->shares[0] = upper * (1.0f - x);
    point->shares[1] = upper * x;
    point->shares[2] = lower * (1.0f - x);
    point->shares[3] = lower * x;
}

static TARGET void prepare_points(const Job *job, Block block, Point *points) {
    read_points(job, block, points);
    softmax(points, job->levels * job->points);
    int32_t start = 0;
    for (int64_t level = 0; level < job->levels; level++) {
        int32_t height = job->level_sizes[2 * level], width = job->level_sizes[2 * level + 1];
        floats anchor[4] = {{0}};
        for (int64_t lane = 0; lane < block.count; lane++)
            for (int i = 0; i < 4; i++)
                anchor[i][lane] = job->anchors[((block.first + lane) * job->levels + level) * 4 + i];
        for (int64_t i = 0; i < job->points; i++) locate(points++, anchor, height, width, start);
        start += (height + 2) * (width + 2);
    }
}

// Replaces x and y by the gradients of the offsets, and sets grad_weight.
INLINE void differentiate(Point *point) {
    floats dots[4];
    for (int corner = 0; corner < 4; corner++)
        for (int lane = 0; lane < LANES; lane++) dots[corner][lane] = point->dots[lane][corner];
    floats upper_slope = dots[1] - dots[0], lower_slope = dots[3] - dots[2];
    floats upper = dots[0] + point->x * upper_slope, lower = dots[2] + point->x * lower_slope;
    floats x_slope = upper_slope + point->y * (lower_slope - upper_slope);
    point->grad_weight = upper + point->y * (lower - upper);
    point->x = keep(point->inside, point->weight * x_slope * point->x_scale);
    point->y = keep(point->inside, point->weight * (lower - upper) * point->y_scale);
}

static TARGET void write_point_gradients(const Job *job, Block block, Point *points) {
    int64_t count = job->levels * job->points;
    floats mean = {0};
    for (int64_t i = 0; i < count; i++) {
        differentiate(points + i);
        mean += points[i].weight * points[i].grad_weight;
    }
    for (int64_t i = 0; i < count; i++) points[i].weight *= points[i].grad_weight - mean;  // through the softmax
    for (int64_t lane = 0; lane < block.count; lane++) {
        float *grad_logits = job->grad_logits + row_of(job, block, lane) * count;
        float *grad_offsets = job->grad_offsets + row_of(job, block, lane) * count * 2;
        for (int64_t i = 0; i < count; i++) {
            grad_logits[i] = points[i].weight[lane];
            grad_offsets[2 * i] = points[i].x[lane];
            grad_offsets[2 * i + 1] = points[i].y[lane];
        }
    }
}
