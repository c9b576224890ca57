"""The places where we step into transformers' forward, and what one pass does there.

An encoder pass may pause in mid-layer while decoder passes run through the same model. So the
current pass is a context variable, of which each greenlet has its own.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from .skeleton import decoder_of

IMPLEMENTATION = "vergence"
# A decoder's arguments for DeepStack: which tokens are an image's, and what to add to them.
DEEPSTACK_MASK, DEEPSTACK_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"


class ReachedDecoder(Exception):
    """Ends a pass that wants only the decoder's inputs."""


class Pass:
    def run(self, model: PreTrainedModel, **inputs: Any) -> Tensor:
        """The logits of the `head_rows`."""
        token = _current.set(self)
        try:
            return model(**inputs, use_cache=False).logits[0]
        finally:
            _current.reset(token)

    def enter_decoder(self, inputs: dict[str, Any]) -> None:
        """Sees the language model's arguments, by name, and may change them."""

    def mask(self, **arguments: Any) -> Tensor | None:
        return sdpa_mask(**arguments)

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim]."""
        raise NotImplementedError

    def map_rows(self, compute: Callable[[Tensor], Tensor], x: Tensor, row_flops: float) -> Tensor:
        """Applies a function that treats each row of x by itself."""
        return compute(x)

    def did(self, flops: float) -> None:
        """PyTorch has done this much work."""

    def head_rows(self, hidden: Tensor) -> Tensor:
        """Of [1, tokens, width], the rows whose logits are wanted."""
        return hidden


_current: ContextVar[Pass] = ContextVar("pass")
current = _current.get


def install_hooks(model: PreTrainedModel) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = IMPLEMENTATION
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.register_forward_hook(_convolved)
    decoder = decoder_of(model)
    names = [*inspect.signature(decoder.forward).parameters]

    def enter(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        current().enter_decoder(inputs := dict(zip(names, arguments, strict=False)) | keywords)
        return (), inputs

    decoder.register_forward_pre_hook(enter, with_kwargs=True)
    head: Any = model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, hidden: current().head_rows(*hidden))


def _convolved(module: Any, _: object, output: Tensor) -> None:
    current().did(2 * output.numel() * module.weight[0].numel())


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    return current().attend(module, query, key, value, attention_mask, **options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **arguments: current().mask(**arguments))
