// Penalties, biases, bans and masks, on one row of logits. Ids beyond the vocabulary are ignored.
#pragma once

#include <float.h>

#include "vector.h"

typedef struct {
    float *values;
    int64_t size;
} Logits;

INLINE bool has_token(Logits logits, int32_t id) { return id >= 0 && id < logits.size; }

INLINE void suppress(Logits logits, int32_t id) {
    if (has_token(logits, id)) logits.values[id] = -FLT_MAX;
}

// `counts` has room for the vocabulary, but only the entries of the history's tokens are touched.
static void penalize(Logits logits, const Draw *draw, int32_t *counts) {
    if (draw->repetition == 1 && !draw->presence && !draw->frequency) return;
    const int32_t *history = draw->history;
    const float repetition = draw->repetition;
    int64_t first = repetition == 1 ? draw->prompt_length : 0;
    for (int64_t i = first; i < draw->length; i++)
        if (has_token(logits, history[i])) counts[history[i]] = 0;
    for (int64_t i = draw->prompt_length; i < draw->length; i++)
        if (has_token(logits, history[i])) counts[history[i]]++;
    for (int64_t i = first; i < draw->length; i++) {
        int32_t id = history[i];
        if (!has_token(logits, id) || counts[id] < 0) continue;
        float x = logits.values[id];
        x = x > 0 ? x / repetition : x * repetition;
        logits.values[id] = x - (float)(counts[id] ? draw->presence + draw->frequency * counts[id] : 0);
        counts[id] = -1;  // done
    }
}

// Whether history[first : length] ends with `prefix`, less any padding on its left.
INLINE bool ends_with(const Draw *draw, int64_t first, const int32_t *prefix, int64_t size) {
    for (int64_t back = 1; back <= size && prefix[size - back] >= 0; back++) {
        int64_t at = draw->length - back;
        if (at < first || draw->history[at] != prefix[size - back]) return false;
    }
    return true;
}

static void ban(Logits logits, const Draw *draw) {
    for (int64_t i = 0; draw->length < draw->min_length && i < draw->stop_count; i++)
        suppress(logits, draw->stop_ids[i]);
    for (int64_t i = 0, size = draw->ngram_size; size && i + size <= draw->length; i++)
        if (ends_with(draw, 0, draw->history + i, size - 1))
            suppress(logits, draw->history[i + size - 1]);
    for (int64_t i = 0, size = draw->banned_width; i < draw->banned_count; i++)
        if (ends_with(draw, draw->prompt_length, draw->banned + i * size, size - 1))
            suppress(logits, draw->banned[(i + 1) * size - 1]);
}

static void apply_mask(Logits logits, const uint32_t *words, int64_t count) {
    for (int64_t i = 0; words && i < logits.size; i += LANES) {
        Ints bits = splat_int(i / 32 < count ? words[i / 32] >> i % 32 : 0);
        Ints allowed = (bits & splat_int(1) << lane_numbers()) != 0;
        Floats x = load_up_to(logits.values + i, logits.size - i);
        store_up_to(logits.values + i, blend(allowed, x, splat(-INFINITY)), logits.size - i);
    }
}

static void apply_rules(Logits logits, const Draw *draw, int32_t *scratch) {
    penalize(logits, draw, scratch);
    for (int64_t i = 0; i < draw->bias_count; i++)
        if (has_token(logits, draw->bias_ids[i])) logits.values[draw->bias_ids[i]] += draw->biases[i];
    ban(logits, draw);
    apply_mask(logits, draw->allowed, draw->allowed_words);
    apply_mask(logits, draw->grammar, draw->grammar_words);
}
