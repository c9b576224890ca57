// A group of inputs as a tile of rows sees it, and the scaling of its integer sums.
#pragma once

#include "codes.h"
#include "quantize.h"

// What a tile of rows needs to add one group of inputs to its totals.
typedef struct {
    const Ints *weights;
    const Word *words;         // [line][row in block][LINE_WORDS]
    const GroupScale *scales;  // [row in block]
    Floats (*totals)[2];
    Lookahead ahead;  // this tile's share of a later group's weights
    int64_t lines, block_rows;
} Tile;

typedef struct {
    Floats scales[2], zeros[2];
} ColumnScales;

INLINE void next_group(Tile *tile, int64_t group_bytes) {
    tile->weights = (const Ints *)((const char *)tile->weights + group_bytes);
    tile->words += tile->lines * tile->block_rows * LINE_WORDS;
    tile->scales += tile->block_rows;
}

INLINE Tile from_row(Tile tile, int64_t row) {
    tile.words += row * LINE_WORDS, tile.scales += row, tile.totals += row;
    return tile;
}

// The vectors of weights that one line of activations multiplies.
INLINE int line_vectors(Format format, Precision precision) {
    return 2 * LINE_WORDS * weight_bits(format) / (32 >> precision);
}

// From the trailer that follows the group's weights.
INLINE ColumnScales column_scales(Format format, Precision precision, Tile tile) {
    const Ints *trailer = tile.weights + tile.lines * line_vectors(format, precision);
    ColumnScales columns;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        columns.scales[side] = is_rotated(format)
                                   ? load_halves((const uint16_t *)trailer + side * LANES)
                               : has_codes(format) ? scales_in(trailer[side])
                                                   : splat(1);
        columns.zeros[side] = has_codes(format) ? zeros_in(trailer[side]) : splat(0);
    }
    return columns;
}

// What a row's sums must start from, to make up for the zero point of rotated weights.
INLINE Ints zero_offset(Format format, Tile tile, int64_t row) {
    return splat_int(is_rotated(format) ? tile.scales[row].offsets[0] : 0);
}

// Scales a row's sums over the group, and adds them to its totals.
INLINE void add_sums(Format format, Precision precision, const Ints sums[2], ColumnScales columns,
                     Tile tile, int64_t row) {
    GroupScale input = precision == F32 ? (GroupScale){.scale = 1} : tile.scales[row];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        Floats sum = sum_as_floats(precision, sums[side]), *total = &tile.totals[row][side];
        if (has_codes(format) && precision != F32)
            sum = multiply_add(columns.zeros[side], splat(input.negated_sum), sum);
        *total = multiply_add(sum, input.scale * columns.scales[side], *total);
    }
}
