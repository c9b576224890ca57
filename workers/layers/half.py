"""The interface of a decoder layer's two halves, and the names of their tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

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


class Half(ABC):
    """A mixer or an MLP: a residual branch, with its norm. A `HalfSpec` describes it.

    It is built from that spec, its layer's index, the weights of all layers, and the tensor names.
    """

    extra_kv_bytes = 0  # for each token, if its weights need a wider cache than its spec plans

    def allocate_cache(self, blocks: int, rows: int) -> None:  # noqa: B027 (most keep nothing)
        """Allocates its KV cache, and any state that it keeps for each sequence."""

    @abstractmethod
    def __call__(self, x: Tensor, step: StepInputs) -> Tensor:
        """Returns x + branch(norm(x)), for x [tokens, width], which it may overwrite."""
