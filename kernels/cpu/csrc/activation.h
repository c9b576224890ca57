// The exponential, and the activations built on it. All propagate NaN.
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504f

// 2^x to about one unit in the last place. Exactly 0 from -127 down.
INLINE Floats power_of_two(Floats x) {
    x = minimum(splat(127), maximum(splat(-127), x));
    Floats shifted = x + (0x1.8p23f + 127);  // its low bits are the biased exponent
    Floats rest = x - (shifted - (0x1.8p23f + 127));
    static const float taylor[] = {1.5403530e-4f,
                                   1.3333558e-3f,
                                   9.6181291e-3f,
                                   5.5504109e-2f,
                                   2.4022651e-1f,
                                   6.9314718e-1f,
                                   1};
    Floats y = splat(taylor[0]);
    UNROLLED_FOR (int i = 1; i < 7; i++) y = multiply_add(y, rest, splat(taylor[i]));
    return y * (Floats)((Bits)shifted << 23);
}

// Abramowitz and Stegun's formula 7.1.26 for erfc, good to 1.5e-7.
INLINE Floats gelu(Floats x) {
    static const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                                  0.254829592f};
    Floats t = 1 / multiply_add(absolute(x), splat(0.3275911f * 0.70710678f), splat(1));
    Floats series = splat(terms[0]);
    UNROLLED_FOR (int i = 1; i < 5; i++) series = multiply_add(series, t, splat(terms[i]));
    Floats tail = 0.5f * series * t * power_of_two(x * x * (-0.5f * LOG2_E));
    return x * blend(x < 0, tail, 1 - tail);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + power_of_two(x * -LOG2_E)); }

INLINE Floats activate(Activation activation, Floats x) {
    const float slope = -2 * 0.79788456f * LOG2_E;  // (1 + tanh(u)) / 2 is sigmoid(2u)
    switch (activation) {
    case SILU: return x / (1 + power_of_two(x * -LOG2_E));
    case QUICK_GELU: return x / (1 + power_of_two(x * (-1.702f * LOG2_E)));
    case GELU: return gelu(x);
    case GELU_TANH:
        return x /
               (1 + power_of_two(x * multiply_add(x * x, splat(0.044715f * slope), splat(slope))));
    default: return x;
    }
}
