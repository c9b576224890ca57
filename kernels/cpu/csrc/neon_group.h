// The int8 sums of a group on Arm. A broadcast from memory would take a vector unit there, so each
// row's activations are loaded a *quad* of four words at a time.
#pragma once

#include "group_scales.h"

enum { QUAD = 4 };

// The weights for a quad, as unsigned bytes. Returns those after them.
INLINE const Ints *load_quad(Format format, const Ints *weights, Ints bytes[2 * QUAD],
                             Lookahead *ahead) {
    const int count = QUAD * weight_bits(format) / 4;
#ifdef HAS_I8MM
    const int run = 4;  // vectors that take the same activations
#else
    const int run = 2;
#endif
    look_ahead(ahead, count / 2);
    UNROLLED_FOR (int i = 0; i < 2 * QUAD; i++)
        bytes[i] = weight_bits(format) == 8
                       ? weights[i]
                       : extract_codes(I8, 4, weights[i / (2 * run) * run + i % run], i / run % 2);
    return weights + count;
}

#ifdef HAS_I8MM
// Two words of each of two rows. Low nibbles go with the even words, and high ones with the odd.
INLINE Ints pair_rows(Format format, Ints a, Ints b, int half) {
    if (weight_bits(format) == 4) return half ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b);
    int64x2_t first = (int64x2_t)a, second = (int64x2_t)b;
    return (Ints)(half ? vzip2q_s64(first, second) : vzip1q_s64(first, second));
}

// An instruction multiplies two columns by two rows. An odd row is paired with itself.
INLINE void sum_group_on_neon(int rows, Format format, Ints sums[][2], Tile tile) {
    Ints squares[LINEAR_ROWS / 2][PANEL / 2] = {0};  // each [column][row]
    const Ints *weights = tile.weights;
    for (int64_t line = 0; line < tile.lines; line++, tile.words += tile.block_rows * LINE_WORDS)
        ROLLED_FOR (int step = 0; step < LINE_WORDS; step += QUAD) {
            Ints bytes[2 * QUAD];
            weights = load_quad(format, weights, bytes, &tile.ahead);
            UNROLLED_FOR (int row = 0; row < rows; row += 2) {
                Ints a = vld1q_s32(tile.words + row * LINE_WORDS + step);
                Ints b = vld1q_s32(tile.words + min(row + 1, rows - 1) * LINE_WORDS + step);
                UNROLLED_FOR (int i = 0; i < 2 * QUAD; i++) {
                    Ints *square = &squares[row / 2][i % (PANEL / 2)];
                    *square = dot_i8(*square, bytes[i], pair_rows(format, a, b, i / (PANEL / 2)));
                }
            }
        }
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int side = 0; side < 2; side++) {
            Ints low = squares[row / 2][2 * side], high = squares[row / 2][2 * side + 1];
            Ints sum = row % 2 ? vuzp2q_s32(low, high) : vuzp1q_s32(low, high);
            sums[row][side] = sum + zero_offset(format, tile, row);
        }
}
#else
INLINE Ints dot_by_lane(Ints sums, Ints weights, Ints quad, int lane) {
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)quad;
    switch (lane) {  // which must be a literal
    case 0: return vdotq_laneq_s32(sums, a, b, 0);
    case 1: return vdotq_laneq_s32(sums, a, b, 1);
    case 2: return vdotq_laneq_s32(sums, a, b, 2);
    default: return vdotq_laneq_s32(sums, a, b, 3);
    }
}

// 8-bit weights are made signed by taking away 128. Rotated ones then need no offset, and a
// checkpoint's codes need it added back.
INLINE void sum_group_on_neon(int rows, Format format, Ints sums[][2], Tile tile) {
    const int32_t sign_bits = weight_bits(format) == 8 ? 0x80808080 : 0;
    UNROLLED_FOR (int row = 0; row < rows; row++)
        sums[row][0] = sums[row][1] = !sign_bits ? zero_offset(format, tile, row)
                                      : has_codes(format)
                                          ? nearest(splat(tile.scales[row].negated_sum) * -128)
                                          : splat_int(0);
    const Ints *weights = tile.weights;
    for (int64_t line = 0; line < tile.lines; line++, tile.words += tile.block_rows * LINE_WORDS)
        ROLLED_FOR (int step = 0; step < LINE_WORDS; step += QUAD) {
            Ints bytes[2 * QUAD];
            weights = load_quad(format, weights, bytes, &tile.ahead);
            UNROLLED_FOR (int row = 0; row < rows; row++) {
                Ints quad = vld1q_s32(tile.words + row * LINE_WORDS + step);
                UNROLLED_FOR (int i = 0; i < 2 * QUAD; i++)
                    sums[row][i % 2] =
                        dot_by_lane(sums[row][i % 2], bytes[i] ^ sign_bits, quad, i / 2);
            }
        }
}
#endif
