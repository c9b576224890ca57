// Multiplies a tile of rows by one group of a panel's weights, in registers.
#pragma once

#include "group_scales.h"
#include "narrow.h"
#ifdef HAS_NEON
#include "neon_group.h"
#endif

// Adds the products of `steps` words of a line, from word `first`.
INLINE void multiply_steps(int rows, Format format, Precision precision, Ints sums[][2], Tile *tile,
                           const Floats zeros[2], int first, int steps) {
    const int bits = weight_bits(format);
    const Ints *weights = tile->weights + first * line_vectors(format, precision) / LINE_WORDS;
    if (bits == 32 >> precision)
        multiply_tile(precision, rows, sums, weights, tile->words + first, LINE_WORDS, 1, steps,
                      &tile->ahead);
    else
        multiply_codes(precision, bits, rows, sums, weights, zeros, tile->words + first, steps,
                       &tile->ahead);
}

INLINE void multiply_line(int rows, Format format, Precision precision, Ints sums[][2], Tile *tile,
                          const Floats zeros[2]) {
#if NARROW_SUMS
    UNROLLED_FOR (int run = 0; precision == I8 && run < 2; run++) {
        Ints chains[LINEAR_ROWS][2];
        UNROLLED_FOR (int row = 0; row < rows; row++)
            chains[row][0] = chains[row][1] =
                splat_int(is_bounded(format) ? tile->scales[row].offsets[run] : 0);
        multiply_steps(rows, format, I8, chains, tile, zeros, run * NARROW_STEPS, NARROW_STEPS);
        UNROLLED_FOR (int row = 0; row < rows; row++)
            UNROLLED_FOR (int side = 0; side < 2; side++)
                sums[row][side] += widen_sums(chains[row][side]);
    }
    if (precision == I8) return;
#endif
    multiply_steps(rows, format, precision, sums, tile, zeros, 0, LINE_WORDS);
}

INLINE void sum_group(int rows, Format format, Precision precision, Ints sums[][2], Tile tile) {
#ifdef HAS_NEON
    if (precision == I8) return sum_group_on_neon(rows, format, sums, tile);
#endif
    UNROLLED_FOR (int row = 0; row < rows; row++)
        sums[row][0] = sums[row][1] =
            is_bounded(format) ? splat_int(0) : zero_offset(format, tile, row);
    ColumnScales columns = column_scales(format, precision, tile);
    do {
        multiply_line(rows, format, precision, sums, &tile, columns.zeros);
        tile.weights += line_vectors(format, precision);
        tile.words += tile.block_rows * LINE_WORDS;
    } while (!is_bounded(format) && --tile.lines);
}

INLINE void add_group(int rows, Format format, Precision precision, Tile tile) {
    Ints sums[LINEAR_ROWS][2];
    sum_group(rows, format, precision, sums, tile);
    ColumnScales columns = column_scales(format, precision, tile);
    UNROLLED_FOR (int row = 0; row < rows; row++)
        add_sums(format, precision, sums[row], columns, tile, row);
}
