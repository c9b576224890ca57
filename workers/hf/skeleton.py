"""Builds transformers' model without its weights, and tells its parts apart."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from ...engine.checkpoint import Checkpoint
from ...engine.errors import StartupError
from ...engine.specs.settings import architecture_of, merge_settings
from ...kernels.formats import Role

GENERATORS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)


def build_skeleton(
    checkpoint: Checkpoint, overrides: dict[str, Any], dtype: torch.dtype
) -> PreTrainedModel:
    """Its parameters are on the meta device. Its buffers, such as RoPE's, are real."""
    transformers.utils.logging.set_verbosity_error()
    model_class, config = read_class_and_config(checkpoint, overrides)
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    return model.eval().requires_grad_(False)


def read_class_and_config(
    checkpoint: Checkpoint, overrides: dict[str, Any]
) -> tuple[type[PreTrainedModel], Any]:
    settings = merge_settings(checkpoint.read_json("config.json", required=True), overrides)
    architecture = architecture_of(settings)
    # Some were published before transformers settled on their capitals.
    names = {name.lower(): name for each in GENERATORS for name in each.values()}
    if architecture.lower() not in names:
        raise StartupError(
            f"The architecture of {checkpoint.name} is {architecture}, which is neither a native "
            f"family nor a generative model of transformers {transformers.__version__}, and a "
            "checkpoint's own code is never run. Upgrade transformers, or look for a version of "
            "the model that was converted for it."
        )
    model_class = getattr(transformers, names[architecture.lower()])
    # The last two may name kernels on the hub, which are code too.
    for key in ("auto_map", "attn_implementation", "_attn_implementation"):
        settings.pop(key, None)
    return model_class, model_class.config_class.from_dict(settings)


def set_parameters(model: nn.Module, value_of: Callable[[nn.Module, str, Tensor], Tensor]) -> None:
    """`value_of` is given a parameter's module, its full name, and what it is now."""
    for path, module in model.named_modules():
        for name, old in [*module.named_parameters(recurse=False)]:
            value = value_of(module, f"{path}.{name}".lstrip("."), old)
            setattr(module, name, nn.Parameter(value, requires_grad=False))


def placeholder(like: Tensor, device: torch.device | str) -> Tensor:
    """Takes no memory. Code that reads a packed layer's weights gets NaN, not a wrong answer."""
    return torch.full((), torch.nan, dtype=like.dtype, device=device).expand(like.shape)


def decoder_of(model: PreTrainedModel) -> nn.Module:
    """The language model, from embeddings to hidden states."""
    decoder: Any = model
    while hasattr(decoder, "get_decoder") and (inner := decoder.get_decoder()) is not decoder:
        decoder = inner
    return decoder.base_model if decoder is model else decoder


def is_routed(module: nn.Module) -> bool:
    """Whether it is a stack of experts, behind transformers' interface for those."""
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def linear_roles(model: PreTrainedModel) -> dict[nn.Linear, Role]:
    """Of the plain linear layers. A subclass may do anything, so it is left to PyTorch."""
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    roles: dict[Any, Role] = dict.fromkeys(model.modules(), "connector")
    roles |= {module: "vision" for stack in stacks for module in stack.modules()}
    roles |= dict.fromkeys(decoder_of(model).modules(), "decoder")
    roles[model.get_output_embeddings()] = "head"
    return {module: role for module, role in roles.items() if type(module) is nn.Linear}
