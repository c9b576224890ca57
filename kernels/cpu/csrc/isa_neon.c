// The kernels for Arm with the dot product extension: Graviton2, Ampere Altra, Raspberry Pi 5.
#include "targets.h"

#if BUILDS_ARM
#include <arm_neon.h>

BEGIN_TARGET("arch=armv8.2-a+dotprod")

#define KERNELS neon_kernels
#include "neon.h"

// Both sides are signed, which neon_group.h makes up for.
INLINE Ints dot_i8(Ints sums, Ints weights, Ints activations) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)activations);
}

#include "kernels.h"

END_TARGET
#endif
