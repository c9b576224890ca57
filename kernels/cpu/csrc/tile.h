// The inner loop of linear layers and of vision attention.
#pragma once

#include "vector.h"

enum {
    PANEL = 2 * LANES,      // columns
    PREFETCH_BYTES = 8192,  // how far ahead of a linear layer's multiplications
};

typedef int32_t Word;

// Memory to prefetch, a little on each step: a burst of prefetches would stall the multiplications.
typedef struct {
    const char *next;
    int64_t stride;
} Lookahead;

// Prefetches as much memory as `steps` steps down a panel consume.
INLINE void look_ahead(Lookahead *ahead, int steps) {
    UNROLLED_FOR (int i = 0; i < divide_up(steps * PANEL, LINE_WORDS); i++) {
        __builtin_prefetch(ahead->next);
        ahead->next += ahead->stride;
    }
}

INLINE Ints dot(Precision precision, Ints sums, Ints columns, Ints row) {
    switch (precision) {
    case I8: return dot_i8(sums, columns, row);
    case I16: return dot_i16(sums, columns, row);
    default: return dot_f32(sums, columns, row);
    }
}

// sums[row] += words[row * row_stride + step * step_stride] . panel[step], over all steps.
// Each sum sees the same operations in the same order, whatever the number of rows.
INLINE void multiply_tile(Precision precision, int rows, Ints sums[][2], const Ints *panel,
                          const Word *words, int64_t row_stride, int64_t step_stride, int64_t steps,
                          Lookahead *ahead) {
    // Unrolled, this loop makes GCC spill the sums.
    ROLLED_FOR (int64_t step = 0; step < steps; step++) {
        if (ahead) look_ahead(ahead, 1);
        Ints left = panel[2 * step], right = panel[2 * step + 1];
        UNROLLED_FOR (int row = 0; row < rows; row++) {
            Ints word = splat_int(words[row * row_stride + step * step_stride]);
            sums[row][0] = dot(precision, sums[row][0], left, word);
            sums[row][1] = dot(precision, sums[row][1], right, word);
        }
    }
}

INLINE Floats sum_as_floats(Precision precision, Ints sum) {
    return precision == F32 ? (Floats)sum : to_floats(sum);
}
