// The vector operations of 64-bit Arm, but for the product of bytes.
#pragma once

#include <arm_neon.h>

#define HAS_NEON
#define LANES 4
#define LINEAR_ROWS 8
#define ATTENTION_ROWS 8
#define PAGED_VECTORS 4
#define NARROW_SUMS false
#define FAST_INT16 false
#include "isa.h"

INLINE Ints splat_int(int32_t x) { return vdupq_n_s32(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE Floats minimum(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE Ints maximum_int(Ints a, Ints b) { return vmaxq_s32(a, b); }
INLINE Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }

INLINE Floats swap_lanes(Floats x, int distance) {
    return distance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2);
}

INLINE Floats fraction(Floats x) {
    x = maximum(x, vdupq_n_f32(-64));
    return x - vrndmq_f32(x);
}

INLINE Floats scale_by_floor(Floats y, Floats x) {
    return (Floats)((Bits)y + ((Bits)vcvtmq_s32_f32(maximum(x, vdupq_n_f32(-64))) << 23));
}

INLINE Ints dot_i16(Ints sums, Ints a, Ints b) {
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return sums + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                                   vmull_high_s16(left, right));
}

// With the intrinsics, GCC copies every accumulator on every step, and broadcasts b.
INLINE Ints dot_f32(Ints sums, Ints a, Ints b) {
    __asm__("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sums) : "w"(a), "w"(((Floats)b)[0]));
    return sums;
}

INLINE Floats load_halves(const uint16_t *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

INLINE void store_halves(uint16_t *target, Floats x) {
    vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

INLINE Ints load_bytes(const int8_t *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word))));
}

INLINE void store_bytes(void *target, Ints x) {
    int16x4_t shorts = vmovn_s32(x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(target, &bytes, LANES);
}
