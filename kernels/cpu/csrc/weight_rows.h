// Reads rows of a packed layer back as floats, so that a tied LM head is the embedding table too.
#pragma once

#include "codes.h"
#include "outliers.h"
#include "quantize.h"

// One group of a column, in units of the row's scale.
static void read_group(const Layer *layer, const char *group, int64_t column, float *values) {
    const Word *words = (const Word *)group;
    if (layer->format == FLOATS) {
        for (int64_t i = 0; i < layer->group; i++) ((Word *)values)[i] = words[i * PANEL + column];
        return;
    }
    const uint16_t *trailer = (const uint16_t *)(words + group_words(layer));
    float scale = from_half(trailer[column]);
    int bits = weight_bits(layer->format), per_word = 32 / bits,
        middle = middle_code(layer->format);
    for (int64_t i = 0; i < layer->group; i++) {
        uint32_t word = words[word_index(I8, i / per_word, column)];
        int code = word >> code_shift(I8, bits, i % per_word) & ((1 << bits) - 1);
        values[i] = (code - middle) * scale;
    }
    unrotate(values, layer->group);
}

static void weight_row_task(const void *job, int64_t index, void *scratch) {
    const WeightRowsArgs *args = job;
    const Layer *layer = &args->layer;
    int64_t row = args->ids[index], column = row % PANEL;
    const char *panel = panel_of(layer, row / PANEL), *group = panel + outlier_bytes(layer);
    float *values = scratch, *y = args->y + index * layer->inputs;
    for (int64_t start = 0; start < layer->depth; start += layer->group) {
        read_group(layer, group, column, values + start);
        group += group_bytes(layer);
    }
    if (layer->outliers) restore_outliers(layer, (const uint16_t *)panel + column, values);
    for (int64_t i = 0; i < layer->inputs; i++) y[i] = values[i] * layer->scales[row];
}

static Status weight_rows(Pool *pool, const void *job) {
    const WeightRowsArgs *args = job;
    for (int64_t i = 0; i < args->count; i++)
        if (args->ids[i] < 0 || args->ids[i] >= args->layer.outputs) return BAD_INDEX;
    if (!pool_reserve(pool, 0, args->layer.depth * sizeof(float))) return OUT_OF_MEMORY;
    pool_for(pool, args->count, weight_row_task, args);
    return OK;
}
