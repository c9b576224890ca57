"""The networks, by family."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...engine.checkpoint import Checkpoint
from ...engine.specs import ModelSpec
from ...kernels.ops import Ops
from ..loading.adapters import Adapters
from ..loading.cache_folder import CacheFolder
from ..loading.weight_cache import load_with_cache
from ..loading.weights import DummyWeights, Weights
from ..ranks import Ranks
from .cogvlm2 import load_cogvlm2
from .gemma3 import load_gemma3
from .gemma4 import load_gemma4
from .internvl import load_internvl
from .network import Network, load_text_model
from .qwen_vl import load_qwen_vl
from .smolvlm import load_smolvlm

__all__ = ["Network", "load_network"]

NETWORKS: dict[str, Callable[[Weights, ModelSpec], Network]] = {
    "cogvlm2": load_cogvlm2,
    "gemma3": load_gemma3,
    "gemma4": load_gemma4,
    "internvl": load_internvl,
    "qwen2_vl": load_qwen_vl,
    "qwen2_5_vl": load_qwen_vl,
    "qwen3_5": load_qwen_vl,
    "qwen3_vl": load_qwen_vl,
    "smolvlm": load_smolvlm,
    "text": load_text_model,
}


def load_network(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    ops: Ops[Any, Any],
    report_progress: Callable[[], None] = lambda: None,
    ranks: Ranks | None = None,
    dummy: bool = False,
    check: bool = True,
    cache: CacheFolder | None = None,
) -> Network:
    """`check` is whether a model on transformers' own code is checked against that."""
    ranks = ranks or Ranks()

    def load(prepacked: bool) -> Network:
        adapters = Adapters(spec.adapters, ops.device)
        source = (DummyWeights if dummy else Weights)(
            checkpoint, spec, ops, ranks, report_progress, adapters, prepacked
        )
        with source.open() as weights:
            if spec.hf:
                from ..hf.loading import load_hf  # transformers' models are slow to import

                network = load_hf(weights, check)
            else:
                network = NETWORKS[spec.family](weights, spec)
        adapters.finish_loading()
        return replace(network, adapters=adapters)

    if cache is None or dummy:
        return load(False)
    return load_with_cache(Weights(checkpoint, spec, ops, ranks, report_progress), cache, load)
