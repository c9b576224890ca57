// Draws a token from each row of logits, with no sort.
//
// A cheap bound rules out most of the vocabulary. The cutoffs of top-k and top-p are then found by
// bisection among the candidates that are left.
#pragma once

#include "activation.h"
#include "logit_rules.h"

enum { STRIPES = 256, SUM_SPAN = 256 };

typedef struct {
    float *weights;  // relative to the largest, and followed by a vector of zeros
    int32_t *ids;
    int64_t count;
    double whole_mass;  // of all the tokens, candidates or not
} Candidates;

INLINE Floats load_logits(Logits logits, int64_t i) {
    if (i + LANES <= logits.size) return load(logits.values + i);
    Ints within = lane_numbers() < (int32_t)(logits.size - i);
    return blend(within, load_up_to(logits.values + i, logits.size - i), splat(-INFINITY));
}

// Returns the largest logit. Each stripe of ids has a largest one, so at least STRIPES logits reach
// the least of those, `*common`.
static float find_maxima(Logits logits, float *common) {
    Floats stripes[STRIPES / LANES], top = splat(-INFINITY), least = splat(INFINITY);
    for (int i = 0; i < STRIPES / LANES; i++) stripes[i] = top;
    for (int64_t i = 0; i < logits.size; i += LANES) {
        Floats *stripe = stripes + i % STRIPES / LANES;
        *stripe = maximum(load_logits(logits, i), *stripe);
    }
    for (int i = 0; i < STRIPES / LANES; i++) {
        top = maximum(top, stripes[i]);
        least = minimum(least, stripes[i]);
    }
    *common = -maximum_of(-least);
    return maximum_of(top);
}

static int64_t first_index_of(Logits logits, float top) {
    int64_t i = 0;
    while (i + LANES < logits.size && maximum_of(load(logits.values + i)) < top) i += LANES;
    while (i + 1 < logits.size && logits.values[i] < top) i++;
    return i;
}

INLINE Floats weigh(Floats logits, float top, float temperature) {
    return power_of_two((logits - top) * (LOG2_E / temperature));
}

static void find_candidates(Logits logits, float top, float temperature, float floor,
                            Candidates *found) {
    for (int64_t start = 0; start < logits.size; start += SUM_SPAN) {
        Floats mass = {0};
        for (int64_t i = start; i < min(start + SUM_SPAN, logits.size); i += LANES) {
            Floats weights = weigh(load_logits(logits, i), top, temperature);
            mass += weights;
            if (!(maximum_of(weights) >= floor)) continue;
            UNROLLED_FOR (int lane = 0; lane < LANES; lane++) {
                found->weights[found->count] = weights[lane];
                found->ids[found->count] = i + lane;
                found->count += weights[lane] >= floor;
            }
        }
        found->whole_mass += sum_of(mass);
    }
    store(found->weights + found->count, splat(0));
}

// The mass of the candidates that reach a positive `floor`, or else their number.
static double measure(const Candidates *found, float floor, bool by_mass) {
    double total = 0;
    for (int64_t start = 0; start < found->count; start += SUM_SPAN) {
        Floats sums = {0};
        for (int64_t i = start; i < min(start + SUM_SPAN, found->count); i += LANES) {
            Floats weights = load(found->weights + i);
            sums += blend(weights >= floor, by_mass ? weights : splat(1), splat(0));
        }
        total += sum_of(sums);
    }
    return total;
}

// The largest cutoff from `floor` to 1 whose `measure` is at least `wanted`, or else `floor`.
// Positive floats have the order of their bits.
static float find_cutoff(const Candidates *found, float floor, bool by_mass, double wanted) {
    union {
        float value;
        int32_t bits;
    } low = {floor}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = high.bits - (high.bits - low.bits) / 2;
        if (measure(found, middle.value, by_mass) >= wanted) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

static int64_t draw_token(Logits logits, const Draw *draw, Candidates *found) {
    float common, top = find_maxima(logits, &common);
    if (!draw->temperature || !isfinite(top)) return first_index_of(logits, top);

    float floor = draw->min_p;
    if (draw->top_k) floor = draw->top_k <= STRIPES ? weigh(splat(common), top, draw->temperature)[0] : 0;
    else if (draw->top_p < 1) floor = (1 - draw->top_p) / logits.size;  // the rest sum to less
    floor = fmaxf(floor, FLT_MIN);
    find_candidates(logits, top, draw->temperature, floor, found);
    if (draw->top_k) floor = find_cutoff(found, floor, false, draw->top_k);
    if (draw->top_p < 1) {
        double mass = draw->top_k ? measure(found, floor, true) : found->whole_mass;
        floor = find_cutoff(found, floor, true, draw->top_p * mass);
    }
    floor = fmaxf(floor, draw->min_p);

    double rest = draw->uniform * measure(found, floor, true);
    int64_t token = 0;
    for (int64_t i = 0; i < found->count && rest >= 0; i++)
        if (found->weights[i] >= floor) {
            token = found->ids[i];
            rest -= found->weights[i];
        }
    return token;
}

INLINE int64_t candidate_room(const SampleArgs *args) { return args->vocabulary + 2 * LANES; }

static void sample_task(const void *job, int64_t index, void *scratch) {
    const SampleArgs *args = job;
    const Draw *draw = args->draws + index;
    Logits logits = {args->logits + draw->logits_row * args->stride, args->vocabulary};
    Candidates found = {.weights = scratch, .ids = (int32_t *)scratch + candidate_room(args)};
    apply_rules(logits, draw, found.ids);
    args->tokens[index] = draw_token(logits, draw, &found);
}

static Status sample(Pool *pool, const void *job) {
    const SampleArgs *args = job;
    for (int64_t i = 0; i < args->count; i++)
        if (args->draws[i].logits_row < 0 || args->draws[i].logits_row >= args->rows) return BAD_INDEX;
    if (!pool_reserve(pool, 0, 2 * candidate_room(args) * sizeof(float))) return OUT_OF_MEMORY;
    pool_for(pool, args->count, sample_task, args);
    return OK;
}
