"""The interface of a decoder layer's two halves, and the names of their tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...engine.specs import HalfSpec
from ...kernels.ops import Norm
from ..loading.weights import Weights
from .step_inputs import StepInputs


@dataclass(frozen=True)
class DecoderNames:
    """Where a checkpoint keeps a decoder's tensors. The defaults are Llama's."""

    embedding: str = "embed_tokens"
    attention_norm: str = "input_layernorm"
    # Three tensors, or one that holds all of q, then k, then v.
    qkv: Sequence[str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_by_kv_head: bool = False  # the one tensor holds each KV head's q, k and v in turn instead
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: Sequence[str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    # On the outputs of the two halves, if their specs say so.
    post_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")
    norms_from_zero: bool = False  # a norm's stored weight is its gain minus 1

    def load_norm(self, weights: Weights, width: int, eps: float) -> Norm:
        weight = weights.load("weight", width)
        # In float32, since 16 bits would round the sum.
        return Norm("rms", 1 + weight.float() if self.norms_from_zero else weight, None, eps)

    def load_post_norm(self, layer: Weights, spec: HalfSpec, half: int) -> Norm | None:
        if not spec.post_norm:
            return None
        return self.load_norm(layer / self.post_norms[half], spec.width, spec.norm_eps)


class Half(ABC):
    """A mixer or an MLP: a residual branch, with its norm. A `HalfSpec` describes it.

    It is built from that spec, its layer's index, the weights of all layers, and the tensor names.
    """

    extra_kv_bytes = 0  # for each token, if its weights need a wider cache than its spec plans
    windowed = False  # whether its blocks are those of the sliding windows' pool

    def allocate_cache(self, blocks: int, rows: int) -> None:  # noqa: B027 (most keep nothing)
        """Allocates its KV cache, and any state that it keeps for each sequence."""

    def copy_state(self, source: int, target: int) -> None:  # noqa: B027
        """Copies one row's recurrent state to another row."""

    @abstractmethod
    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        """Returns x + branch(norm(x)), for x [tokens, width], which it may overwrite."""
