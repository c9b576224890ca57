"""Gives linear layers their LoRA weights, and tells them which adapter each token takes."""

import re
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.specs.adapters import MERGE, AdapterSpec
from ...kernels.lora import RANK_MULTIPLE, LoraSpec, Segment
from ...kernels.ops import LinearSpec
from .files import map_file

FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])(?:\.default)?\.weight")
# Checkpoints and versions of transformers differ in these parts of a layer's name, and in no other.
WRAPPERS = re.compile(r"\b(model|language_model|(?<=vision_tower\.)vision_model)\.")
MAX_NAMES_SHOWN = 3


class Source(NamedTuple):
    """Some outputs of one of the checkpoint's linear layers."""

    name: str
    shape: tuple[int, ...]  # of its whole weight
    rows: range


@dataclass(frozen=True, slots=True)
class StoredLinear(LinearSpec):
    """A layer that knows how it was cut from the checkpoint, so that an update is cut alike."""

    sources: Sequence[Source] = ()
    columns: range | None = None
    scale: float = 1


class _Adapter:
    def __init__(self, spec: AdapterSpec) -> None:
        self.spec = spec
        self._modules: dict[str, tuple[str, dict[str, Tensor]]] = {}  # by name without wrappers
        with ExitStack() as stack:
            for name, read in map_file(Path(spec.file), stack).items():
                if not (factor := FACTOR.fullmatch(name)):
                    raise spec.refusal(f"its tensor {name} is no LoRA of a linear layer. {MERGE}")
                if not (tensor := read().clone()).isfinite().all():
                    raise spec.refusal(f"its tensor {name} is not finite, so training diverged.")
                key = WRAPPERS.sub("", factor[1])
                self._modules.setdefault(key, (factor[1], {}))[1][factor[2]] = tensor
        if not self._modules:
            raise spec.refusal(f"{spec.file} holds no tensors. Save the adapter again.")
        self.unread = {module for module, _ in self._modules.values()}

    def read(self, source: Source) -> tuple[Tensor, Tensor] | None:
        """A [rank, inputs], and B with its scale, transposed: [rank, outputs]."""
        if not (found := self._modules.get(WRAPPERS.sub("", source.name))):
            return None
        (module, factors), (outputs, *inputs) = found, source.shape
        rank, scale = self.spec.scaling.of(module)
        expected = {"A": [rank, *inputs], "B": [outputs, rank, *[1] * (len(inputs) - 1)]}
        if (shapes := {name: [*each.shape] for name, each in sorted(factors.items())}) != expected:
            raise self.spec.refusal(
                f"it is for another model: its {module} has {shapes}, and this one needs "
                f"{expected}. Serve the model that it was trained on."
            )
        self.unread.discard(module)
        down = factors["A"].float().movedim(1, -1).flatten(1)  # a convolution's, channels last
        return down, factors["B"].float().flatten(1).T * scale


class Adapters:
    """Layers take no step, so the runner says here which adapters the next ones are to use."""

    def __init__(
        self, specs: Sequence[AdapterSpec] = (), device: torch.device | str = "cpu"
    ) -> None:
        self._unloaded = [*map(_Adapter, specs)]
        self._numbers = torch.arange(len(specs) + 1, dtype=torch.int32, device=device)
        self._chosen: Tensor | int = 0

    def read(self, layer: StoredLinear) -> LoraSpec | None:
        """None if no adapter changes it. The head is left, since it sees only some tokens."""
        sources = {each.name: each for each in layer.sources if layer.role != "head"}
        found = [
            {name: pair for name, source in sources.items() if (pair := adapter.read(source))}
            for adapter in self._unloaded
        ]
        if not (groups := [name for name in sources if any(name in each for each in found)]):
            return None
        ranks = (max((len(a) for a, _ in each.values()), default=0) for each in found)
        starts = [0, 0, *accumulate(rank + -rank % RANK_MULTIPLE for rank in ranks)]
        edges = [0, *accumulate(len(each.rows) for each in layer.sources)]
        columns = layer.columns or range(torch.Size(layer.sources[0].shape[1:]).numel())
        down = torch.zeros(starts[-1], len(groups), len(columns))
        up = torch.zeros(starts[-1], edges[-1])
        for first, pairs in zip(starts[1:], found, strict=False):
            for name, (a, _) in pairs.items():
                down[first : first + len(a), groups.index(name)] = a[
                    :, columns.start : columns.stop
                ]
            for (name, _, rows), edge in zip(layer.sources, edges, strict=False):
                if name in pairs:
                    b = pairs[name][1][:, rows.start : rows.stop]
                    up[first : first + len(b), edge : edge + len(rows)] = b * layer.scale
        segments, at = [], 0
        for name, run in groupby(layer.sources, key=lambda each: each.name):
            start, at = at, at + sum(len(each.rows) for each in run)
            segments += [Segment(start, at, groups.index(name))] if name in groups else []
        return LoraSpec(down, up, starts, segments, layer.activation, layer.gated)

    def finish_loading(self) -> None:
        """Raises unless every tensor has found its layer."""
        for adapter in self._unloaded:
            if unread := sorted(adapter.unread):
                raise adapter.spec.refusal(
                    f"it changes {len(unread)} layer(s) that this model lacks, or that take no "
                    f"adapter here: {', '.join(unread[:MAX_NAMES_SHOWN])}. Those are the head, "
                    "embeddings, routed experts, and an encoder that --limit-mm-per-prompt turns "
                    f"off. If this is the model that it was trained on: {MERGE}"
                )
        self._unloaded = []

    @contextmanager
    def using(self, slots: Tensor | int) -> Generator[None]:
        """One slot for all tokens, or int32 [tokens] at an address that a recording can keep."""
        self._chosen = slots
        try:
            yield
        finally:
            self._chosen = 0

    def slots(self, tokens: int) -> Tensor:
        if isinstance(chosen := self._chosen, int):
            return self._numbers[chosen].expand(tokens)
        if len(chosen) != tokens:
            raise RuntimeError(f"an adapted layer got {tokens} rows for {len(chosen)} tokens")
        return chosen
