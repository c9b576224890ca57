"""Turns a step's hidden states into embeddings, in place of sampling."""

from itertools import accumulate

import torch
from torch import Tensor

from ..engine.protocol import Chunk, Fault, Sample
from ..engine.specs.pooling import PoolingSpec
from .hardware.transfer import Download, upload
from .rows import RowTable
from .sampling.step import PendingStep


class PoolingStep(PendingStep):
    """Every chunk gives a vector, which shows if it is finite. That of a row's last is kept."""

    def __init__(
        self, hidden: Tensor, chunks: list[Chunk], rows: RowTable, spec: PoolingSpec
    ) -> None:
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        if spec.mode == "last":
            vectors = hidden[upload([*accumulate(lengths)], hidden.device) - 1].float()
        else:
            for chunk, states in zip(chunks, hidden.split(lengths), strict=True):
                rows[chunk.row].hidden_sum += states.sum(0, dtype=torch.float32)
            means = (torch.as_tensor(rows[each.row].hidden_sum) / each.stop for each in chunks)
            vectors = torch.stack([*means])
        self._ending = [chunk.row if rows[chunk.row].ends_with(chunk) else None for chunk in chunks]
        super().__init__(Download(hidden.device, vectors.isfinite().all(1), vectors))

    def _read(self) -> list[list[Sample] | Fault]:
        finite, vectors = self._download.tensors()
        for row, vector in zip(self._ending, vectors.numpy(), strict=True):
            if row is not None:
                self._embeddings[row] = vector.tobytes()
        return [[] if each else "corrupt" for each in finite.tolist()]
