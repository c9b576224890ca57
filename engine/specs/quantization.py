"""Reads how a checkpoint's linear layers are quantized, and refuses what cannot run."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ...kernels.formats import FP8_BLOCK, Role
from ..checkpoint import Checkpoint
from ..errors import StartupError
from .settings import Settings

SUPPORTED = (
    "AWQ (4-bit, GEMM packing), GPTQ (4 and 8 bits), "
    "compressed-tensors with integer weights (w8a8, w8a16, w4a16), "
    f"and FP8 (e4m3, scaled by tensor, by channel or in blocks of {FP8_BLOCK} inputs)"
)
# The values of --quantization that only a quantized checkpoint can honour.
METHODS = ("awq", "gptq", "compressed-tensors")


class QuantizationSpec(Struct, frozen=True, kw_only=True):
    """How quantized layers are stored. Only a layer's tensors show whether it is quantized."""

    method: Literal["awq", "gptq", "compressed-tensors", "fp8"]
    bits: Literal[4, 8]
    group_size: Annotated[int, Meta(ge=1)] | None  # inputs that share a scale; None for all
    symmetric: bool
    zero_offset: int = 0  # added to each stored zero point
    act_order: bool = False  # whether a group's inputs are not contiguous (GPTQ's desc_act)
    int8_activations: bool = False
    fp8: bool = False  # the codes are e4m3 floats
    fp8_activations: bool = False
    block_rows: Annotated[int, Meta(ge=1)] = 1  # outputs that share an FP8 scale
    roles: tuple[Role, ...] = ("decoder",)  # what the plan and dummy weights take to be quantized

    @property
    def name(self) -> str:
        groups = f" g{self.group_size}" if self.group_size else ""
        method = f"{self.method} fp8" if self.fp8 and self.method != "fp8" else self.method
        activations = 8 if self.int8_activations or self.fp8_activations else 16
        return f"{method} w{self.bits}a{activations}{groups}"


class _UnsupportedError(Exception):
    """Names the setting that cannot be honoured."""


def read_quantization(
    config: Settings, checkpoint: Checkpoint, requested: str
) -> QuantizationSpec | None:
    """`config` is the whole of config.json, and `requested` the value of --quantization."""
    settings = _find_settings(config, checkpoint)
    if not settings:
        if requested in METHODS:
            raise StartupError(
                f"--quantization is {requested}, but {checkpoint.name} is not quantized. "
                f"Leave the option out, or give a quantized checkpoint. Supported: {SUPPORTED}."
            )
        return None
    try:
        method = str(settings.get("quant_method")).lower()
        _require("quant_method", method, *METHODS, "fp8")
        readers = {"awq": _read_awq, "gptq": _read_gptq, "fp8": _read_fp8}
        read = readers.get(method, _read_compressed_tensors)
        spec = msgspec.convert({"method": method} | read(settings), QuantizationSpec)
    except (_UnsupportedError, AttributeError, TypeError, msgspec.ValidationError) as error:
        raise StartupError(
            f"Cannot run the quantization of {checkpoint.name}: {error}. Supported: {SUPPORTED}."
        ) from None
    # LMDeploy's "hf" says that a checkpoint is not quantized, as "none" does.
    if requested not in ("auto", "int8", spec.method) and not (requested == "fp8" and spec.fp8):
        raise StartupError(
            f"--quantization is {requested}, but {checkpoint.name} is {spec.method}. "
            f"Leave the option out: the checkpoint names its format. Supported: {SUPPORTED}."
        )
    return spec


