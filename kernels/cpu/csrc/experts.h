// Routed experts. A pair is a token and one of its experts. Once the pairs are sorted by expert,
// each expert is a linear layer on a run of them, and all the experts' tasks share one loop.
#pragma once

#include "linear.h"

typedef struct {
    ExpertsArgs args;
    int32_t *chosen;   // [token][top_k]: each pair's expert, and then its place in the sorted order
    float *weights;    // [token][top_k]
    int32_t *tokens;   // of the sorted pairs
    int64_t *starts;   // [count + 1]: each expert's first sorted pair
    float *hidden, *outputs;  // by sorted pair
    char *slots;
    LinearJob *jobs;  // of the experts that have pairs
    int64_t job_count, *first_prepares, *first_multiplies;
} ExpertsJob;

// Of equal scores the first wins. A score that is not finite makes the token's weights NaN.
static void route_token(const void *context, int64_t token, void *scratch) {
    const ExpertsJob *job = context;
    const float *scores = job->args.scores + token * job->args.score_stride;
    int64_t top_k = job->args.top_k;
    int32_t *chosen = job->chosen + token * top_k;
    float *weights = job->weights + token * top_k, total = 0 * amax_of(scores, job->args.count);
    for (int64_t expert = 0; expert < job->args.count; expert++) {
        int64_t place = min(expert, top_k);
        for (; place && scores[expert] > scores[chosen[place - 1]]; place--)
            if (place < top_k) chosen[place] = chosen[place - 1];
        if (place < top_k) chosen[place] = expert;
    }
    for (int64_t i = 0; i < top_k; i++)
        total += weights[i] = expf(scores[chosen[i]] - scores[chosen[0]]);
    for (int64_t i = 0; i < top_k; i++) weights[i] /= total;
}

static void sort_pairs(ExpertsJob *job, int64_t pairs) {
    int64_t *starts = job->starts, count = job->args.count;
    memset(starts, 0, (count + 1) * sizeof *starts);
    for (int64_t pair = 0; pair < pairs; pair++) starts[job->chosen[pair]]++;
    for (int64_t expert = 0; expert < count; expert++) starts[expert + 1] += starts[expert];
    for (int64_t pair = pairs - 1; pair >= 0; pair--) {
        job->chosen[pair] = --starts[job->chosen[pair]];
        job->tokens[job->chosen[pair]] = pair / job->args.top_k;
    }
}

static void prepare_pairs(const void *context, int64_t index, void *scratch) {
    const ExpertsJob *job = context;
    int64_t at = find_span(job->first_prepares, job->job_count, index);
    prepare_rows(job->jobs + at, index - job->first_prepares[at], scratch);
}

static void multiply_pairs(const void *context, int64_t index, void *scratch) {
    const ExpertsJob *job = context;
    int64_t at = find_span(job->first_multiplies, job->job_count, index);
    const Layer *layer = &job->jobs[at].args.layer;
    Task *multiply = MULTIPLIERS[layer->format][layer->precision];
    multiply(job->jobs + at, index - job->first_multiplies[at], scratch);
}

// Runs the experts' first layers, from x to `hidden`; or their second, from there to `outputs`.
static void run_layers(Pool *pool, ExpertsJob *job, bool first) {
    char *slots = job->slots;
    int64_t count = 0;
    job->first_prepares[0] = job->first_multiplies[0] = 0;
    for (int64_t expert = 0; expert < job->args.count; expert++) {
        int64_t start = job->starts[expert], rows = job->starts[expert + 1] - start;
        if (!rows) continue;
        const Layer *layer = (first ? job->args.gate_up : job->args.down) + expert;
        LinearJob *each = job->jobs + count;
        *each = (LinearJob){
            .args = {.layer = *layer,
                     .x = first ? job->args.x : job->hidden + start * layer->inputs,
                     .y = (first ? job->hidden : job->outputs) + start * layer->outputs,
                     .rows = rows,
                     .x_stride = first ? job->args.x_stride : layer->inputs,
                     .y_stride = layer->outputs},
            .sources = first ? job->tokens + start : NULL,
        };
        int64_t blocks = plan_blocks(each);
        place_slots(each, slots, blocks * each->block_rows);
        slots += blocks * each->block_rows * round_up(slot_bytes(layer), LINE_BYTES);
        job->first_prepares[count + 1] = job->first_prepares[count] + divide_up(rows, PREPARE_ROWS);
        job->first_multiplies[count + 1] = job->first_multiplies[count] + blocks * layer->panels;
        count++;
    }
    job->job_count = count;
    pool_for(pool, job->first_prepares[count], prepare_pairs, job);
    pool_for(pool, job->first_multiplies[count], multiply_pairs, job);
}

// In the order of the token's own scores, so that the sum does not depend on the batch.
static void combine_pairs(const void *context, int64_t token, void *scratch) {
    const ExpertsJob *job = context;
    int64_t width = job->args.down->outputs, top_k = job->args.top_k;
    float *y = job->args.y + token * job->args.y_stride;
    for (int64_t i = 0; i < width; i += LANES) {
        Floats sum = {0};
        for (int64_t pair = token * top_k; pair < (token + 1) * top_k; pair++) {
            Floats output = load_up_to(job->outputs + job->chosen[pair] * width + i, width - i);
            sum = multiply_add(output, splat(job->weights[pair]), sum);
        }
        if (job->args.add_to_y) sum += load_up_to(y + i, width - i);
        store_up_to(y + i, sum, width - i);
    }
}

static Status experts(Pool *pool, const void *context) {
    ExpertsJob job = {.args = *(const ExpertsArgs *)context};
    const ExpertsArgs *args = &job.args;
    int64_t pairs = args->tokens * args->top_k, slot = 0, thread_bytes = 0;
    for (int64_t i = 0; i < 2 * args->count; i++) {
        const Layer *layer = (i % 2 ? args->down : args->gate_up) + i / 2;
        slot = max(slot, round_up(slot_bytes(layer), LINE_BYTES));
        thread_bytes = max(thread_bytes, prepare_bytes(layer));
    }
    int64_t table = (args->count + 1) * sizeof(int64_t), total = 0;
    struct {
        void *place;
        int64_t bytes;
    } parts[] = {
        {&job.chosen, pairs * sizeof(int32_t)},
        {&job.weights, pairs * sizeof(float)},
        {&job.tokens, pairs * sizeof(int32_t)},
        {&job.starts, table},
        {&job.first_prepares, table},
        {&job.first_multiplies, table},
        {&job.jobs, min(pairs, args->count) * sizeof(LinearJob)},
        {&job.hidden, pairs * args->down->inputs * sizeof(float)},
        {&job.outputs, pairs * args->down->outputs * sizeof(float)},
        // An expert's last block may be nearly empty.
        {&job.slots, 2 * pairs * slot + AMX_OVERREAD_BYTES},
    };
    const int count = sizeof parts / sizeof *parts;
    for (int i = 0; i < count; i++) total += round_up(parts[i].bytes, LINE_BYTES);
    char *memory = pool_reserve(pool, total, thread_bytes);
    if (!memory) return OUT_OF_MEMORY;
    for (int i = 0; i < count; memory += round_up(parts[i++].bytes, LINE_BYTES))
        *(void **)parts[i].place = memory;

    pool_for(pool, args->tokens, route_token, &job);
    sort_pairs(&job, pairs);
    run_layers(pool, &job, true);
    run_layers(pool, &job, false);
    pool_for(pool, args->tokens, combine_pairs, &job);
    return OK;
}
