"""Turns a checkpoint's config.json into a ModelSpec."""

import re
from collections.abc import Callable, Generator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from ..checkpoint import Checkpoint
from ..config import EngineConfig
from ..errors import StartupError
from .cogvlm2 import read_cogvlm2
from .decoder import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    DenseMlpSpec,
    HalfSpec,
    LayerSpec,
    MoeSpec,
)
from .gemma import limit_image_tokens, read_gemma3, read_gemma4
from .internvl import read_internvl, read_internvl_hf
from .llama import read_text_model
from .model import ModelSpec, VisionSpec
from .quantization import QuantizationSpec, read_quantization
from .qwen_vl import limit_pixels, read_qwen2_5_vl, read_qwen2_vl, read_qwen3_5, read_qwen3_vl
from .rope import RopeSpec, with_dynamic_scaling
from .settings import Settings, architecture_of, decoder_section, read_config
from .smolvlm import read_smolvlm

__all__ = [
    "AttentionSpec",
    "DecoderSpec",
    "DeltaNetSpec",
    "DenseMlpSpec",
    "HalfSpec",
    "LayerSpec",
    "ModelSpec",
    "MoeSpec",
    "QuantizationSpec",
    "RopeSpec",
    "VisionSpec",
    "is_native",
    "read_config",
    "read_spec",
]

READERS: dict[str, Callable[[Settings], ModelSpec]] = {
    "CogVLMForCausalLM": read_cogvlm2,
    "Gemma3ForCausalLM": read_gemma3,
    "Gemma3ForConditionalGeneration": read_gemma3,
    "Gemma4ForConditionalGeneration": read_gemma4,
    "Idefics3ForConditionalGeneration": read_smolvlm,
    "InternVLChatModel": read_internvl,
    "InternVLForConditionalGeneration": read_internvl_hf,
    "LlamaForCausalLM": read_text_model,
    "Qwen2ForCausalLM": read_text_model,
    "Qwen2VLForConditionalGeneration": read_qwen2_vl,
    "Qwen2_5_VLForConditionalGeneration": read_qwen2_5_vl,
    "Qwen3ForCausalLM": read_text_model,
    "Qwen3VLForConditionalGeneration": read_qwen3_vl,
    "Qwen3VLMoeForConditionalGeneration": read_qwen3_vl,
    "Qwen3_5ForConditionalGeneration": read_qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": read_qwen3_5,
    "SmolVLMForConditionalGeneration": read_smolvlm,
}
# The same without a head, as embedding models are saved.
HEADLESS = {re.sub("For(Cau|Con).*", "Model", name): name for name in READERS}


def is_native(checkpoint: Checkpoint, options: EngineConfig) -> bool:
    """If not, `read_spec` does not apply: the model may run on transformers' own code."""
    with _naming_the_file(checkpoint, options):
        architecture = _architecture(read_config(checkpoint, options))
        return options.model_impl != "transformers" and architecture in READERS


def read_spec(checkpoint: Checkpoint, options: EngineConfig | None = None) -> ModelSpec:
    options = options or EngineConfig()
    with _naming_the_file(checkpoint, options):
        spec = _read(checkpoint, options)
        return msgspec.convert(msgspec.to_builtins(spec), ModelSpec)  # checks types and ranges


@contextmanager
def _naming_the_file(checkpoint: Checkpoint, options: EngineConfig) -> Generator[None]:
    source = (
        f"{checkpoint.path('config.json')}{' with --hf-overrides' * bool(options.hf_overrides)}"
    )
    try:
        yield
    except KeyError as error:
        raise StartupError(f"{source} lacks the key {error}.") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise StartupError(f"{source} has a bad value: {error}.") from None


def _read(checkpoint: Checkpoint, options: EngineConfig) -> ModelSpec:
    config = read_config(checkpoint, options)
    architecture = _architecture(config)
    if architecture not in READERS:
        raise StartupError(
            f"The architecture of {checkpoint.name} is {architecture}. "
            f"Supported: {', '.join(READERS)}."
        )
    spec = READERS[architecture](config)
    decoder, vision = spec.decoder.with_draft_tokens(options.num_speculative_tokens), spec.vision
    if (factor := options.rope_scaling_factor or 1) != 1:
        decoder = _scale_rope(decoder, factor)
    if vision and vision.native_resolution:
        published = checkpoint.image_settings(required=False)
        vision = limit_pixels(vision, options.mm_processor_kwargs, published)
    if vision and spec.family == "gemma4":
        vision = limit_image_tokens(vision, options.mm_processor_kwargs)
    if vision:
        vision = vision.for_ranks(options.tensor_parallel_size, options.mm_encoder_tp_mode)
    return ModelSpec(
        family=spec.family,
        decoder=decoder,
        vision=vision,
        stored_dtype=_dtype(config) or _dtype(decoder_section(config)) or spec.stored_dtype,
        quantization=read_quantization(config, checkpoint, options.quantization),
    )


def _architecture(config: Settings) -> str:
    return HEADLESS.get(name := architecture_of(config), name)


def _scale_rope(decoder: DecoderSpec, factor: float) -> DecoderSpec:
    """Applies --rope-scaling-factor to every layer."""
    positions = decoder.max_positions
    scaled = decoder.with_ropes(lambda rope: with_dynamic_scaling(rope, positions, factor))
    longest = min(attention.rope.max_positions(positions) for attention in scaled.attentions)
    return replace(scaled, max_positions=longest)


def _dtype(config: Settings) -> str | None:
    return config.get("dtype") or config.get("torch_dtype")
