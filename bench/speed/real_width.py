"""`vergence bench width`: a few layers of large models, with random weights, on this CPU."""

import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import transformers
from rich.console import Console
from rich.table import Table

from ...engine.checkpoint import Checkpoint
from ...engine.protocol import Chunk, Limits, NewRow, Plan, Sampling
from ...engine.scheduler.blocks import blocks_for
from ...engine.sizing.host import usable_cores
from ...engine.specs import DecoderSpec, read_spec
from ...kernels.cpu import CpuOps, supported_isas
from ...kernels.formats import CPU_INT8
from ...workers.models import load_network
from ...workers.ranks import Ranks
from ...workers.rows import StepShape
from ...workers.runner import Runner
from ..extra import require_cpu_kernels
from .cpu_kernels import best_rate, ceilings, seconds_of

PROMPT_TOKENS, DECODE_STEPS = 256, 24
# The vocabulary is cut as the depth is, so that the head keeps about its share of a step.
COMMON = {"vocab_size": 16_384, "max_position_embeddings": 4096, "num_key_value_heads": 4}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True}
HYBRID = COMMON | {
    "num_hidden_layers": 4,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_attention_heads": 24,
    "head_dim": 256,
    "rope_parameters": ROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}
EXPERTS = COMMON | {
    "num_hidden_layers": 3,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "head_dim": 128,
    "rope_parameters": ROPE | {"mrope_section": [24, 20, 20]},
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
MODELS = {
    "Qwen3.6-27B, 4 layers": ("qwen3_5", "Qwen3_5ForConditionalGeneration", HYBRID),
    "Qwen3-VL-30B-A3B, 3 layers": ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", EXPERTS),
}


class Seconds(NamedTuple):
    prefill: float
    decode: float  # of one step


def run() -> None:
    require_cpu_kernels()
    threads, isa = usable_cores(), supported_isas()[0]
    columns = "Decode tok/s", "Bandwidth", "Ratio", "Prefill tok/s", "Ratio"
    table = Table(
        "", *columns, title=f"int8 for {isa}, against transformers in float32, on {threads} threads"
    )
    for name, (kind, architecture, text) in MODELS.items():
        config = transformers.AutoConfig.for_model(
            kind, text_config=text, architectures=[architecture]
        )
        torch.set_num_threads(1)  # as in a worker, where they would spin on the kernels' cores
        ours, decoder = _time_vergence(config, threads)
        bandwidth = 1e9 * best_rate(next(ceilings(isa, threads)))
        torch.set_num_threads(threads)
        theirs = _time_transformers(config)
        table.add_row(
            name,
            f"{1 / ours.decode:.1f}",
            f"{_step_bytes(decoder) / ours.decode / bandwidth:.0%}",
            f"{theirs.decode / ours.decode:.1f}",
            f"{PROMPT_TOKENS / ours.prefill:.0f}",
            f"{theirs.prefill / ours.prefill:.1f}",
        )
    Console().print(table)


def _step_bytes(decoder: DecoderSpec) -> float:
    """Of the weights that one token is multiplied by."""
    weights = decoder.active_weight_count + decoder.vocab_size * decoder.width
    gates = sum(half.gate_weight_count(0, 1) for half in decoder.halves)
    formats = CPU_INT8.weights
    return weights * formats["decoder"].bytes_per_weight + gates * formats["gate"].bytes_per_weight


def _time_vergence(config: Any, threads: int) -> tuple[Seconds, DecoderSpec]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config.to_json_string(use_diff=False))
        checkpoint, ops = Checkpoint.open(folder), CpuOps(CPU_INT8, threads)
        spec = msgspec.structs.replace(read_spec(checkpoint), vision=None)
        network = load_network(checkpoint, spec, ops, dummy=True)
    length = PROMPT_TOKENS + DECODE_STEPS + 1
    limits = Limits(
        max_model_len=length,
        kv_blocks=blocks_for(length),
        step_sequences=1,
        step_tokens=PROMPT_TOKENS,
        recurrent=spec.decoder.is_recurrent,
    )
    no_grammars: Any = None
    runner = Runner(network, spec, ops, Ranks(), limits, no_grammars, [StepShape(1, 1)])

    def step(plan: Plan) -> float:
        return seconds_of(lambda: runner.launch(plan).result())

    # Sampled, so that the tokens vary, and with them the experts.
    row = NewRow(
        0, [*range(PROMPT_TOKENS)], PROMPT_TOKENS, [], Sampling(max_tokens=99, temperature=9)
    )
    prefill = Plan(new_rows=[row], chunks=[Chunk(0, 0, PROMPT_TOKENS, range(limits.kv_blocks))])
    prefills = [step(prefill) for _ in range(2)]
    decodes = [step(Plan(chunks=[Chunk(0, at, at + 1)])) for at in range(PROMPT_TOKENS, length - 1)]
    return Seconds(min(prefills), statistics.median(decodes)), spec.decoder


@torch.no_grad()
def _time_transformers(config: Any) -> Seconds:
    transformers.logging.set_verbosity_error()
    with torch.device("meta"):
        model: Any = transformers.AutoModelForImageTextToText.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        )
    model.model.visual = None
    model.to_empty(device="cpu").eval()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.uniform_(-0.03, 0.03)
    prompt = torch.arange(PROMPT_TOKENS)[None]

    def step(ids: torch.Tensor, cache: Any) -> float:
        return seconds_of(lambda: model(ids, cache=cache, logits_to_keep=1))

    caches = [transformers.DynamicCache(config=config) for _ in range(2)]
    prefills = [step(prompt, cache) for cache in caches]
    decodes = [step(prompt[:, at : at + 1], caches[0]) for at in range(DECODE_STEPS)]
    return Seconds(min(prefills), statistics.median(decodes))
