"""The probe's process, titled "probe". It answers one message."""

import logging
import warnings

import torch
import zmq
from msgspec.structs import replace

from ....engine.checkpoint import Checkpoint
from ....engine.config import EngineConfig
from ....engine.errors import StartupError
from ....engine.ipc.transport import Channel
from ....engine.protocol import Probe, Probed
from ....engine.specs import ModelSpec, read_config
from ....engine.specs.hf import FAMILY, HfSpec
from ....engine.specs.settings import decoder_section
from ..skeleton import build_skeleton, decoder_of, read_class_and_config
from . import Unservable
from .images import ImageProbe
from .layers import check_config, describe_decoder, trace_text
from .prompts import ProcessorProbe
from .tracing import use_stand_ins

logger = logging.getLogger("vergence")


async def main(socket: zmq.Socket) -> None:
    warnings.simplefilter("ignore")
    parent = Channel[Probe](socket, Probe)
    probe = await parent.receive(None)
    parent.send(Probed(describe(probe.checkpoint, probe.config)))
    await parent.wait(None)  # to be stopped, since exiting could overtake the answer


def describe(checkpoint: Checkpoint, options: EngineConfig) -> ModelSpec:
    try:
        with torch.no_grad():
            return _describe(checkpoint, options)
    except StartupError:
        raise
    except Unservable as error:
        reason = str(error)
    except ImportError as error:
        reason = (
            f"a package is missing: {' '.join(str(error).split()):.300} "
            "For torchvision, run pip install 'vergence[transformers]'"
        )
    except Exception as error:  # transformers may raise anything
        logger.debug("The probe failed", exc_info=True)
        reason = f"a trial run raised {type(error).__name__}: {' '.join(str(error).split()):.300}"
    raise StartupError(
        f"{checkpoint.name} cannot be served on transformers' own code, "
        f"because {reason.rstrip('.')}."
    )


def _describe(checkpoint: Checkpoint, options: EngineConfig) -> ModelSpec:
    model_class, config = read_class_and_config(checkpoint, options.hf_overrides)
    _check_options(checkpoint, options)
    check_config(config)
    model = build_skeleton(checkpoint, options.hf_overrides, torch.float32)
    if model.get_output_embeddings() is None or decoder_of(model) is model:
        raise Unservable("it has no decoder and head of the usual kind")
    use_stand_ins(model)
    hf, images, processor = HfSpec(overrides=options.hf_overrides), None, None
    if "image" in model_class.input_modalities:
        settings = {k: v for k, v in options.mm_processor_kwargs.items() if k != "max_pixels"}
        processor = ProcessorProbe(checkpoint.folder, settings)
        images = ImageProbe(model, processor, hf)
        hf = images.spec
    text = trace_text(model, hf)
    if len(text.top_ks) > 1:
        raise Unservable("its layers route a token to different numbers of experts")
    hf = replace(hf, top_k=max(text.top_ks, default=0))
    trace, span = (images.trace, images.sample.span) if images else (text, None)
    decoder, vision = describe_decoder(model, trace, span, hf.top_k), None
    if images and processor:
        # Within an image that is longer than its window, a layer differs from transformers'.
        windows = [each.window for each in decoder.attentions if each.two_way and each.window]
        vision = images.vision(most_tokens=min([decoder.max_positions, *windows]))
        several = images.takes_several and not decoder.two_way_prompts
        hf = replace(hf, prompts=processor.prompts(images.seen_tokens, None if several else 1))
        # Some heads leave out the tokens that only a prompt can have.
        decoder = replace(decoder, vocab_size=max(decoder.vocab_size, max(images.seen_tokens) + 1))
    stored_dtype = str(config.dtype or "bfloat16").removeprefix("torch.")
    return ModelSpec(
        family=FAMILY, decoder=decoder, vision=vision, stored_dtype=stored_dtype, hf=hf
    )


def _check_options(checkpoint: Checkpoint, options: EngineConfig) -> None:
    config = read_config(checkpoint, options)
    quantized = (config | decoder_section(config)).get("quantization_config")
    refusals = {
        "its weights are quantized. Serve the unquantized checkpoint": quantized,
        "that runs on one worker. Leave out --tensor-parallel-size": options.tensor_parallel_size
        > 1,
        "its keys may be too large for int8. Leave out --kv-cache-dtype and --quant-policy": (
            options.kv_cache_dtype == "int8" or options.quant_policy
        ),
        "that does its own RoPE. Leave out --rope-scaling-factor": (
            options.rope_scaling_factor or 1
        )
        != 1,
        f"its weights are not in the format {options.quantization}. Leave out --quantization": (
            options.quantization in ("awq", "gptq", "compressed-tensors")
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise Unservable(reason)
