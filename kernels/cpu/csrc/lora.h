// Adds low-rank updates to a linear layer's output, and then applies its activation. A run is a few
// consecutive tokens of one adapter. Each sum has one order, whatever else is in the batch.
#pragma once

#include "activation.h"
#include "cache.h"
#include "norm.h"

enum {
    RUN_TOKENS = LANES >= 16 ? 6 : 3,  // with LORA_WIDTH sums for each, they fill the registers
    LORA_WIDTH = 4,
    SHRINK_ROWS = 16,  // of A, for each task
    MANY_RUNS = 16,    // from here on, a task takes a run through all three stages
};

typedef struct {
    int32_t token, count, first_rank, rank;
} Run;

typedef struct {
    LoraArgs args;
    Run *runs;
    float *hidden;  // [token][rank][group]
    int64_t hidden_stride, shrink_tasks;  // the latter for each run
} LoraJob;

// LORA_WIDTH rows of A, from `first`.
INLINE void shrink_tile(int tokens, DataType type, const LoraJob *job, const float *x,
                        int64_t first, float *hidden) {
    const Lora *layer = &job->args.layer;
    int64_t stride = layer->down_stride;
    Floats sums[RUN_TOKENS][LORA_WIDTH] = {0};
    for (int64_t i = 0; i < layer->inputs; i += LANES)
        UNROLLED_FOR (int row = 0; row < LORA_WIDTH; row++) {
            Floats weights = load_cached(type, layer->down, (first + row) * stride + i);
            UNROLLED_FOR (int token = 0; token < tokens; token++)
                sums[token][row] =
                    multiply_add(load(x + token * stride + i), weights, sums[token][row]);
        }
    UNROLLED_FOR (int token = 0; token < tokens; token++)
        UNROLLED_FOR (int row = 0; row < LORA_WIDTH; row++)
            hidden[token * job->hidden_stride + row] = sum_of(sums[token][row]);
}

// LORA_WIDTH vectors of outputs from `column`, of which `count` are in this group's segment.
INLINE void expand_tile(int tokens, DataType type, const LoraJob *job, const Run *run,
                        int64_t column, int64_t count, int64_t group) {
    const Lora *layer = &job->args.layer;
    const float *hidden = job->hidden + run->token * job->hidden_stride + group;
    Floats sums[RUN_TOKENS][LORA_WIDTH] = {0};
    for (int64_t rank = 0; rank < run->rank; rank++) {
        int64_t start = (run->first_rank + rank) * layer->up_stride + column;
        UNROLLED_FOR (int part = 0; part < LORA_WIDTH; part++) {
            Floats weights = load_cached(type, layer->up, start + part * LANES);
            UNROLLED_FOR (int token = 0; token < tokens; token++) {
                float factor = hidden[token * job->hidden_stride + rank * layer->groups];
                sums[token][part] = multiply_add(splat(factor), weights, sums[token][part]);
            }
        }
    }
    UNROLLED_FOR (int token = 0; token < tokens; token++)
        UNROLLED_FOR (int part = 0; part < LORA_WIDTH; part++) {
            float *y = job->args.y + (run->token + token) * job->args.y_stride + column;
            int64_t at = part * LANES, rest = count - at;
            if (rest > 0) store_up_to(y + at, load_up_to(y + at, rest) + sums[token][part], rest);
        }
}

// Rows [start, stop) of the run's A.
static void shrink(const LoraJob *job, const Run *run, int64_t start, int64_t stop, float *x) {
    const LoraArgs *args = &job->args;
    const Lora *layer = &args->layer;
    if ((stop = min(stop, run->rank * layer->groups)) <= start) return;
    for (int64_t token = 0; token < run->count; token++) {
        const float *source = args->x + (run->token + token) * args->x_stride;
        float *row = x + token * layer->down_stride;
        store(row + layer->inputs / LANES * LANES, splat(0));
        if (args->norm.kind == NO_NORM) memcpy(row, source, layer->inputs * sizeof(float));
        else normalize_row(&args->norm, source, row, layer->inputs);
    }
    for (int64_t row = start; row < stop; row += LORA_WIDTH) {
        int64_t first = run->first_rank * layer->groups + row;
        float *hidden = job->hidden + run->token * job->hidden_stride + row;
        if (layer->type == FLOAT16)
            WITH_CONSTANT_ROWS(run->count, RUN_TOKENS, shrink_tile, FLOAT16, job, x, first, hidden)
        else WITH_CONSTANT_ROWS(run->count, RUN_TOKENS, shrink_tile, FLOAT32, job, x, first, hidden)
    }
}