def _find_settings(config: Settings, checkpoint: Checkpoint) -> Settings:
    for part in (config, config.get("llm_config"), config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(part, dict) and part.get(key):
                return part[key]
    separate = checkpoint.read_json("quantize_config.json")  # AutoGPTQ's
    return separate and {"quant_method": "gptq"} | separate


def _read_awq(settings: Settings) -> Settings:
    _require("bits", settings.get("bits", 4), 4)
    _require("version", str(settings.get("version", "gemm")).lower(), "gemm")
    _require("format", str(settings.get("format") or "gemm").lower(), "gemm")
    _require("zero_point", settings.get("zero_point", True), True)
    if settings.get("backend") == "llm-awq":  # it packs differently, whatever `version` says
        raise _UnsupportedError("its backend is llm-awq")
    return {
        "bits": 4,
        "group_size": _group_size(settings.get("group_size", 128)),
        "symmetric": False,
    }


def _read_gptq(settings: Settings) -> Settings:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require("checkpoint_format", layout, "gptq", "gptq_v2")
    _require("bits", settings.get("bits"), 4, 8)
    _require("is_marlin_format", settings.get("is_marlin_format", False), False)
    _require("pack_dtype", settings.get("pack_dtype", "int32"), "int32")
    _require("dynamic", settings.get("dynamic") or None, None)  # per-layer overrides
    return {
        "bits": settings["bits"],
        "group_size": _group_size(settings.get("group_size", 128)),
        "symmetric": settings.get("sym", True),
        "zero_offset": int(layout == "gptq"),
        "act_order": bool(settings.get("desc_act")),
    }


def _read_fp8(settings: Settings) -> Settings:
    _require("fmt", settings.get("fmt") or "e4m3", "e4m3")
    _require("scale_fmt", settings.get("scale_fmt") or "float", "float", "ue8m0")
    _require("activation_scheme", settings.get("activation_scheme", "dynamic"), "dynamic", "static")
    _require("kv_cache_scheme", settings.get("kv_cache_scheme"), None)
    _require("modules_to_convert", settings.get("modules_to_convert") or None, None)  # embeddings
    ignored = settings.get("modules_to_not_convert") or settings.get("ignored_layers")
    scheme = _fp8_scheme("weight_block_size", settings.get("weight_block_size"), activations=True)
    return scheme | _fp8_roles(ignored)


def _read_compressed_tensors(settings: Settings) -> Settings:
    layouts = ("int-quantized", "pack-quantized", "naive-quantized", "float-quantized")
    _require("format", settings.get("format"), *layouts)
    _require("kv_cache_scheme", settings.get("kv_cache_scheme"), None)
    _require("transform_config", settings.get("transform_config") or None, None)
    sparsity = settings.get("sparsity_config") or {}
    _require("sparsity format", sparsity.get("format", "dense"), "dense")
    groups = (settings.get("config_groups") or {}).values()
    schemes = [_read_scheme(group) for group in groups]
    if not schemes or any(scheme != schemes[0] for scheme in schemes):
        raise _UnsupportedError("its config_groups do not name one scheme for all layers")
    if schemes[0].get("fp8"):
        _require("format for FP8", settings["format"], "float-quantized", "naive-quantized")
        every_layer = any("Linear" in group.get("targets", ()) for group in groups)
        return schemes[0] | _fp8_roles(settings.get("ignore") if every_layer else None)
    _require("format for integers", settings["format"], *layouts[:-1])
    if schemes[0]["bits"] == 4:
        _require("format for 4 bits", settings["format"], "pack-quantized")
    return schemes[0]


def _read_scheme(group: Settings) -> Settings:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    _require("output_activations", group.get("output_activations"), None)
    if weights.get("type") == "float":
        return _read_float_scheme(weights, inputs)
    _require("weight type", weights.get("type", "int"), "int")
    _require("weight num_bits", weights.get("num_bits"), 4, 8)
    _require("weight strategy", weights.get("strategy"), "tensor", "channel", "group")
    if inputs:
        _require("activation type", inputs.get("type", "int"), "int")
        _require("activation num_bits", inputs.get("num_bits"), 8)
        _require("dynamic setting for activations", inputs.get("dynamic", False), True)
    return {
        "bits": weights["num_bits"],
        "group_size": weights.get("group_size") if weights["strategy"] == "group" else None,
        "symmetric": weights.get("symmetric", True),
        "act_order": weights.get("actorder") in ("group", "dynamic", True),
        "int8_activations": bool(inputs),
    }


def _read_float_scheme(weights: Settings, inputs: Settings | None) -> Settings:
    strategy = weights.get("strategy")
    _require("float weight num_bits", weights.get("num_bits"), 8)
    _require("FP8 weight strategy", strategy, "tensor", "channel", "group", "block")
    _require("symmetric setting for FP8", weights.get("symmetric", True), True)
    _require("actorder for FP8", weights.get("actorder") or None, None, "weight", "static")
    if inputs:
        _require("activation type", inputs.get("type", "int"), "float")
        _require("activation num_bits", inputs.get("num_bits"), 8)
    blocks = {
        "block": weights.get("block_structure") or [],
        "group": [1, weights.get("group_size")],
    }
    return _fp8_scheme("FP8 block", blocks.get(str(strategy)), activations=bool(inputs))


def _fp8_scheme(key: str, block: list[int] | None, activations: bool) -> Settings:
    """`block` is the [outputs, inputs] that share a scale, or None for a row or more."""
    if block is not None and list(block[1:]) != [FP8_BLOCK]:
        raise _UnsupportedError(f"its {key} is {block}")
    rows, inputs = block or (1, None)
    shape = {"bits": 8, "group_size": inputs, "block_rows": rows, "symmetric": True}
    return shape | {"fp8": True, "fp8_activations": activations}


def _fp8_roles(ignored: list[str] | None) -> Settings:
    """The encoder is quantized too if the layers left out are listed, and none of them is its."""
    spared = not ignored or any("visual" in name or "vision" in name for name in ignored)
    return {} if spared else {"roles": ("decoder", "vision")}


def _group_size(value: int) -> int | None:
    return None if value == -1 else value


def _require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise _UnsupportedError(f"its {key} is {value}")
