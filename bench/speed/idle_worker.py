"""A worker that computes nothing, so that all the time goes to the frontend and the core."""

import os
import time

import zmq

from ...engine.ipc.transport import Channel
from ...engine.protocol import Join, Loaded, Plan, Sample, StepResult, ToWorker
from ...engine.sizing.precision import Precision, describe_cpu
from ...kernels.formats import CPU_INT8

# In most vocabularies these are common words. The stride keeps a stream from repeating itself.
FIRST_TOKEN, TOKEN_COUNT, STRIDE = 100, 2003, 7
MEMORY_BYTES = 64 << 30  # none of which it takes
STEP_VARIABLE = "VERGENCE_IDLE_STEP_S"  # how long a step sleeps


class IdleRows:
    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}

    def step(self, plan: Plan) -> StepResult:
        lengths = self._lengths
        lengths.update((new.row, len(new.tokens)) for new in plan.new_rows)
        samples = []
        for chunk in plan.chunks:
            sampled = chunk.stop == lengths[chunk.row]
            lengths[chunk.row] += sampled
            token = FIRST_TOKEN + (chunk.row + STRIDE * chunk.stop) % TOKEN_COUNT
            samples.append([Sample(token)] if sampled else [])
        return StepResult(samples, compiled=[True] * len(plan.grammars), encoded=True)


async def main(socket: zmq.Socket) -> None:
    core, rows = Channel[ToWorker](socket, ToWorker), IdleRows()
    step_s = float(os.environ[STEP_VARIABLE])
    while True:
        match await core.receive(None):
            case Join():
                core.send(describe_cpu(Precision(CPU_INT8), 1, MEMORY_BYTES, "none"))
            case Plan() as plan:
                time.sleep(step_s)  # noqa: ASYNC251 (a real step blocks too)
                core.send(rows.step(plan))
            case _:
                core.send(Loaded())
