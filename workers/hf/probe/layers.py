"""The decoder's layers: each one's mask and KV cache, and what they all cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ....engine.specs import DecoderSpec, LayerSpec, RopeSpec
from ....engine.specs.decoder import BareAttentionSpec, CountedSpec
from ....engine.specs.hf import HfSpec
from ....kernels.formats import MAX_HEAD_DIM
from ..decoder import position_ids
from ..recognition import experts_activation
from ..skeleton import decoder_of, is_routed, linear_roles
from . import Unservable
from .tracing import AttentionCall, Trace, is_close

SAMPLE_TOKENS = 16
LAYER_TYPES = {"full_attention", "sliding_attention"}


def check_config(config: Any) -> None:
    """Refusals that need no experiment. Some of these kinds differ only far into a long prompt."""
    if config.is_encoder_decoder:
        raise Unservable("it is an encoder-decoder")
    if others := {*(getattr(config.get_text_config(), "layer_types", None) or ())} - LAYER_TYPES:
        raise Unservable(f"its decoder has layers of the kind {min(others)}")


def trace_text(model: PreTrainedModel, spec: HfSpec) -> Trace:
    """The engine packs all sequences in one row, so only a token's position may matter."""
    generator, rows = np.random.default_rng(0), slice(None)
    ids = generator.integers(model.get_input_embeddings().weight.shape[0] // 2, size=SAMPLE_TOKENS)  # pyright: ignore[reportIndexIssue]
    trace = Trace.of(model, {"input_ids": ids[None]}, whole=True, head_rows=rows)
    if not trace.attentions:
        raise Unservable("its decoder does not go through transformers' attention interface")
    if not trace.logits.isfinite().all():
        raise Unservable("it reads the weights of a linear layer without calling it")
    order = generator.permutation(SAMPLE_TOKENS)
    positions = position_ids(torch.tensor(order).expand(3, -1), spec).numpy()
    inputs = {"input_ids": ids[None, order], "position_ids": positions}
    shuffled = Trace.of(model, inputs, whole=True, head_rows=rows)
    # Clamped, since some models rule tokens out with the lowest float.
    if not is_close(*(x.clamp(min=-1e4) for x in (shuffled.logits, trace.logits[order]))):
        raise Unservable(
            "its tokens affect each other outside attention, or by their place in a batch"
        )
    return trace


def describe_decoder(
    model: PreTrainedModel, trace: Trace, image: range | None, top_k: int
) -> DecoderSpec:
    """From a whole trace. `image` is where its prompt has one."""
    width = int(model.get_output_embeddings().weight.shape[1])  # pyright: ignore[reportOptionalMemberAccess, reportIndexIssue]
    kinds = [_two_way_tokens(call, image) for call in trace.attentions]
    if len({*filter(None, kinds)}) > 1:
        raise Unservable("its layers differ in which tokens see later ones")
    two_way_prompts = any(kind and kind != image for kind in kinds)
    windows = [call.window or 0 for call in trace.attentions]
    config = model.config.get_text_config()
    # The sample may be shorter than a window, which would then go unseen.
    if (getattr(config, "layer_types", None) or []).count("sliding_attention") > sum(
        map(bool, windows)
    ):
        raise Unservable("it has sliding windows of an unknown size")
    limits = [*_position_limits(config)]
    # Up to a window's length it changes nothing. The plan needs a layer that keeps all its blocks,
    # and the kernels' windows differ from transformers' among two-way tokens.
    if all(windows) or (two_way_prompts and any(windows)):
        limits, windows = [*limits, min(filter(None, windows))], [0] * len(windows)
    if not limits:
        raise Unservable(
            "its config.json has no max_position_embeddings. Give one in --hf-overrides"
        )
    rest = _rest_of_a_layer(model, width, len(windows), top_k)
    layers = [
        LayerSpec(_attention(call, trace, width, window, bool(kind)), rest)
        for call, window, kind in zip(trace.attentions, windows, kinds, strict=True)
    ]
    return DecoderSpec(
        vocab_size=trace.logits.shape[1],
        width=width,
        layers=tuple(layers),
        max_positions=min(limits),
        norm_eps=0.0,
        tied_head=True,  # the embedding table is among the layers' unquantized weights
        two_way_prompts=two_way_prompts,
    )


def _attention(
    call: AttentionCall, trace: Trace, width: int, window: int, two_way: bool
) -> BareAttentionSpec:
    for name, value in call.options.items():
        if isinstance(value, Tensor) and name != "position_ids" and trace[name] is None:
            raise Unservable(f"{call.module} attends with {name}, which the kernels do not take")
    dim = call.head_dim
    if dim % 2 or not call.value_dim <= dim <= MAX_HEAD_DIM:
        raise Unservable(f"{call.module} has keys of {dim} channels and values of {call.value_dim}")
    return BareAttentionSpec(
        width=width,
        norm_eps=0.0,
        heads=call.heads,
        kv_heads=call.kv_heads,
        head_dim=dim,
        rope=RopeSpec(dim, base=2.0, still_pairs=dim // 2),  # it turns nothing
        window=window,
        two_way=two_way,
        soft_cap=float(call.options.get("softcap") or 0),
    )


def _two_way_tokens(call: AttentionCall, image: range | None) -> range:
    """Those that see each other in this layer: none, the image's, or the whole prompt."""
    if call.window is not None:
        length = call.mask.shape[-1]
        index = torch.arange(length)
        ahead = index - index[:, None]
        for block in [range(0), *([image, range(length)] if image else [])]:
            inside = (index >= block.start) & (index < block.stop)
            visible = (ahead <= 0) | (inside & inside[:, None])
            if torch.equal(call.mask[0, 0], visible & (ahead > -(call.window or length))):
                return block
    raise Unservable(f"{call.module} has an attention mask of an unknown kind")


def _position_limits(config: Any) -> Iterator[int]:
    if declared := getattr(config, "max_position_embeddings", None):
        yield declared
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        # Beyond this its frequencies follow the longest sequence in the batch.
        if each.get("rope_type") == "longrope":
            yield (
                each.get("original_max_position_embeddings")
                or config.original_max_position_embeddings
            )


def _rest_of_a_layer(model: PreTrainedModel, width: int, layers: int, top_k: int) -> CountedSpec:
    decoder, roles = decoder_of(model), linear_roles(model)
    linears = [layer for layer, role in roles.items() if role == "decoder"]
    dense = sum(layer.weight.numel() for layer in linears)
    packed, active = dense, dense
    for experts in filter(is_routed, decoder.modules()):
        stacks = [*experts.parameters()]
        count = sum(each.numel() for each in stacks)
        packed += count * bool(experts_activation(experts))
        active += count * top_k // len(stacks[0])
    total = sum(each.numel() for each in decoder.parameters())
    widest = max((layer.out_features for layer in linears), default=width)
    return CountedSpec(
        width=width,
        norm_eps=0.0,
        weights=packed // layers,
        unquantized_weights=(total - packed) // layers,
        active_weights=max(active // layers, 1),
        activations=4 * widest + 4 * top_k * width,
    )
