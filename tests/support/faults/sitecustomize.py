"""Injects faults into real worker processes, so that the product needs no hooks for tests.

A request's seed picks its fault. Files in FAULTS_FOLDER set faults for all requests:
`step-delay` and `layer-delay` hold seconds, and `broken` makes every new worker die.
"""

import os
import sys
import time
from pathlib import Path

RAISES, RUNS_OUT_OF_MEMORY, GIVES_NAN = 666_001, 666_002, 666_003


def install(folder):
    if (folder / "broken").exists():
        os.abort()

    from vergence.workers.forward import ForwardPass
    from vergence.workers.layers.attention import PagedAttention

    forward, attend = ForwardPass.__call__, PagedAttention.__call__

    def pause(name):
        if (folder / name).exists():
            time.sleep(float((folder / name).read_text() or 0))

    def faulty_forward(self, chunks):
        pause("step-delay")
        logits = forward(self, chunks)
        for index, chunk in enumerate(chunks):
            row = self._rows[chunk.row]
            output_index = chunk.stop - row.prompt_length
            if output_index >= 3 and row.sampling.seed == RAISES:
                raise RuntimeError("an injected fault")
            if row.sampling.seed == RUNS_OUT_OF_MEMORY:
                bytearray(1 << 60)
            if output_index == 3 and row.sampling.seed == GIVES_NAN:
                logits[index, 5] = float("nan")
        return logits

    def slow_attend(*arguments):
        pause("layer-delay")
        return attend(*arguments)

    ForwardPass.__call__, PagedAttention.__call__ = faulty_forward, slow_attend


if "vergence.workers.main" in sys.orig_argv:
    install(Path(os.environ["FAULTS_FOLDER"]))
