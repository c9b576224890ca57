"""PEFT's LoRA adapters: all that can be checked before their tensors are read."""

import logging
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ..checkpoint import Checkpoint
from ..config import Count, EngineConfig
from ..errors import StartupError

CONFIG = "adapter_config.json"
WEIGHTS_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
MERGE = "Merge it into the weights with PEFT's merge_and_unload, and serve that folder."

# These only describe the adapter, steered its training, or chose the layers that its tensors name.
# Any setting that is neither here nor read below must be off, so a new variant is refused too.
HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "target_modules", "task_type", "unsloth_fixed",
    "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio",  # ms-swift's
}  # fmt: skip
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the rest change the base too
}
# What a quantized copy adds to a model's name.
COPY_SUFFIXES = re.compile(
    r"([-_.](awq|gptq|fp8|bnb|unsloth|bf16|int\d|\dbit|w\da\d+|dynamic|quantized|hf))+$"
)

logger = logging.getLogger("vergence")


class Scaling(Struct, frozen=True):
    r: Count = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] | None = None
    alpha_pattern: dict[str, float] | None = None

    def of(self, module: str) -> tuple[int, float]:
        """A layer's rank, and the factor on its update."""
        rank = _by_pattern(self.rank_pattern, module, self.r)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


class AdapterSpec(Struct, frozen=True):
    name: str
    file: str
    file_bytes: int
    scaling: Scaling
    source: Checkpoint

    def refusal(self, reason: str) -> StartupError:
        return _refusal(self.name, reason)


def read_adapters(config: EngineConfig, base: Checkpoint) -> tuple[AdapterSpec, ...]:
    """Downloads them too, since they are small. Adapter i has the slot i + 1."""
    return tuple(_read(name, path, base) for name, path in config.adapter_paths.items())


def _read(name: str, path: str, base: Checkpoint) -> AdapterSpec:
    folder = Checkpoint.open(path)
    if not (settings := folder.read_json(CONFIG)):
        raise _refusal(name, f"{path} has no {CONFIG}. Give the folder that PEFT saved.")
    for key in sorted(settings.keys() - HARMLESS - {*Scaling.__struct_fields__}):
        if (value := settings[key]) and value not in SUPPORTED_VALUES.get(key, ()):
            raise _refusal(
                name, f"it sets {key} to {value!r:.100}, which is not plain LoRA. {MERGE}"
            )
    try:
        scaling = msgspec.convert(settings, Scaling)
        scaling.of("")
    except (msgspec.ValidationError, re.error) as error:
        raise _refusal(name, f"its {CONFIG} has a bad value: {error}.") from None
    _check_base(name, settings.get("base_model_name_or_path"), base)
    own, used = (each.path("chat_template.jinja") for each in (folder, base))
    if own.exists() and used.exists() and own.read_bytes().strip() != used.read_bytes().strip():
        logger.warning(
            "The adapter %s has its own chat template: see --chat-template %s", name, own
        )
    if not (file := next(filter(None, map(folder.fetch, WEIGHTS_FILES)), None)):
        raise _refusal(name, f"{path} has no {WEIGHTS_FILES[0]}. Give the folder that PEFT saved.")
    return AdapterSpec(name, str(file), file.stat().st_size, scaling, folder)


def _check_base(name: str, trained_on: Any, base: Checkpoint) -> None:
    """Two models may have the same shapes. Only hub names say for certain that they differ."""
    if not isinstance(trained_on, str) or _stem(trained_on) in ("", _stem(base.name), base.commit):
        return
    problem = f"it was trained on {trained_on}, and the model is {base.name}."
    if base.commit and re.fullmatch(r"\w[\w.-]*/[\w.-]+", trained_on):
        fix = f"Serve that one or, if they are the same, set base_model_name_or_path in {CONFIG}."
        raise _refusal(name, f"{problem} {fix}")
    logger.warning("Check the adapter %s: %s", name, problem)


def _stem(model: str) -> str:
    return COPY_SUFFIXES.sub("", Path(model).name.lower())


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    matching = (
        v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    return next(matching, default)


def _refusal(name: str, reason: str) -> StartupError:
    return StartupError(f"Cannot serve the adapter {name}: {reason}")
