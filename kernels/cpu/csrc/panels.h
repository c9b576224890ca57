// The memory layout of a linear layer's packed weights.
#pragma once

#include "tile.h"

INLINE bool has_codes(Format format) { return format == CODES_8 || format == CODES_4; }

INLINE int weight_bits(Format format) { return format == FLOATS ? 32 : format == CODES_4 ? 4 : 8; }

INLINE int64_t group_words(const Layer *layer) {
    return PANEL * layer->group * weight_bits(layer->format) / 32;
}

// The size of the scales that follow a group's words.
INLINE int64_t trailer_bytes(Format format) {
    return PANEL * (has_codes(format) ? sizeof(Word) : format == ROTATED ? sizeof(uint16_t) : 0);
}

INLINE int64_t group_bytes(const Layer *layer) {
    return group_words(layer) * sizeof(Word) + trailer_bytes(layer->format);
}

INLINE int64_t outlier_bytes(const Layer *layer) {
    return layer->outliers ? PANEL * OUTLIERS * sizeof(uint16_t) : 0;
}

INLINE char *panel_of(const Layer *layer, int64_t panel) {
    int64_t groups = layer->depth / layer->group;
    return layer->groups + panel * (outlier_bytes(layer) + groups * group_bytes(layer));
}

// The row of the stored matrix that fills a column, or -1 for padding.
static int64_t source_row(const Layer *layer, int64_t panel, int64_t column) {
    int64_t output = layer->gated ? panel * LANES + column % LANES : panel * PANEL + column;
    if (output >= layer->outputs) return -1;
    return layer->gated && column >= LANES ? layer->outputs + output : output;
}
