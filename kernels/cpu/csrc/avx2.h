// The vector operations that AVX2 and AVX-VNNI share: all but the integer dot products.
#pragma once

#include <immintrin.h>

#define LANES 8
#define PAGED_VECTORS 2
#define FAST_INT16 true
#include "isa.h"

INLINE Ints splat_int(int32_t x) { return (Ints)_mm256_set1_epi32(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Ints maximum_int(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

INLINE Floats swap_lanes(Floats x, int distance) {
    switch (distance) {
    case 1: return _mm256_permute_ps(x, 0xB1);
    case 2: return _mm256_permute_ps(x, 0x4E);
    default: return _mm256_permute2f128_ps(x, x, 1);
    }
}

INLINE Floats fraction(Floats x) {
    x = maximum(x, _mm256_set1_ps(-64));
    return x - _mm256_floor_ps(x);
}

INLINE Floats scale_by_floor(Floats y, Floats x) {
    x = maximum(x, _mm256_set1_ps(-64));
    return (Floats)((Bits)y + ((Bits)nearest(_mm256_floor_ps(x)) << 23));
}

INLINE Ints dot_f32(Ints sums, Ints a, Ints b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

INLINE Floats load_halves(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
}

INLINE void store_halves(uint16_t *target, Floats x) {
    _mm_storeu_si128((__m128i *)target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const int8_t *source) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source));
}

INLINE void store_bytes(void *target, Ints x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x);
    __m128i shorts = _mm_packs_epi32(low, _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(target, _mm_packs_epi16(shorts, shorts));
}
