// Outlier channels: the few inputs of a ROTATED layer that are not quantized.
//
// Their weights start each panel, as [pair of inputs][column] in bfloat16, and their activations
// are one cache line of floats for each row.
#pragma once

#include "panels.h"

// Moves a row's outliers to `taken`, and leaves zeros. What is not finite becomes NaN, as it does
// in the other inputs.
INLINE void take_outliers(const Layer *layer, float *row, float taken[OUTLIERS]) {
    for (int i = 0; i < OUTLIERS; i++) {
        float *value = row + layer->outliers[i];
        taken[i] = isfinite(*value) ? *value : NAN;
        *value = 0;
    }
}

static void store_outliers(const float taken[OUTLIERS], float scale, Word *column) {
    for (int i = 0; i < OUTLIERS; i += 2, column += PANEL) {
        union {
            float values[2];
            uint32_t bits[2];
        } pair = {{taken[i] / scale, taken[i + 1] / scale}};
        *column = (pair.bits[0] + 0x8000) >> 16 | ((pair.bits[1] + 0x8000) & 0xFFFF0000);
    }
}

// Writes a column's outliers, still divided by its scale, to their places in a row.
static void restore_outliers(const Layer *layer, const Word *column, float *row) {
    for (int i = 0; i < OUTLIERS; i++) {
        uint32_t pair = column[i / 2 * PANEL];
        ((Word *)row)[layer->outliers[i]] = i % 2 ? pair & 0xFFFF0000 : pair << 16;
    }
}

INLINE void multiply_outlier_rows(int rows, const Bits *weights, const Word *words,
                                  Floats totals[][2]) {
    Ints sums[LINEAR_ROWS][2] = {0};
    ROLLED_FOR (int step = 0; step < OUTLIERS; step += 2)
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            Bits left = weights[step], right = weights[step + 1];
            Ints wide[] = {(Ints)(odd ? left & 0xFFFF0000 : left << 16),
                           (Ints)(odd ? right & 0xFFFF0000 : right << 16)};
            multiply_tile(F32, rows, sums, wide, words + step + odd, OUTLIERS, 1, 1, NULL);
        }
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int side = 0; side < 2; side++) totals[row][side] = (Floats)sums[row][side];
}

// Initialises each row's totals with the outliers' products.
static void multiply_outliers(const char *panel, const float *taken, int64_t rows,
                              Floats totals[][2]) {
    for (int64_t row = 0; row < rows; row += LINEAR_ROWS)
        WITH_CONSTANT_ROWS(min(LINEAR_ROWS, rows - row), LINEAR_ROWS, multiply_outlier_rows,
                           (const Bits *)panel, (const Word *)taken + row * OUTLIERS, totals + row)
}
