// Exact byte products without VNNI, at one multiply and one add for each vector.
//
// AVX2 multiplies bytes in pairs, into int16. Widening those sums to int32 takes a second multiply,
// so it is put off for a *run* of NARROW_STEPS steps, in which each int16 collects a *chain* of 16
// products. The additions may wrap, as long as the chain's true sum fits in the end. For 4-bit
// weights it always does. For 8-bit ones, both sides are quantized so that the Euclidean length of
// each chain is bounded, and by Cauchy-Schwarz so is its sum. After the rotation, chains have
// similar lengths, so this costs a third of a bit.
#pragma once

#include "panels.h"
#include "quantize.h"

enum {
    NARROW_STEPS = LINE_WORDS / 2,
    // Their product fits int16. Activations get less, since their pairs are bounded too.
    MAX_WEIGHT_LENGTH = 186,
    MAX_ACTIVATION_LENGTH = 176,
};

// Whether both sides must be bounded. A group is then one line, which is two runs.
INLINE bool is_bounded(Format format) { return NARROW_SUMS && format == ROTATED_8; }

#if NARROW_SUMS
_Static_assert(LANES == 8, "a run is four vectors of floats");

// Lanes 0, 1, 4 and 5 belong to a run's first chain, and the others to its second.
INLINE Floats sum_by_chain(Floats x) {
    x += swap_lanes(x, 1);
    return x + swap_lanes(x, 4);
}

// Raises a line's `amax`, the magnitude that quantizes to 127, until the bounds hold once rounded.
// The multiply saturates on a pair of products, so a pair of activations may sum to at most 128.
INLINE float bounded_amax(const float *x, float amax, bool activations) {
    // Rounding moves 16 values by a length of at most 2. The rest is for the scale's own rounding.
    const float length = (activations ? MAX_ACTIVATION_LENGTH : MAX_WEIGHT_LENGTH) - 2.25f;
    Floats top = splat(amax), longest = {0};
    UNROLLED_FOR (int run = 0; run < 2; run++) {
        Floats squares = splat(MIN_AMAX);  // which covers any that underflow
        UNROLLED_FOR (int i = 4 * run; i < 4 * run + 4; i++) {
            Floats value = load(x + i * LANES);
            squares = multiply_add(value, value, squares);
            if (activations) top = update_amax(top, value + swap_lanes(value, 1));
        }
        longest = update_amax(longest, sum_by_chain(squares));
    }
    return reduce_amax(update_amax(top, splat(sqrtf(reduce_amax(longest)) * (127 / length))));
}

// quantize_group for one line. Each chain gets its own correction, which may wrap too.
INLINE GroupScale quantize_bounded(const float *x, float amax, char *line) {
    GroupScale result = {amax * (1.0f / 127)};
    float inverse = 127 / amax;
    UNROLLED_FOR (int run = 0; run < 2; run++) {
        Ints sum = {0};
        UNROLLED_FOR (int i = 4 * run * LANES; i < (4 * run + 4) * LANES; i += LANES) {
            Ints quants = nearest(load(x + i) * inverse);
            store_bytes(line + i, quants);
            sum += quants;
        }
        Bits offsets = (Bits)nearest(sum_by_chain(to_floats(sum)) * (float)-middle_code(ROTATED_8));
        result.offsets[run] = (offsets[0] & 0xFFFF) | offsets[2] << 16;
    }
    return result;
}
#endif
