"""A vision-language network on one back end, run one sequence at a time with no engine."""

from typing import Any

import torch
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.protocol import BLOCK_SIZE
from ...engine.specs import read_spec
from ...kernels.ops import Ops, PagedBatch
from ...workers.layers import StepInputs
from ...workers.models import load_network
from ...workers.models.decoder import Decoder

MAX_ANSWER_TOKENS = 160
CACHE_BLOCKS = 128


class BareModel:
    def __init__(self, checkpoint: Checkpoint, ops: Ops[Any, Any]) -> None:
        network = load_network(checkpoint, read_spec(checkpoint), ops)
        assert network.vision is not None and isinstance(network.decoder, Decoder)
        self._vision, self._decoder = network.vision, network.decoder
        self._decoder.allocate_cache(CACHE_BLOCKS, rows=1)

    def embed(self, ids: Tensor, is_image: Tensor, tiles: Tensor) -> Tensor:
        features = self._vision(list(tiles.split(1)))
        return self._decoder.embed(ids).index_put_((is_image,), features)

    def answer(self, prompt: Tensor, stop_id: int) -> list[int]:
        ids: list[int] = []
        x, start = prompt.clone(), 0
        while len(ids) < MAX_ANSWER_TOKENS and stop_id not in ids:
            ids.append(int(self._decoder.logits(self._hidden_states(x, start)[-1:]).argmax()))
            x, start = self._decoder.embed(torch.tensor(ids[-1:])), start + len(x)
        return ids

    def logprobs(self, prompt: Tensor, answer: list[int]) -> Tensor:
        """Teacher-forced: the distribution before each token of the answer."""
        x = torch.cat([prompt, self._decoder.embed(torch.tensor(answer))[:-1]])
        return self._decoder.logits(self._hidden_states(x, 0)[-len(answer) :]).log_softmax(-1)

    def share_predicted(self, prompt: Tensor, truth: list[int]) -> float:
        """Teacher-forced top-1 accuracy on `truth`."""
        return (
            (self.logprobs(prompt, truth).argmax(-1) == torch.tensor(truth)).float().mean().item()
        )

    def _hidden_states(self, x: Tensor, start: int) -> Tensor:
        positions = torch.arange(start, start + len(x), dtype=torch.int32)
        batch = PagedBatch(
            query_starts=torch.tensor([0, len(x)], dtype=torch.int32),
            context_lengths=positions[-1:] + 1,
            table_rows=torch.zeros(1, dtype=torch.int32),
            block_tables=torch.arange(CACHE_BLOCKS, dtype=torch.int32)[None],
            slots=positions,
        )
        assert start + len(x) <= CACHE_BLOCKS * BLOCK_SIZE
        return self._decoder(x, StepInputs(self._decoder.cos_sin(positions), batch))
