// Multiplies activations by their gates.
#pragma once

#include "activation.h"

enum { GATE_TOKENS = 8 };  // for each task

static void gate_task(const void *job, int64_t index, void *scratch) {
    const GateArgs *args = job;
    int64_t start = index * GATE_TOKENS, stop = min(start + GATE_TOKENS, args->tokens);
    for (int64_t token = start; token < stop; token++) {
        float *x = args->x + token * args->x_stride;
        const float *gates = args->gates + token * args->gate_stride;
        for (int64_t i = 0; i < args->width; i += LANES) {
            int64_t rest = args->width - i;
            Floats factor = args->gate_width == 1 ? splat(*gates) : load_up_to(gates + i, rest);
            if (args->kind == SIGMOID_GATE) factor = sigmoid(factor);
            if (args->kind == SILU_GATE) factor = activate(SILU, factor);
            if (args->kind == GELU_TANH_GATE) factor = activate(GELU_TANH, factor);
            store_up_to(x + i, load_up_to(x + i, rest) * factor, rest);
        }
    }
}

static Status gate(Pool *pool, const void *job) {
    const GateArgs *args = job;
    pool_for(pool, divide_up(args->tokens, GATE_TOKENS), gate_task, args);
    return OK;
}
