"""Says what a model needs and what fits, from its settings alone."""

import json
import logging
from collections.abc import Callable

from ...engine.errors import StartupError
from ...engine.protocol import BLOCK_SIZE, Device, Limits
from ...engine.sizing.footprint import kv_bytes_per_token, weights_bytes, window_bytes_per_token
from ...engine.sizing.memory import GIB, size
from ...engine.specs import ModelSpec
from ..http.config import ServerConfig
from ..prompts import PromptFormat
from ..startup import Preflight, preflight
from .flags import add_engine_flags, add_flags, add_log_level, engine_config
from .parser import Parser

IMAGE_SIZES = [(640, 480), (1024, 768), (1920, 1080), (4032, 3024)]

logger = logging.getLogger("vergence")


def run(words: list[str]) -> int:
    parser = Parser(prog="vergence plan", description=__doc__)
    parser.add_argument(
        "--memory-gb", type=float, metavar="G", help="The memory of each GPU, or of the host"
    )
    parser.add_argument("--json", action="store_true", help="Print JSON")
    add_engine_flags(parser)
    add_log_level(parser)
    add_flags(parser, ServerConfig, "server (accepted, so that a serve line can be pasted)")
    arguments = parser.parse_strictly(words[1:] if words[:1] == ["api_server"] else words)
    if arguments.memory_gb is not None and not 0 < arguments.memory_gb < 1e9:
        parser.error("--memory-gb must be a positive number of GiB")

    found = preflight(
        engine_config(arguments), arguments.memory_gb and int(arguments.memory_gb * GIB)
    )
    if (memory := found.memory) is None:
        parser.error("give --memory-gb, the memory of each GPU or host that will serve")
    ranks = range(found.config.tensor_parallel_size)

    def in_all(footprint: Callable[[ModelSpec, Device, int, int], int]) -> int:
        return sum(footprint(found.served_spec, memory.device, rank, len(ranks)) for rank in ranks)

    figures = {
        "model": found.config.model,
        "device": found.config.device,
        "precision": memory.device.precision,
        "memory_bytes": memory.device.free_bytes,
        "weights_bytes": in_all(weights_bytes),
        "activation_bytes": memory.activation_bytes,
        "media_bytes": memory.media_bytes,
        "kv_cache_bytes": memory.kv_bytes,
        "kv_bytes_per_token": in_all(kv_bytes_per_token),
        "window_bytes_per_token": in_all(window_bytes_per_token),
        "kv_cache_tokens": memory.limits.kv_blocks * BLOCK_SIZE,
        "max_model_len": memory.limits.max_model_len,
        "max_num_batched_tokens": memory.limits.step_tokens,
        "max_num_seqs": memory.limits.step_sequences,
        "longest_context": memory.longest_context,
        "tokens_per_image": _tokens_per_image(found, memory.limits),
        "adjustments": found.notes + memory.adjustments,
    }
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return 0
    for name, value in figures.items():
        if isinstance(value, dict):
            value = ", ".join(f"{tokens} at {image}" for image, tokens in value.items())
        elif isinstance(value, list):
            value = "; ".join(value)
        elif name.endswith("_bytes"):
            name, value = name.removesuffix("_bytes"), size(int(value))
        if value:
            print(f"{name.replace('_', ' '):<19} {value}")
    return 0


def _tokens_per_image(found: Preflight, limits: Limits) -> dict[str, int]:
    if found.served_spec.vision is None:
        return {}
    try:
        prompts = PromptFormat(found.config, found.checkpoint, found.spec)
    except StartupError as error:
        logger.warning("Cannot count tokens per image: %s", error)
        return {}
    prompts.limit_items(limits.max_item_patches)
    return {f"{w}x{h}": prompts.image_tokens(w, h) for w, h in IMAGE_SIZES}
