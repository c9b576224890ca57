// Which instruction sets this compiler can build, and how a file chooses one.
#pragma once

#include <math.h>
#include <string.h>

#include "api.h"

// An older compiler builds only AVX2, AVX-512 and the portable kernels.
#define RECENT_COMPILER (__GNUC__ >= 11 || __clang_major__ >= 16)
#define BUILDS_X86 __x86_64__
#define BUILDS_RECENT_X86 (__x86_64__ && RECENT_COMPILER)
#define BUILDS_ARM (__aarch64__ && __linux__ && RECENT_COMPILER)

// The functions between the two may use these features.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

extern const Kernels avx512_kernels, avx_vnni_kernels, avx2_kernels, i8mm_kernels, neon_kernels,
    portable_kernels;
