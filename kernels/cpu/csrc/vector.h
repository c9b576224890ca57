// Helpers that are the same on every instruction set.
#pragma once

enum { LINE_BYTES = 64, LINE_WORDS = 16 };

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// The last i below count with starts[i] <= index.
INLINE int64_t find_span(const int64_t *starts, int64_t count, int64_t index) {
    int64_t low = 0;
    while (count - low > 1) {
        int64_t middle = (low + count) / 2;
        if (starts[middle] <= index) low = middle;
        else count = middle;
    }
    return low;
}

INLINE float *head_of(Heads x, int64_t token, int64_t head) {
    return x.data + token * x.token_stride + head * x.head_stride;
}

// Prefetches into L2.
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

INLINE Floats splat(float x) { return x - (Floats){0}; }  // which keeps even the sign of a zero

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Floats blend(Ints mask, Floats a, Floats b) {
    return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
}

// max(amax, |x|). Compared as integers, NaN is the largest magnitude, so it is never lost.
INLINE Floats update_amax(Floats amax, Floats x) {
    return (Floats)maximum_int((Ints)amax, (Ints)absolute(x));
}

INLINE Floats load(const float *source) {
    Floats x;
    memcpy(&x, source, sizeof x);
    return x;
}

INLINE void store(float *target, Floats x) { memcpy(target, &x, sizeof x); }

INLINE uint16_t to_half(float x) {
    uint16_t halves[LANES];
    store_halves(halves, splat(x));
    return halves[0];
}

INLINE float from_half(uint16_t half) { return load_halves((uint16_t[LANES]){half})[0]; }

INLINE Ints lane_numbers(void) {
    static const _Alignas(64)
        int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const Ints *)numbers;
}

// Reads no more than `count` floats, and fills the other lanes with zeros.
INLINE Floats load_up_to(const float *source, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(source);
    float padded[LANES] = {0};
    for (int64_t i = 0; i < count; i++) padded[i] = source[i];
    return load(padded);
}

INLINE void store_up_to(float *target, Floats x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(target, x);
        return;
    }
    float lanes[LANES];
    store(lanes, x);
    for (int64_t i = 0; i < count; i++) target[i] = lanes[i];
}

INLINE float sum_of(Floats x) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance >>= 1) x += swap_lanes(x, distance);
    return x[0];
}

INLINE int32_t sum_of_ints(Ints x) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance >>= 1)
        x += (Ints)swap_lanes((Floats)x, distance);
    return x[0];
}

INLINE float maximum_of(Floats x) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance >>= 1)
        x = maximum(x, swap_lanes(x, distance));
    return x[0];
}

INLINE float reduce_amax(Floats x) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance >>= 1)
        x = (Floats)maximum_int((Ints)x, (Ints)swap_lanes(x, distance));
    return x[0];
}

// The floor of an amax (largest absolute value), so that its reciprocal is finite.
#define MIN_AMAX 1e-30f

// The largest magnitude, which is not finite if any value is not.
INLINE float amax_of(const float *x, int64_t count) {
    Floats amax = splat(MIN_AMAX);
    for (int64_t i = 0; i < count; i += LANES)
        amax = update_amax(amax, load_up_to(x + i, count - i));
    return reduce_amax(amax);
}

// Calls `function(rows, ...)` with a constant for `rows`, so that its sums stay in registers.
// clang-format off
#define ROWS_CASE(n, limit, function, ...) \
    case n: \
        if (n <= limit) function(n <= limit ? n : 1, __VA_ARGS__); \
        break;
#define WITH_CONSTANT_ROWS(rows, ...) \
    switch (rows) { \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__) \
        ROWS_CASE(4, __VA_ARGS__) ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__) \
        ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) ROWS_CASE(9, __VA_ARGS__) \
        ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__) \
    }
// clang-format on
