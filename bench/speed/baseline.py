"""The baseline: plain transformers `generate` in float32, each workload one static batch.

This runs it in the caller's process. The benchmarks run it as a peer, so that limits apply to it.
"""

from ..client import Json
from ..peers.drivers.protocol import Batch
from ..peers.drivers.run_transformers import Transformers


class Baseline:
    def __init__(self, model: str) -> None:
        self._engine = Transformers(model)

    def run(self, bodies: list[Json]) -> tuple[float, int]:
        """Returns the seconds from image files to the last token, and the prompt token count."""
        timing = self._engine.time(Batch.of(bodies))
        return timing.seconds, timing.prompt_tokens
