"""Loads a checkpoint into transformers' model, and then puts our kernels behind it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from ...engine.errors import StartupError
from ..loading.weights import MAX_NAMES_SHOWN, DummyWeights, Weights
from ..models.network import Network
from ..models.positions import consecutive_positions, grid_positions
from .decoder import HfDecoder
from .encoder import HfEncoder
from .modules import Stored, use_kernels
from .passes import install_hooks
from .recognition import experts_activation
from .self_check import SelfCheck
from .skeleton import (
    build_skeleton,
    linear_roles,
    placeholder,
    read_class_and_config,
    set_parameters,
)


def load_hf(weights: Weights, check: bool) -> Network:
    """With `check`, it must then give the logits of transformers' own forward."""
    spec, ops = weights.spec, weights.ops
    assert spec.hf
    model = build_skeleton(weights.checkpoint, spec.hf.overrides, ops.dtype)
    roles, dummy = linear_roles(model), isinstance(weights, DummyWeights)
    stored = _fill(model, weights, {*roles, *filter(experts_activation, model.modules())})
    self_check = SelfCheck(model, stored, weights) if check and not dummy else None
    if not spec.vision:
        stored = {m: x for m, x in stored.items() if roles.get(m) not in ("vision", "connector")}  # pyright: ignore[reportArgumentType]
    use_kernels(model, stored, roles, weights)
    install_hooks(model)
    on_grid = spec.hf.position_axes > 1
    network = Network(
        HfDecoder(model, weights),
        HfEncoder(model, weights) if spec.vision else None,
        partial(grid_positions, per_second=None) if on_grid else consecutive_positions,
        recordable=False,
    )
    if self_check:
        self_check.require_equal(network)
    return network


def _fill(model: PreTrainedModel, weights: Weights, packed: set[nn.Module]) -> Stored:
    """Moves the model to the device, but for the `packed` layers, whose tensors it returns."""
    ops, stored, moved = weights.ops, Stored(), dict[Tensor, Tensor]()
    tensors = None if isinstance(weights, DummyWeights) else _converted_tensors(weights)

    def value_of(module: nn.Module, name: str, meta: Tensor) -> Tensor:
        tensor = weights.read(name, *meta.shape) if tensors is None else tensors[name]
        if module in packed:
            stored.setdefault(module, {})[name.rpartition(".")[2]] = tensor
            return placeholder(meta, ops.device)
        if meta not in moved:  # tied ones stay so
            moved[meta] = tensor.to(ops.device, meta.dtype, copy=True)
            weights.report_progress()
        return moved[meta]

    set_parameters(model, value_of)
    for name, buffer in [*model.named_buffers(remove_duplicate=False)]:
        path, _, own = name.rpartition(".")
        value = (tensors or {}).get(name, buffer).to(ops.device, buffer.dtype, copy=True)
        setattr(model.get_submodule(path), own, value)
    return stored


def _converted_tensors(weights: Weights) -> dict[str, Tensor]:
    """Under the model's names, which transformers may have changed since they were saved.

    Those that it only renames stay memory-mapped.
    """
    assert weights.spec.hf
    model_class, config = read_class_and_config(weights.checkpoint, weights.spec.hf.overrides)
    tensors = weights.read_all()
    dtype = max(tensors.values(), key=Tensor.numel).dtype
    if len({x.dtype for x in tensors.values() if x.is_floating_point()}) > 1:
        dtype = torch.float32 if weights.ops.numerics.is_exact else dtype
    previous = transformers_logging.set_tqdm_hook(partial(_reporting, weights.report_progress))
    try:
        loaded: Any = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    finally:
        transformers_logging.set_tqdm_hook(previous)
    model, report = loaded
    faults = {
        "lacks tensors that its config.json implies": report["missing_keys"],
        "has tensors that its config.json does not account for": report["unexpected_keys"],
        "has tensors of other shapes than its config.json implies": [
            name for name, *_ in report["mismatched_keys"]
        ],
    }
    for fault, names in faults.items():
        if names:
            shown = ", ".join(sorted(names)[:MAX_NAMES_SHOWN])
            raise StartupError(f"{weights.checkpoint.name} {fault}, {len(names)} in all: {shown}.")
    return model.state_dict()


def _reporting(report: Callable[[], None], _: object, arguments: Any, __: object) -> Iterable[Any]:
    """In place of a progress bar."""
    for each in arguments[0]:
        yield each
        report()
