// The kernels for AVX-VNNI without AVX-512: Alder Lake, Sierra Forest and later.
#include "targets.h"

#if BUILDS_RECENT_X86
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#define KERNELS avx_vnni_kernels
#define LINEAR_ROWS 6
#define ATTENTION_ROWS 4
#define NARROW_SUMS false
#include "avx2.h"

// With the intrinsics, GCC copies every accumulator on every step.
INLINE Ints dot_i8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sums;
}

INLINE Ints dot_i16(Ints sums, Ints a, Ints b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

#include "kernels.h"

END_TARGET
#endif
