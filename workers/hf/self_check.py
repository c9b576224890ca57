"""At start-up, the served model must give the logits of transformers' own forward."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...engine.errors import StartupError
from ...engine.hf_processor import process, process_blank, sample_image
from ...engine.protocol import Chunk, Encode, EncoderItem, Limits, MediaSpan, NewRow, Sampling
from ...engine.scheduler.blocks import blocks_for
from ...engine.sizing.host import usable_cores
from ..encoder import MediaEmbeddings
from ..forward import ForwardPass
from ..loading.weights import Weights
from ..models.network import Network
from ..rows import RowTable
from .decoder import padded
from .encoder import as_tensors
from .modules import Stored

SAMPLE_TOKENS = 24  # of a text model's prompt
COMPARED_TOKENS = 6
# Mean KL divergences. On real weights, int8 is at about 0.001.
MAX_EXACT_KL, MAX_ROUNDED_KL = 1e-5, 0.1


class SelfCheck:
    """Runs the reference as it is made, before any of the model's modules have been replaced."""

    def __init__(self, model: PreTrainedModel, stored: Stored, weights: Weights) -> None:
        self._weights, spec, ops = weights, weights.spec, weights.ops
        self._items, self._spans = [], []
        if spec.vision and spec.hf and (processor := spec.hf.processor):
            size = process_blank(processor, processor.sample_size, spec.vision.max_item_tokens).size
            image = process(processor, sample_image(size))
            inputs, length = image.inputs, len(image.span)
            self._items = [EncoderItem(b"sample", np.empty(0), 1, length, inputs)]
            self._spans = [MediaSpan(b"sample", image.span.start, length, image.grid)]
        else:
            count = min(SAMPLE_TOKENS, spec.decoder.max_positions)
            ids = np.random.default_rng(0).integers(spec.decoder.vocab_size // 2, size=(1, count))
            inputs = {"input_ids": ids}
        self._tokens = inputs["input_ids"][0].tolist()
        self._compared = 1 if spec.decoder.two_way_prompts else COMPARED_TOKENS
        if any(each.soft_cap for each in spec.decoder.attentions):
            model.set_attn_implementation("eager")  # PyTorch's attention has no cap
        with self._reading_weights(model, stored):
            logits = model(**as_tensors(inputs, ops.device, ops.dtype)).logits[0]
        self._expected = padded(logits, spec.decoder.vocab_size)

    def require_equal(self, network: Network) -> None:
        weights = self._weights
        ours, theirs = (x.float().log_softmax(-1) for x in (self._run(network), self._expected))
        divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()
        exact = weights.ops.numerics.is_exact
        if not divergence <= (MAX_EXACT_KL if exact else MAX_ROUNDED_KL):
            fix = "Please report this" if exact else "Try --dtype float32"
            raise StartupError(
                f"{weights.checkpoint.name} failed its check: served, it does not give the logits "
                f"of transformers' own forward (KL divergence {divergence:.3g}). {fix}."
            )

    def _run(self, network: Network) -> Tensor:
        """As the engine would: in chunks, and behind another sequence in the same steps."""
        spec = replace(self._weights.spec, pooling=None)  # the logits cover its hidden states
        ops, tokens = self._weights.ops, self._tokens
        length, decoder = len(tokens), spec.decoder
        count = blocks_for(length)
        limits = Limits(
            max_model_len=length,
            kv_blocks=2 * count,
            step_sequences=2,
            step_tokens=2 * length,
            two_way_tokens=length * decoder.is_two_way,
            two_way_prompts=decoder.two_way_prompts,
            window=decoder.window,
            window_blocks=2 * count,
        )
        network.decoder.allocate_cache(2 * count + 1, 3, 2 * count + 1)
        rows = RowTable(limits, ops.device)
        media = MediaEmbeddings(network, spec, ops, self._weights.ranks)
        forward = ForwardPass(network, spec, ops, limits, rows, media, shapes=[])
        if self._items:
            media.encode(Encode(self._items))
        stops = [*range(length + 1 - self._compared, length + 1)]
        stops = stops if decoder.is_two_way else [stops[0] // 2, *stops]
        for row, (own, spans) in enumerate([(tokens[-len(stops) :], []), (tokens, self._spans)]):
            new = NewRow(row, own, len(own), spans, Sampling(max_tokens=1))
            rows.assign(new, network.positions(spans), None)
        logits = []
        for step, (start, stop) in enumerate(pairwise([0, *stops])):
            chunks = []
            for row, bounds in enumerate([(step, step + 1), (start, stop)]):
                blocks = [] if step else [*range(row * count, (row + 1) * count)]
                chunks.append(Chunk(row, *bounds, blocks, new_window_blocks=blocks))
            logits.append(forward(chunks)[1].clone())
        return torch.stack(logits[-self._compared :])

    @contextmanager
    def _reading_weights(self, model: PreTrainedModel, stored: Stored) -> Generator[None]:
        """Gives each layer its weights only while it runs, since all of them might not fit."""
        ops, threads, placeholders = self._weights.ops, torch.get_num_threads(), {}

        def give(module: nn.Module, _: object) -> None:
            placeholders[module] = dict(module._parameters)
            for name, tensor in stored[module].items():
                setattr(module, name, nn.Parameter(tensor.to(ops.device, ops.dtype), False))

        def take(module: nn.Module, *_: object) -> None:
            module._parameters.update(placeholders.pop(module))

        def report(*_: object) -> None:
            self._weights.report_progress()

        head: Any = model.get_output_embeddings()
        hooks = [head.register_forward_pre_hook(partial(_last_rows, self._compared))]
        hooks += [module.register_forward_pre_hook(give) for module in stored]
        hooks += [module.register_forward_hook(take) for module in stored]
        hooks += [module.register_forward_hook(report) for module in model.modules()]
        with ExitStack() as stack:
            for hook in hooks:
                stack.callback(hook.remove)
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(usable_cores())
            yield


def _last_rows(count: int, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    return arguments[0][:, -count:]
