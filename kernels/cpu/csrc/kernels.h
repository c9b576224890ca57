// Every kernel, written once and compiled for each instruction set.
#pragma once

#include "attention.h"
#include "codes.h"
#include "delta_net.h"
#include "experts.h"
#include "gate.h"
#include "linear.h"
#include "lora.h"
#include "norm.h"
#include "pack.h"
#include "paged.h"
#include "probe.h"
#include "rope.h"
#include "sample.h"
#include "weight_rows.h"

const Kernels KERNELS = {
    .lanes = LANES,
    .narrow_sums = NARROW_SUMS,
    .ops =
        {
            [COLUMN_STATS] = column_stats,
            [PACK] = pack,
            [PACK_CODES] = pack_codes,
            [LINEAR] = linear,
            [WEIGHT_ROWS] = weight_rows,
            [LORA] = lora,
            [EXPERTS] = experts,
            [GATE] = gate,
            [NORMALIZE] = normalize,
            [ROPE] = rope,
            [ROPE_AND_CACHE] = rope_and_cache,
            [ATTENTION] = attention,
            [PAGED_ATTENTION] = paged_attention,
            [DELTA_NET] = delta_net,
            [SAMPLE] = sample,
            [PROBE] = probe,
        },
};
