"""The decoder that all families share: Llama, with the options of Qwen2, Qwen3 and InternLM2."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...engine.specs import DecoderSpec
from ..layers.attention import (
    Embedding,
    Head,
    PagedAttention,
    load_attention_output,
    load_down,
    load_gate_up,
    load_qkv,
)
from ..layers.linear import Stack, StepInputs, load_norm
from ..layers.rotary import Rotary
from ..loading.weights import Weights


@dataclass(frozen=True)
class DecoderNames:
    """Where a checkpoint keeps a decoder's tensors. The defaults are Llama's."""

    embedding: str = "embed_tokens"
    attention_norm: str = "input_layernorm"
    qkv: Sequence[str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_by_kv_head: bool = False
    qk_norms: Sequence[str] = ("self_attn.q_norm", "self_attn.k_norm")
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: Sequence[str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


LLAMA = DecoderNames()


class Expert:
    """A block's linear layers: all that it does to a token by itself."""

    def __init__(self, weights: Weights, spec: DecoderSpec, names: DecoderNames) -> None:
        first, second = (
            load_norm(weights / name, "rms", spec.width, spec.norm_eps)
            for name in (names.attention_norm, names.mlp_norm)
        )
        self.qkv = load_qkv(
            weights, names.qkv, spec, first, bias=spec.qkv_bias, by_kv_head=names.qkv_by_kv_head
        )
        self._output = load_attention_output(weights, names.output, spec)
        self._gate_up = load_gate_up(weights, names.gate_up, spec, second)
        self._down = load_down(weights, names.down, spec)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self._output(attended, add_to=x)
        return self._down(self._gate_up(x), add_to=x)


class DecoderBlock:
    def __init__(self, weights: Weights, spec: DecoderSpec, names: DecoderNames) -> None:
        qk_norms = None
        if spec.qk_norm:
            query_norm, key_norm = (
                load_norm(weights / name, "rms", spec.head_dim, spec.norm_eps)
                for name in names.qk_norms
            )
            qk_norms = query_norm, key_norm
        self.attention = PagedAttention(weights, spec, qk_norms)
        self.expert = Expert(weights, spec, names)

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        return self.expert.finish(x, self.attention(self.expert.qkv(x), step))


class Decoder:
    def __init__(
        self, body: Weights, head: Weights, spec: DecoderSpec, names: DecoderNames = LLAMA
    ) -> None:
        self.embed = Embedding(body / names.embedding, spec)
        self.rotary = Rotary(spec, body.ops.device)
        self.blocks = Stack(
            body / "layers", spec.layers, lambda block: DecoderBlock(block, spec, names)
        )
        norm = load_norm(body / "norm", "rms", spec.width, spec.norm_eps)
        self.logits = Head(head, spec, norm, tie=self.embed)

    def allocate_cache(self, blocks: int) -> None:
        for block in self.blocks:
            block.attention.allocate(blocks)

    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        """Embeddings [tokens, width], which it overwrites, to the states that `logits` takes."""
        for block in self.blocks:
            x = block(x, step)
        return x
