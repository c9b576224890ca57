// The memory layout of a linear layer's packed weights.
#pragma once

#include "tile.h"

INLINE bool has_codes(Format format) { return format == CODES_8 || format == CODES_4; }

INLINE bool is_rotated(Format format) { return format == ROTATED_8 || format == ROTATED_4; }

INLINE int weight_bits(Format format) {
    return format == FLOATS ? 32 : format == ROTATED_4 || format == CODES_4 ? 4 : 8;
}

// What is added to signed codes, which are stored unsigned.
INLINE int middle_code(Format format) { return weight_bits(format) == 4 ? 8 : 128; }

// Where a group holds a column's word for one step down the panel.
INLINE int64_t word_index(Precision precision, int64_t step, int64_t column) {
#ifdef HAS_I8MM  // whose operands are two words of each of two columns
    if (precision == I8) return step / 2 * 2 * PANEL + 2 * column + step % 2;
#endif
    return step * PANEL + column;
}

INLINE int64_t group_words(const Layer *layer) {
    return PANEL * layer->group * weight_bits(layer->format) / 32;
}

// The size of the scales that follow a group's words.
INLINE int64_t trailer_bytes(Format format) {
    return PANEL * (has_codes(format) ? sizeof(Word) : is_rotated(format) ? sizeof(uint16_t) : 0);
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
