// Deformable attention, forward and backward. Included once for each instruction set, which defines
// LANES, TARGET and NAMED.
//
// A task is one head of one image. Its values are first copied side by side, so that they fit the cache,
// and each level gets a border of zeros, so that sampling needs no branches.
#include <stdlib.h>

#include "points.h"

// One thread's memory.
typedef struct {
    int64_t vectors;      // in a pixel: the channels, filled up with zeros
    int64_t pixels;       // in all levels, with their borders
    Point *points;
    floats *row;          // one query's output, or its gradient
    floats *values, *grad_values;
} Scratch;

// Lays `scratch` out in one zeroed allocation, and returns that, or null.
static TARGET void *allocate(const Job *job, Scratch *scratch) {
    scratch->vectors = (job->channels + LANES - 1) / LANES;
    scratch->pixels = 0;
    for (int64_t level = 0; level < job->levels; level++)
        scratch->pixels += (job->level_sizes[2 * level] + 2) * (job->level_sizes[2 * level + 1] + 2);
    int64_t plane = scratch->pixels * scratch->vectors, planes = job->grad_output ? 2 : 1;
    int64_t count = job->levels * job->points, line = 64;
    char *memory = calloc(line + (planes * plane + scratch->vectors) * sizeof(floats) + count * sizeof(Point), 1);
    if (!memory) return NULL;
    scratch->values = (floats *)(memory + line - (uintptr_t)memory % line);
    scratch->grad_values = scratch->values + plane;
    scratch->row = scratch->values + planes * plane;
    scratch->points = (Point *)(scratch->row + scratch->vectors);
    return memory;
}

enum Direction { READ_VALUES, WRITE_GRADIENTS };

// Copies one head between the (B, S, M, D) layout and the bordered levels.
INLINE void copy_head(const Job *job, const Scratch *scratch, int64_t image, int64_t head, enum Direction direction) {
    int64_t channels = job->channels, step = job->heads * channels;
    int64_t outer = image * job->pixels * step + head * channels, start = 0;
    for (int64_t level = 0; level < job->levels; level++) {
        int64_t height = job->level_sizes[2 * level], width = job->level_sizes[2 * level + 1];
        for (int64_t y = 1; y <= height; y++)
            for (int64_t x = 1; x <= width; x++, outer += step) {
                int64_t inner = (start + y * (width + 2) + x) * scratch->vectors;
                if (direction == READ_VALUES) copy_floats(scratch->values + inner, job->value + outer, channels);
                else copy_floats(job->grad_value + outer, scratch->grad_values + inner, channels);
            }
        start += (height + 2) * (width + 2);
    }
}

// Adds up what the points of one query see.
INLINE void gather(const Point *points, int64_t count, int64_t lane, int64_t vectors,
                   const floats *restrict values, floats *restrict sum) {
    for (int64_t v = 0; v < vectors; v++) sum[v] = (floats){0};
    for (const Point *point = points; point < points + count; point++) {
        const floats *top = values + point->top[lane] * vectors, *bottom = values + point->bottom[lane] * vectors;
        float a = point->shares[0][lane], b = point->shares[1][lane];
        float c = point->shares[2][lane], d = point->shares[3][lane];
        for (int64_t v = 0; v < vectors; v++)
            sum[v] += a * top[v] + b * top[vectors + v] + c * bottom[v] + d * bottom[vectors + v];
    }
}

// Hands the gradient of one query to the pixels that it saw, and sets its points' dots.
INLINE void scatter(Point *points, int64_t count, int64_t lane, int64_t vectors,
                    const floats *restrict values, floats *restrict grad_values, const floats *restrict grad) {
    for (Point *point = points; point < points + count; point++) {
        int64_t top = point->top[lane] * vectors, bottom = point->bottom[lane] * vectors;
        int64_t corners[4] = {top, top + vectors, bottom, bottom + vectors};
        floats dots[4] = {{0}};
        for (int corner = 0; corner < 4; corner++) {
            float share = point->shares[corner][lane];
            for (int64_t v = 0; v < vectors; v++) {
                dots[corner] += values[corners[corner] + v] * grad[v];
                grad_values[corners[corner] + v] += share * grad[v];
            }
        }
        point->dots[lane] = four_sums(dots[0], dots[1], dots[2], dots[3]);
    }
}

// One head's rows are too far apart for the processor to fetch them ahead by itself.
INLINE void prefetch_row(const Job *job, int64_t row) {
    int64_t count = job->levels * job->points;
    if (row >= job->batch * job->queries * job->heads) return;
    prefetch_floats(job->logits + row * count, count);
    prefetch_floats(job->offsets + row * count * 2, count * 2);
    prefetch_floats((job->output ? job->output : job->grad_output) + row * job->channels, job->channels);
    if (job->output) return;
    prefetch_floats(job->grad_logits + row * count, count);
    prefetch_floats(job->grad_offsets + row * count * 2, count * 2);
}

INLINE void sample_block(const Job *job, const Scratch *scratch, Block block, int64_t vectors) {
    int64_t count = job->levels * job->points, channels = job->channels;
    for (int64_t lane = 0; lane < block.count; lane++) {
        int64_t start = row_of(job, block, lane) * channels;
        prefetch_row(job, row_of(job, block, lane + LANES));
        if (job->output) {
            gather(scratch->points, count, lane, vectors, scratch->values, scratch->row);
            copy_floats(job->output + start, scratch->row, channels);
        } else {
            copy_floats(scratch->row, job->grad_output + start, channels);
            scatter(scratch->points, count, lane, vectors, scratch->values, scratch->grad_values, scratch->row);
        }
    }
}

static TARGET void run_block(const Job *job, const Scratch *scratch, Block block) {
    prepare_points(job, block, scratch->points);
    switch (scratch->vectors) {  // a constant lets the compiler keep a whole pixel in registers
        case 1: sample_block(job, scratch, block, 1); break;
        case 2: sample_block(job, scratch, block, 2); break;
        case 4: sample_block(job, scratch, block, 4); break;
        case 8: sample_block(job, scratch, block, 8); break;
        default: sample_block(job, scratch, block, scratch->vectors);
    }
    if (job->grad_output) write_point_gradients(job, block, scratch->points);
}

static TARGET void run_task(const Job *job, const Scratch *scratch, int64_t task) {
    int64_t part = task % job->parts, head = task / job->parts % job->heads, image = task / job->parts / job->heads;
    int64_t first = job->queries * part / job->parts, end = job->queries * (part + 1) / job->parts;
    copy_head(job, scratch, image, head, READ_VALUES);
    if (job->grad_output) memset(scratch->grad_values, 0, scratch->pixels * scratch->vectors * sizeof(floats));
    for (int64_t query = first; query < end; query += LANES) {
        Block block = {image * job->queries + query, end - query < LANES ? end - query : LANES, head};
        run_block(job, scratch, block);
    }
    if (job->grad_output) copy_head(job, scratch, image, head, WRITE_GRADIENTS);
}

// Every thread calls this, and takes tasks until none is left. One that gets no memory takes none.
EXPORT TARGET void NAMED(attend)(Job *shared) {
    Scratch scratch;
    void *memory = allocate(shared, &scratch);
    if (!memory) return;
    int64_t task, tasks = shared->batch * shared->heads * shared->parts;
    while ((task = take_task(&shared->next_task)) < tasks)
        run_task(shared, &scratch, task);
    free(memory);
}
