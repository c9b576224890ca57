// The kernels for Arm with int8 matrix multiplication: Graviton3, Grace, Axion and later.
#include "targets.h"

#if BUILDS_ARM
#include <arm_neon.h>

BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")

#define KERNELS i8mm_kernels
#define HAS_I8MM
#include "neon.h"

// Each side is two runs of eight bytes, and the sums are their four dot products.
INLINE Ints dot_i8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    return vusmmlaq_s32(sums, (uint8x16_t)unsigned_bytes, (int8x16_t)signed_bytes);
}

#include "kernels.h"

END_TARGET
#endif
