// Copies a checkpoint's float weights into panels.
#pragma once

#include "codes.h"
#include "narrow.h"
#include "outliers.h"

static void read_row(const Matrix *weight, int64_t row, float *values) {
    int64_t inputs = weight->inputs;
    if (weight->type == FLOAT32) {
        memcpy(values, (const float *)weight->data + row * inputs, inputs * sizeof(float));
        return;
    }
    const uint16_t *source = (const uint16_t *)weight->data + row * inputs;
    if (weight->type == BFLOAT16) {
        for (int64_t i = 0; i < inputs; i++) ((Word *)values)[i] = (uint32_t)source[i] << 16;
        return;
    }
    int64_t whole = inputs / LANES * LANES;
    for (int64_t i = 0; i < whole; i += LANES) store(values + i, load_halves(source + i));
    uint16_t tail[LANES] = {0};
    memcpy(tail, source + whole, (inputs - whole) * sizeof *tail);
    store_up_to(values + whole, load_halves(tail), inputs - whole);
}

static void column_stats_task(const void *job, int64_t part, void *scratch) {
    const ColumnStatsArgs *args = job;
    int64_t depth = args->depth, rows = args->weight.rows;
    float *values = scratch, *squares = args->stats + part * 3 * depth;
    float *amaxes = squares + depth, *fourths = amaxes + depth;
    memset(values, 0, depth * sizeof(float));
    for (int64_t row = rows * part / STATS_PARTS; row < rows * (part + 1) / STATS_PARTS; row++) {
        read_row(&args->weight, row, values);
        Floats total = splat(MIN_AMAX);
        for (int64_t i = 0; i < depth; i += LANES) total += load(values + i) * load(values + i);
        float inverse = 1 / sum_of(total);
        for (int64_t i = 0; i < depth; i += LANES) {
            Floats square = load(values + i) * load(values + i), share = square * inverse;
            store(squares + i, load(squares + i) + square);
            store(amaxes + i, maximum(load(amaxes + i), square));
            store(fourths + i, multiply_add(share, share, load(fourths + i)));
        }
    }
}

static Status column_stats(Pool *pool, const void *job) {
    const ColumnStatsArgs *args = job;
    if (!pool_reserve(pool, 0, args->depth * sizeof(float))) return OUT_OF_MEMORY;
    pool_for(pool, STATS_PARTS, column_stats_task, args);
    return OK;
}

INLINE Ints nearest_code(Format format, Floats x) {
    return nearest(format == ROTATED_4 ? minimum(splat(7), maximum(splat(-8), x)) : x);
}

// The step between 4-bit codes that gives a group the least squared error, of a few that clip its
// extreme more and more. It may be negative, so that the extreme falls on the side that has -8.
static float best_4_bit_step(const float *x, int64_t width, float amax) {
    Floats lowest = {0};
    for (int64_t i = 0; i < width; i += LANES) lowest = maximum(lowest, -load(x + i));
    float sign = maximum_of(lowest) == amax ? 1 : -1, best = amax / 8, best_gain = 0;
    for (float extreme = 7.6f; extreme < 10.5f; extreme += 0.4f) {
        Floats products = {0}, squares = {0}, inverse = splat(sign * extreme / amax);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats value = load(x + i), code = to_floats(nearest_code(ROTATED_4, value * inverse));
            products = multiply_add(value, code, products);
            squares = multiply_add(code, code, squares);
        }
        float product = sum_of(products), step = product / sum_of(squares);  // least squares
        if (step * product > best_gain) best = step, best_gain = step * product;
    }
    return best;
}

// Likewise for 8 bits, where nothing may be clipped: of the shortest step and a few that are a
// little longer, the one on whose multiples the values happen to fall best.
static float best_8_bit_step(const float *x, int64_t width, float amax) {
    float best = amax / 127, least = INFINITY;
    for (float extreme = 127; extreme > 125; extreme -= 0.5f) {
        Floats squares = {0}, inverse = splat(extreme / amax);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats value = load(x + i) * inverse, error = value - to_floats(nearest(value));
            squares = multiply_add(error, error, squares);
        }
        float error = sum_of(squares) / (extreme * extreme);
        if (error < least) best = amax / extreme, least = error;
    }
    return best;
}

