// RMS and layer normalisation.
#pragma once

#include "vector.h"

enum { NORMALIZE_TOKENS = 16 };  // for each task

static void normalize_row(const Norm *norm, const float *x, float *y, int64_t width) {
    const float *weight = norm->weight, *bias = norm->bias;
    float mean = 0;
    if (norm->kind == LAYER_NORM) {
        Floats sum = {0};
        for (int64_t i = 0; i < width; i += LANES) sum += load_up_to(x + i, width - i);
        mean = sum_of(sum) / width;
    }
    Floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        Floats centred = load_up_to(x + i, width - i) - mean;
        if (width - i < LANES)
            centred = blend(lane_numbers() < (int32_t)(width - i), centred, splat(0));
        squares = multiply_add(centred, centred, squares);
    }
    float scale = 1 / sqrtf(sum_of(squares) / width + (float)norm->eps);
    for (int64_t i = 0; i < width; i += LANES) {
        int64_t rest = width - i;
        Floats value = (load_up_to(x + i, rest) - mean) * scale * load_up_to(weight + i, rest);
        store_up_to(y + i, bias ? value + load_up_to(bias + i, rest) : value, rest);
    }
}

static void normalize_task(const void *job, int64_t index, void *scratch) {
    const NormalizeArgs *args = job;
    int64_t start = index * NORMALIZE_TOKENS, stop = min(start + NORMALIZE_TOKENS, args->tokens);
    for (int64_t token = start; token < stop; token++)
        for (int64_t head = 0; head < args->heads; head++) {
            float *y = args->y + (token * args->heads + head) * args->width;
            float *row = args->add_to_y ? scratch : y;
            normalize_row(&args->norm, head_of(args->x, token, head), row, args->width);
            for (int64_t i = 0; args->add_to_y && i < args->width; i += LANES) {
                int64_t rest = args->width - i;
                store_up_to(y + i, load_up_to(y + i, rest) + load_up_to(row + i, rest), rest);
            }
        }
}

static Status normalize(Pool *pool, const void *job) {
    const NormalizeArgs *args = job;
    if (args->add_to_y && !pool_reserve(pool, 1, args->width * sizeof(float))) return OUT_OF_MEMORY;
    pool_for(pool, divide_up(args->tokens, NORMALIZE_TOKENS), normalize_task, args);
    return OK;
}
