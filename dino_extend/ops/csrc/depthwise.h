// The weight gradient of a SIDE x SIDE depthwise convolution, with channels along the vector lanes.
#pragma once
#include "job.h"
#include "vectors.h"

enum { SIDE = 7 };

INLINE floats load_floats(const float *source) {
    floats x;
    memcpy(&x, source, sizeof x);
    return x;
}

// Adds to one row of the kernel, (SIDE, channels), what a row of the output's gradient owes to a row of the input.
INLINE void correlate_rows(float *taps, const float *grad, const float *input, int64_t width, int64_t channels) {
    floats sums[SIDE], window[SIDE];
    for (int tap = 0; tap < SIDE; tap++) sums[tap] = load_floats(taps + tap * channels);
    for (int tap = 1; tap < SIDE; tap++) window[tap] = load_floats(input + (tap - 1) * channels);
#pragma GCC unroll 7
    for (int64_t x = 0; x < width; x++) {
        for (int tap = 1; tap < SIDE; tap++) window[tap - 1] = window[tap];
        window[SIDE - 1] = load_floats(input + (x + SIDE - 1) * channels);
        for (int tap = 0; tap < SIDE; tap++) sums[tap] += load_floats(grad + x * channels) * window[tap];
    }
    for (int tap = 0; tap < SIDE; tap++) memcpy(taps + tap * channels, sums + tap, sizeof(floats));
}

// Each thread calls this, and takes bands of rows. A band has sums of its own, so no thread's timing shows in them.
EXPORT TARGET void NAMED(correlate_depthwise)(DepthwiseJob *job) {
    int64_t channels = job->channels, width = job->width, height = job->height, task;
    int64_t input_row = (width + SIDE - 1) * channels;
    while ((task = take_task(&job->next_task)) < job->batch * job->bands) {
        int64_t image = task / job->bands, band = task % job->bands;
        const float *input = job->input + image * (height + SIDE - 1) * input_row;
        for (int64_t y = band * height / job->bands; y < (band + 1) * height / job->bands; y++)
            for (int64_t c = 0; c < channels; c += LANES)
                for (int row = 0; row < SIDE; row++)
                    correlate_rows(job->sums + (task * SIDE + row) * SIDE * channels + c,
                                   job->grad_output + (image * height + y) * width * channels + c,
                                   input + (y + row) * input_row + c, width, channels);
    }
}