// Rotates a group in place, and returns the step between its codes.
static float rotate_group(const Layer *layer, float *x) {
    float amax = hadamard_span(x, layer->group, layer->group, x);
#if NARROW_SUMS
    if (is_bounded(layer->format)) amax = bounded_amax(x, amax, false);
#endif
    return (layer->format == ROTATED_4 ? best_4_bit_step : best_8_bit_step)(x, layer->group, amax);
}

// Rotates a row and quantizes it in place, to a byte for each code. Returns the row's scale, which
// also covers a weight of `min_row_amax`, and writes each group's as a float16 fraction of it.
static float quantize_weights(const Layer *layer, float *values, float min_row_amax, float *steps,
                              uint16_t *group_scales) {
    int64_t width = layer->group, groups = layer->depth / width;
    Floats top = splat(min_row_amax / 127);
    for (int64_t group = 0; group < groups; group++) {
        steps[group] = rotate_group(layer, values + group * width);
        top = update_amax(top, splat(steps[group]));
    }
    for (int64_t group = 0; group < groups; group++) {
        // Rounding moves a normal float16 by under 1 / 254, so the maximum still rounds to 127.
        float share = steps[group] / top[0];
        group_scales[group] = to_half(fabsf(share) < 0x1p-14f ? 0x1p-14f : share);
        float inverse = 1 / (from_half(group_scales[group]) * top[0]);
        for (int64_t i = group * width; i < (group + 1) * width; i += LANES)
            store_bytes((char *)values + i,
                        nearest_code(layer->format, load(values + i) * inverse));
    }
    return top[0] / HADAMARD_SIZE;
}

static void pack_panel(const void *job, int64_t panel, void *scratch) {
    const PackArgs *args = job;
    const Layer *layer = &args->layer;
    int64_t groups = layer->depth / layer->group, steps = group_words(layer) / PANEL;
    float *values = scratch, *spare = values + layer->depth;
    uint16_t *group_scales = (uint16_t *)(spare + groups);
    bool quantized = is_rotated(layer->format);
    for (int64_t column = 0; column < PANEL; column++) {
        int64_t row = source_row(layer, panel, column), at = panel * PANEL + column;
        memset(values, 0, layer->depth * sizeof(float));
        if (row >= 0) read_row(&args->weight, row, values);
        float taken[OUTLIERS] = {0};
        if (layer->outliers) take_outliers(layer, values, taken);
        float min_row_amax = amax_of(taken, OUTLIERS);
        layer->scales[at] =
            quantized ? quantize_weights(layer, values, min_row_amax, spare, group_scales) : 1;
        layer->bias[at] = row >= 0 && args->bias ? args->bias[row] : 0;
        char *target = panel_of(layer, panel);
        if (layer->outliers) store_outliers(taken, layer->scales[at], (uint16_t *)target + column);
        target += outlier_bytes(layer);
        for (int64_t group = 0; group < groups; group++, target += group_bytes(layer)) {
            Word *words = (Word *)target;
            if (quantized) {
                store_codes(layer, (int8_t *)values + group * layer->group, words, column);
                ((uint16_t *)(words + steps * PANEL))[column] = group_scales[group];
                continue;
            }
            for (int64_t step = 0; step < steps; step++)
                words[step * PANEL + column] = ((Word *)values)[group * steps + step];
        }
    }
}

static Status pack(Pool *pool, const void *job) {
    const PackArgs *args = job;
    if (!pool_reserve(pool, 0, 2 * args->layer.depth * sizeof(float))) return OUT_OF_MEMORY;
    pool_for(pool, args->layer.panels, pack_panel, args);
    return OK;
}
