// Outlier channels: the few inputs of a rotated layer that are not quantized.
//
// Their weights start each panel, as [input][column] in float16, in units of the column's scale.
// Their activations are one cache line of floats for each row.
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

static void store_outliers(const float taken[OUTLIERS], float scale, uint16_t *column) {
    for (int i = 0; i < OUTLIERS; i++) column[i * PANEL] = to_half(taken[i] / scale);
}

// Writes a column's outliers, still divided by its scale, to their places in a row.
static void restore_outliers(const Layer *layer, const uint16_t *column, float *row) {
    for (int i = 0; i < OUTLIERS; i++) row[layer->outliers[i]] = from_half(column[i * PANEL]);
}

INLINE void multiply_outlier_rows(int rows, const uint16_t *weights, const Word *words,
                                  Floats totals[][2]) {
    Ints sums[LINEAR_ROWS][2] = {0};
    ROLLED_FOR (int step = 0; step < OUTLIERS; step++, weights += PANEL) {
        Ints wide[] = {(Ints)load_halves(weights), (Ints)load_halves(weights + LANES)};
        multiply_tile(F32, rows, sums, wide, words + step, OUTLIERS, 1, 1, NULL);
    }
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int side = 0; side < 2; side++) totals[row][side] = (Floats)sums[row][side];
}

// Initialises each row's totals with the outliers' products.
static void multiply_outliers(const char *panel, const float *taken, int64_t rows,
                              Floats totals[][2]) {
    for (int64_t row = 0; row < rows; row += LINEAR_ROWS)
        WITH_CONSTANT_ROWS(min(LINEAR_ROWS, rows - row), LINEAR_ROWS, multiply_outlier_rows,
                           (const uint16_t *)panel, (const Word *)taken + row * OUTLIERS,
                           totals + row)
}
