"""Lets an instruction set's kernels serve only once they have agreed with the portable ones."""

import logging

from ..cpu import CpuOps, Isa, supported_isas
from ..formats import Numerics
from ..lora import Segment
from .random_inputs import Scheme
from .trials import (
    AttentionTrial,
    CacheTrial,
    DeltaNetTrial,
    ExpertsTrial,
    GateTrial,
    LinearTrial,
    LoraTrial,
    NormTrial,
    RotaryTrial,
    SampleTrial,
)

# The C kernels are not compiled for a model's sizes, so small ones take the same code. These
# batches reach a single row, an odd tile of rows, and both one and two of AMX's tiles.
BATCHES = (1, 7, 43)
TRIALS = [
    LinearTrial(66, 300, None, True, "silu", gated=True, batches=BATCHES),
    LinearTrial(37, 256, batches=BATCHES, role="vision"),
    LinearTrial(37, 64, batches=BATCHES, role="connector"),
    LinearTrial(37, 256, Scheme(4, 128, zeros=True), batches=BATCHES),
    LinearTrial(37, 64, Scheme(4, 32, zeros=True), batches=BATCHES),
    LinearTrial(37, 128, Scheme(8, 128, zeros=True), batches=BATCHES),
    ExpertsTrial(64, 40, 2, batches=(5,)),
    LoraTrial(70, 40, 8, (Segment(0, 40, 0),)),
    NormTrial("layer", (3, 24)),
    RotaryTrial(3, 24),
    AttentionTrial(2, 1, 72, batches=((70, 9),)),
    CacheTrial(4, 2, 64, steps=((20, 1), (1, 1))),
    GateTrial(70, 70, "silu"),
    DeltaNetTrial(1, 2, 24, 64, 4),
    SampleTrial(1000),
]

logger = logging.getLogger("vergence")


def find_fault(isa: Isa, numerics: Numerics) -> str | None:
    """Describes the first trial that the instruction set fails."""
    ops, portable = CpuOps(numerics, 1, isa), CpuOps(numerics, 1, "portable")
    faults = ((trial, trial.fault(ops, portable)) for trial in TRIALS)
    return next((f"{trial} is {fault}" for trial, fault in faults if fault), None)


def fastest_checked_isa(numerics: Numerics) -> Isa:
    *tuned, portable = supported_isas()
    for isa in tuned:
        if not (fault := find_fault(isa, numerics)):
            return isa
        logger.warning(
            "THE CPU KERNELS FOR %s FAILED THEIR CHECK, and slower ones take their place: answers "
            "stay right. Please report this, with your processor's and compiler's names. %s.",
            *(isa, fault),
        )
    return portable