static void expand(const LoraJob *job, const Run *run, int64_t tile) {
    const int32_t *bounds = job->args.layer.tiles + 3 * tile;
    for (int64_t at = bounds[0]; run->rank && at < bounds[1]; at += LORA_WIDTH * LANES) {
        int64_t rows = run->count, count = bounds[1] - at, group = bounds[2];
        if (job->args.layer.type == FLOAT16)
            WITH_CONSTANT_ROWS(rows, RUN_TOKENS, expand_tile, FLOAT16, job, run, at, count, group)
        else
            WITH_CONSTANT_ROWS(rows, RUN_TOKENS, expand_tile, FLOAT32, job, run, at, count, group)
    }
}

static void activate_token(const void *context, int64_t token, void *scratch) {
    const LoraArgs *args = &((const LoraJob *)context)->args;
    int64_t gated = args->layer.gated, width = args->layer.outputs >> gated;
    float *y = args->y + token * args->y_stride;
    for (int64_t i = 0; i < width; i += LANES) {
        Floats value = activate(args->layer.activation, load_up_to(y + i, width - i));
        store_up_to(y + i, gated ? value * load_up_to(y + width + i, width - i) : value, width - i);
    }
}

static void shrink_task(const void *context, int64_t index, void *scratch) {
    const LoraJob *job = context;
    int64_t start = index % job->shrink_tasks * SHRINK_ROWS;
    shrink(job, job->runs + index / job->shrink_tasks, start, start + SHRINK_ROWS, scratch);
}

static void expand_task(const void *context, int64_t index, void *scratch) {
    const LoraJob *job = context;
    int64_t tiles = job->args.layer.tile_count;
    expand(job, job->runs + index / tiles, index % tiles);
}

static void whole_run_task(const void *context, int64_t index, void *scratch) {
    const LoraJob *job = context;
    const Run *run = job->runs + index;
    shrink(job, run, 0, job->hidden_stride, scratch);
    for (int64_t tile = 0; tile < job->args.layer.tile_count; tile++) expand(job, run, tile);
    for (int64_t i = 0; job->args.layer.activation != IDENTITY && i < run->count; i++)
        activate_token(job, run->token + i, scratch);
}

static Status lora(Pool *pool, const void *context) {
    LoraJob job = {.args = *(const LoraArgs *)context};
    const Lora *layer = &job.args.layer;
    int64_t tokens = job.args.tokens, count = 0, adapted = 0, last_slot = -1;
    job.hidden_stride = layer->max_rank * layer->groups;
    job.shrink_tasks = divide_up(job.hidden_stride, SHRINK_ROWS);
    job.runs = pool_reserve(pool, tokens * (sizeof(Run) + job.hidden_stride * sizeof(float)) + 1,
                            RUN_TOKENS * layer->down_stride * sizeof(float));
    if (!job.runs) return OUT_OF_MEMORY;
    job.hidden = (float *)(job.runs + tokens);
    for (int64_t token = 0; token < tokens; token++) {
        int64_t slot = job.args.slots[token * job.args.slot_stride];
        if (slot < 0 || slot >= layer->slot_count) return BAD_INDEX;
        int32_t first = layer->starts[slot], rank = layer->starts[slot + 1] - first;
        if (slot == last_slot && job.runs[count - 1].count < RUN_TOKENS)
            job.runs[count - 1].count++;
        else job.runs[count++] = (Run){token, 1, first, rank};
        last_slot = slot;
        adapted += rank;
    }
    if (count >= MANY_RUNS) {
        pool_for(pool, count, whole_run_task, &job);
        return OK;
    }
    if (adapted) {
        pool_for(pool, count * job.shrink_tasks, shrink_task, &job);
        pool_for(pool, count * layer->tile_count, expand_task, &job);
    }
    if (layer->activation != IDENTITY) pool_for(pool, tokens, activate_token, &job);
    return OK;
}
