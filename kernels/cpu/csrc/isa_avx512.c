// The kernels for AVX-512 with VNNI: Cascade Lake, Zen 4 and later. They use AMX, which came with
// Sapphire Rapids, only in layers that ask for it.
#include "targets.h"

#if BUILDS_X86
#include <immintrin.h>

#if BUILDS_RECENT_X86
#define HAS_AMX
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c,amx-tile,amx-int8")
#else
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#endif

#define KERNELS avx512_kernels
#define LANES 16
#define LINEAR_ROWS 12
#define ATTENTION_ROWS 8
#define PAGED_VECTORS 4
#define NARROW_SUMS false
#define FAST_INT16 true
#include "isa.h"

INLINE Ints splat_int(int32_t x) { return (Ints)_mm512_set1_epi32(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Ints maximum_int(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }

INLINE Floats swap_lanes(Floats x, int distance) {
    switch (distance) {
    case 1: return _mm512_permute_ps(x, 0xB1);
    case 2: return _mm512_permute_ps(x, 0x4E);
    case 4: return _mm512_shuffle_f32x4(x, x, 0xB1);
    default: return _mm512_shuffle_f32x4(x, x, 0x4E);
    }
}

INLINE Floats fraction(Floats x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

INLINE Floats scale_by_floor(Floats y, Floats x) { return _mm512_scalef_ps(y, x); }

// With the intrinsics, GCC copies every accumulator on every step.
INLINE Ints dot_i8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sums;
}

INLINE Ints dot_i16(Ints sums, Ints a, Ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE Ints dot_f32(Ints sums, Ints a, Ints b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE Floats load_halves(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
}

INLINE void store_halves(uint16_t *target, Floats x) {
    _mm256_storeu_si256((__m256i *)target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const int8_t *source) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)source));
}

INLINE void store_bytes(void *target, Ints x) {
    _mm_storeu_si128(target, _mm512_cvtepi32_epi8((__m512i)x));
}

#include "kernels.h"

END_TARGET
#endif
