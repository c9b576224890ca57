// Copies a checkpoint's float weights into panels.
#pragma once

#include "codes.h"
#include "outliers.h"
#include "quantize.h"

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

// Rotates a row and quantizes it to int8 in place. Returns the row's scale, which also covers a
// weight of `min_row_amax`, and writes each group's scale as a float16 fraction of it.
static float quantize_weights(const Layer *layer, float *values, float min_row_amax, float *amaxes,
                              uint16_t *group_scales) {
    int64_t width = layer->group, groups = layer->depth / width;
    Floats top = splat(min_row_amax);
    for (int64_t group = 0; group < groups; group++) {
        float *span = values + group * width;
        amaxes[group] = hadamard_span(span, width, width, span, false);
        top = update_amax(top, splat(amaxes[group]));
    }
    for (int64_t group = 0; group < groups; group++) {
        // Rounding moves a normal float16 by under 1 / 254, so the maximum still rounds to 127.
        uint16_t halves[LANES];
        store_halves(halves, maximum(splat(0x1p-14f), amaxes[group] / top));
        group_scales[group] = halves[0];
        Floats inverse = 127 / (load_halves(halves) * top);
        for (int64_t i = group * width; i < (group + 1) * width; i += LANES)
            store_bytes((char *)values + i, nearest(load(values + i) * inverse));
    }
    return top[0] / (127 * HADAMARD_SIZE);
}

static void pack_panel(const void *job, int64_t panel, void *scratch) {
    const PackArgs *args = job;
    const Layer *layer = &args->layer;
    int64_t groups = layer->depth / layer->group, steps = group_words(layer) / PANEL;
    float *values = scratch, *amaxes = values + layer->depth;
    uint16_t *group_scales = (uint16_t *)(amaxes + groups);
    bool quantized = layer->format == ROTATED;
    for (int64_t column = 0; column < PANEL; column++) {
        int64_t row = source_row(layer, panel, column), at = panel * PANEL + column;
        memset(values, 0, layer->depth * sizeof(float));
        if (row >= 0) read_row(&args->weight, row, values);
        float taken[OUTLIERS] = {0};
        if (layer->outliers) take_outliers(layer, values, taken);
        float min_row_amax = amax_of(taken, OUTLIERS);
        layer->scales[at] =
            quantized ? quantize_weights(layer, values, min_row_amax, amaxes, group_scales) : 1;
        layer->bias[at] = row >= 0 && args->bias ? args->bias[row] : 0;
        char *target = panel_of(layer, panel);
        if (layer->outliers) store_outliers(taken, layer->scales[at], (Word *)target + column);
        target += outlier_bytes(layer);
        for (int64_t group = 0; group < groups; group++, target += group_bytes(layer)) {
            Word *words = (Word *)target;
            if (quantized) {
                store_codes(layer, (int8_t *)values + group * layer->group, words + column);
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
