// Quantizes rows of floats to int8 or int16.
//
// One outlier would set the scale of its whole group, and round the rest away. So weights and
// activations both pass through the same Hadamard rotation, which spreads every outlier over
// HADAMARD_SIZE values and preserves their dot product.
#pragma once

#include "vector.h"

enum { HADAMARD_VECTORS = HADAMARD_SIZE / LANES };

typedef struct {
    float scale;
    union {                                // the correction for the weights' zero point
        int32_t offsets[1 + NARROW_SUMS];  // if all columns share it: what the sums start from
        float negated_sum;                 // if each column has its own
    };
} GroupScale;

// Sign flips before the transform, without which a constant row would become a single outlier.
// They are a bent function, so a constant row comes out with equal magnitudes.
// clang-format off
static const _Alignas(64) float HADAMARD_SIGNS[HADAMARD_SIZE] = {
    1, 1, 1,  1,  1,  1,  1,  1,  1, -1, 1,  -1, 1,  -1, 1,  -1,
    1, 1, -1, -1, 1,  1,  -1, -1, 1, -1, -1, 1,  1,  -1, -1, 1,
    1, 1, 1,  1,  -1, -1, -1, -1, 1, -1, 1,  -1, -1, 1,  -1, 1,
    1, 1, -1, -1, -1, -1, 1,  1,  1, -1, -1, 1,  -1, 1,  1,  -1,
};
// clang-format on

// The Hadamard transform of `count` values, padded with zeros to HADAMARD_SIZE. It is not
// normalised, so it multiplies dot products by HADAMARD_SIZE.
INLINE void hadamard(const float *x, int64_t count, Floats rotated[HADAMARD_VECTORS]) {
    UNROLLED_FOR (int i = 0; i < HADAMARD_VECTORS; i++) {
        Floats value =
            load_up_to(x + i * LANES, count - i * LANES) * load(HADAMARD_SIGNS + i * LANES);
        UNROLLED_FOR (int distance = 1; distance < LANES; distance *= 2) {
            Floats signs = blend((lane_numbers() & distance) == 0, splat(1), splat(-1));
            value = multiply_add(value, signs, swap_lanes(value, distance));
        }
        rotated[i] = value;
    }
    UNROLLED_FOR (int distance = 1; distance < HADAMARD_VECTORS; distance *= 2)
        UNROLLED_FOR (int i = 0; i < HADAMARD_VECTORS; i++)
            if (!(i & distance)) {
                Floats a = rotated[i], b = rotated[i + distance];
                rotated[i] = a + b;
                rotated[i + distance] = a - b;
            }
}

// Undoes `hadamard` on `width` values in place, except that they come out HADAMARD_SIZE times as
// large.
INLINE void unrotate(float *x, int64_t width) {
    for (float *span = x; span < x + width; span += HADAMARD_SIZE) {
        Floats values[HADAMARD_VECTORS];
        for (int i = 0; i < HADAMARD_SIZE; i++) span[i] *= HADAMARD_SIGNS[i];  // `hadamard` cancels
        hadamard(span, HADAMARD_SIZE, values);
        UNROLLED_FOR (int i = 0; i < HADAMARD_VECTORS; i++)
            store(span + i * LANES, values[i] * load(HADAMARD_SIGNS + i * LANES));
    }
}

// Rotates `count` values, padded with zeros to `width`, into `rotated`, which may be x. Returns the
// largest magnitude, which is not finite if any value is not.
INLINE float hadamard_span(const float *x, int64_t count, int64_t width, float *rotated) {
    Floats amax = splat(MIN_AMAX);
    for (int64_t start = 0; start < width; start += HADAMARD_SIZE) {
        Floats values[HADAMARD_VECTORS];
        hadamard(x + start, count - start, values);
        UNROLLED_FOR (int i = 0; i < HADAMARD_VECTORS; i++) {
            store(rotated + start + i * LANES, values[i]);
            amax = update_amax(amax, values[i]);
        }
    }
    return reduce_amax(amax);
}

// Writes `width` activations as int8 or int16, one cache line in every `line_stride` bytes. `zero`
// is the weights' zero point, or 0 if each column has its own.
INLINE GroupScale quantize_group(Precision precision, int zero, const float *x, int64_t width,
                                 float amax, char *lines, int64_t line_stride) {
    typedef int16_t Narrow __attribute__((vector_size(2 * LANES)));
    const int per_line = precision == I8 ? LINE_BYTES : LINE_BYTES / 2;
    const float limit = precision == I8 ? 127 : 4095;
    float inverse = limit / amax;
    Bits sum = {0};
    for (int64_t start = 0; start < width; start += per_line, lines += line_stride)
        UNROLLED_FOR (int i = 0; i < per_line; i += LANES) {
            Ints quants = nearest(load(x + start + i) * inverse);
            if (precision == I8) store_bytes(lines + i, quants);
            else *(Narrow *)(lines + 2 * i) = __builtin_convertvector(quants, Narrow);
            sum += (Bits)quants;
        }
    float scale = amax * (1 / limit);
    int32_t total = sum_of_ints((Ints)sum);
    return zero ? (GroupScale){scale, .offsets = {-zero * total}}
                : (GroupScale){scale, .negated_sum = -total};
}
