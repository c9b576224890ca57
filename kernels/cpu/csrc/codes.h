// Packing and unpacking of integer weights (codes): a checkpoint's own, and any that are narrower
// than the activations that they multiply.
//
// A word of codes is cut into slots as wide as an activation. Shifting it by one code at a time,
// and masking each slot, gives the operands for consecutive words of activations.
#pragma once

#include "panels.h"

// A group's scale, rounded to 16 significant bits, with its zero point in the low byte. That is
// exact for the 16-bit scales that checkpoints hold.
INLINE Word join_scale(float scale, uint8_t zero) {
    uint32_t bits;
    memcpy(&bits, &scale, sizeof bits);
    return (isnan(scale) ? 0x7FC00000 : (bits + 0x80) & ~0xFFu) | zero;
}

INLINE Floats scales_in(Ints joined) { return (Floats)(joined & ~0xFF); }
INLINE Floats zeros_in(Ints joined) { return to_floats(joined & 0xFF); }

INLINE Ints extract_codes(Precision precision, int bits, Ints words, int part) {
    typedef uint16_t Pairs __attribute__((vector_size(sizeof(Ints))));
    const uint16_t mask = (1 << bits) - 1;
    if (precision == I16) return (Ints)((Pairs)words >> part * bits & mask);
    return (Ints)((Bits)words >> part * bits & mask * (precision == I8 ? 0x01010101u : 1));
}

// `steps` words of activations times codes, which are widened once for all the rows. Only floats
// have their `zeros` subtracted here.
INLINE void multiply_codes(Precision precision, int bits, int rows, Ints sums[][2],
                           const Ints *weights, const Floats zeros[2], const Word *words, int steps,
                           Lookahead *ahead) {
    const int parts = (32 >> precision) / bits;
    ROLLED_FOR (int step = 0; step < steps; step += parts, weights += 2) {
        look_ahead(ahead, 1);
        UNROLLED_FOR (int part = 0; part < parts; part++) {
            Ints wide[2];
            UNROLLED_FOR (int side = 0; side < 2; side++) {
                wide[side] = extract_codes(precision, bits, weights[side], part);
                if (precision == F32) wide[side] = (Ints)(to_floats(wide[side]) - zeros[side]);
            }
            multiply_tile(precision, rows, sums, wide, words + step + part, LINE_WORDS, 1, 1, NULL);
        }
    }
}

// Where a word holds its i-th code.
INLINE int code_shift(Precision precision, int bits, int i) {
    const int slots = 1 << precision;
    return i % slots * (32 / slots) + i / slots * bits;
}

// The word for the next 32 / bits signed codes, offset to be unsigned.
INLINE Word join_codes(Precision precision, int bits, const int8_t *codes) {
    uint32_t word = 0;
    UNROLLED_FOR (int i = 0; i < 32 / bits; i++)
        word |= (uint32_t)(codes[i] & ((1 << bits) - 1)) << code_shift(precision, bits, i);
    return word ^ (bits == 4 ? 0x88888888 : 0x80808080);
}

INLINE void join_group(Precision precision, int bits, const int8_t *codes, int64_t count,
                       Word *group, int64_t column) {
    for (int64_t step = 0; step < count * bits / 32; step++)
        group[word_index(precision, step, column)] =
            join_codes(precision, bits, codes + step * 32 / bits);
}

// Writes signed codes down a column of one group of a panel.
static void store_codes(const Layer *layer, const int8_t *codes, Word *group, int64_t column) {
    int64_t count = layer->group;
    bool bytes = weight_bits(layer->format) == 8;
#define JOIN(precision) \
    (bytes ? join_group(precision, 8, codes, count, group, column) \
           : join_group(precision, 4, codes, count, group, column))
    switch (layer->precision) {
    case I8: JOIN(I8); break;
    case I16: JOIN(I16); break;
    default: JOIN(F32);
    }
#undef JOIN
}

static void pack_codes_panel(const void *job, int64_t panel, void *scratch) {
    const PackCodesArgs *args = job;
    const Layer *layer = &args->layer;
    int64_t groups = layer->depth / layer->group;
    int middle = middle_code(layer->format);
    for (int64_t column = 0; column < PANEL; column++) {
        int64_t row = source_row(layer, panel, column);
        if (row < 0) continue;  // the memory starts as zeros
        layer->scales[panel * PANEL + column] = 1;
        layer->bias[panel * PANEL + column] = args->bias ? args->bias[row] : 0;
        char *target = panel_of(layer, panel);
        for (int64_t at = row * groups; at < (row + 1) * groups; at++) {
            Word *words = (Word *)target, *trailer = words + group_words(layer);
            store_codes(layer, args->codes + at * layer->group, words, column);
            trailer[column] = join_scale(args->scales[at], middle + args->zeros[at]);
            target += group_bytes(layer);
        }
    }
}

static Status pack_codes(Pool *pool, const void *job) {
    const PackCodesArgs *args = job;
    pool_for(pool, args->layer.panels, pack_codes_panel, args);
    return OK;
}
