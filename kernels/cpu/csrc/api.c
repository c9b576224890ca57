// The library's entry points, and the choice of instruction set.
#include "pool.h"
#include "targets.h"

#if BUILDS_RECENT_X86
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

// Linux lets a process use the tile registers only once it has asked.
static bool acquire_amx(void) {
#ifdef __linux__
    enum { TILE_AND_INT8 = 3 << 24, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & TILE_AND_INT8) == TILE_AND_INT8 &&
           !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
#else
    return false;
#endif
}
#elif BUILDS_ARM
#include <sys/auxv.h>

enum { DOT_PRODUCT = 1 << 20, I8MM = 1 << 13 };  // in AT_HWCAP and AT_HWCAP2
#endif

const Kernels *vergence_kernels(const char *isa) {
#if BUILDS_X86
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (!strcmp(isa, "avx512") && avx512) return &avx512_kernels;
    if (!strcmp(isa, "avx2") && avx2) return &avx2_kernels;
#if BUILDS_RECENT_X86
    if (!strcmp(isa, "amx") && avx512 && acquire_amx()) return &avx512_kernels;
    if (!strcmp(isa, "avx_vnni") && avx2 && has_avx_vnni()) return &avx_vnni_kernels;
#endif
#elif BUILDS_ARM
    bool neon = getauxval(AT_HWCAP) & DOT_PRODUCT;
    if (!strcmp(isa, "i8mm") && neon && getauxval(AT_HWCAP2) & I8MM) return &i8mm_kernels;
    if (!strcmp(isa, "neon") && neon) return &neon_kernels;
#endif
    return strcmp(isa, "portable") ? NULL : &portable_kernels;
}

Pool *vergence_open(int threads) { return pool_open(threads); }

void vergence_close(Pool *pool) { pool_close(pool); }

Status vergence_run(Pool *pool, const Kernels *kernels, const Call *calls, int64_t count) {
    Status status = OK;
    pool_acquire(pool);
    for (int64_t i = 0; i < count && status == OK; i++)
        status = kernels->ops[calls[i].op](pool, calls[i].args);
    pool_release(pool);
    return status;
}
