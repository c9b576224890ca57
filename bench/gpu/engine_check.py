"""The engine part of the GPU check: a model of Qwen2.5-VL-7B's shape, with random weights."""

import asyncio
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ...frontend import AsyncEngine, SamplingParams, VergenceError
from .kernel_check import verdict

DEADLINE_S = 270
IDLE_TARGET = 0.05
UTILIZATION_WINDOW_S = 1  # the driver's longest averaging window

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "vision_config": {"depth": 32, "hidden_size": 1280, "out_hidden_size": 3584},
}
TINY = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 320,
    "vision_config": {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 128},
}
TOKENS = {
    "bos_token_id": "<|im_start|>",
    "eos_token_id": "<|im_end|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def check_engine(gpu: str | None) -> bool:
    """Takes nvidia-smi's name for the GPU; with none, a tiny model runs on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), QWEN_7B if gpu else TINY)
        try:
            asyncio.run(asyncio.wait_for(_measure(folder, gpu), DEADLINE_S))
        except (VergenceError, TimeoutError) as error:
            print(f"FAILED {str(error) or f'The engine did not finish in {DEADLINE_S} s.'}")
            return False
    return True


def write_model(folder: Path, sizes: dict[str, Any]) -> None:
    """A checkpoint without weights. Its tokens are bytes, and as many byte pairs as fit."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(first + second for first in alphabet for second in alphabet)]
    vocabulary = {word: at for at, word in enumerate(words[: sizes["vocab_size"] - len(TOKENS)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*TOKENS.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "qwen2_5_vl",
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "torch_dtype": "bfloat16",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        **{name: tokenizer.token_to_id(token) for name, token in TOKENS.items()},
    }
    files = {
        "config.json": config | sizes,
        "tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"},
        "preprocessor_config.json": {"max_pixels": 1280 * 28**2},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


async def _measure(folder: str, gpu: str | None) -> None:
    side, tokens, batch_sizes = (896, 1024, (1, 64)) if gpu else (56, 64, (2,))
    print(f"\nThe engine, on {'Qwen2.5-VL-7B' if gpu else 'a tiny model'} with random weights")
    start = time.perf_counter()
    async with AsyncEngine(folder, device="cuda" if gpu else "cpu", load_format="dummy") as engine:
        print(f"Started in {time.perf_counter() - start:.0f} s")
        for colour in ("red", "green"):  # the first warms the path, and the second is not cached
            image = {"type": "image", "image": Image.new("RGB", (side, side), colour)}
            start = time.perf_counter()
            async for _ in engine.chat([_turn([image])], SamplingParams(max_tokens=1)):
                pass
        ttft_ms = 1e3 * (time.perf_counter() - start)
        print(f"First token after a {side} x {side} image: {ttft_ms:.0f} ms")
        for sequences in batch_sizes:
            print(await _decode(engine, sequences, tokens, gpu), flush=True)
        if engine.restarts:
            raise VergenceError(f"The engine was restarted {engine.restarts} times.")


async def _decode(engine: AsyncEngine, sequences: int, tokens: int, gpu: str | None) -> str:
    """Measures decode throughput from when every stream has its first token."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    counts, utilizations = [0] * sequences, []
    all_begun = asyncio.get_running_loop().create_future()

    async def stream(index: int) -> None:
        async for delta in engine.chat([_turn(f"{index} " * 64)], params):
            counts[index] += len(delta.token_ids)
            if all(counts) and not all_begun.done():
                all_begun.set_result((time.perf_counter(), sum(counts)))

    async def watch(gpu: str) -> None:
        await all_begun
        await asyncio.sleep(UTILIZATION_WINDOW_S)
        while (share := await _utilization(gpu)) is not None and max(counts) < tokens:
            utilizations.append(share)
            await asyncio.sleep(UTILIZATION_WINDOW_S / 4)

    watcher = asyncio.create_task(watch(gpu)) if gpu else None
    await asyncio.gather(*map(stream, range(sequences)))
    start, early = all_begun.result()
    rate = (sum(counts) - early) / (time.perf_counter() - start)
    if watcher:
        await watcher
    idle = "not measured"
    if utilizations:
        share = 1 - statistics.median(utilizations)
        idle = f"{share:.0%} (H100 target under {IDLE_TARGET:.0%}: {verdict(share < IDLE_TARGET)})"
    return f"Decoding {sequences} at once: {rate:.0f} tokens/s; GPU idle {idle}"


async def _utilization(gpu: str) -> float | None:
    """The GPU's utilization from 0 to 1, or None if nvidia-smi does not report it."""
    if not shutil.which("nvidia-smi"):
        return None
    query = [f"--id={gpu}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    tool = await asyncio.create_subprocess_exec(
        "nvidia-smi", *query, stdout=asyncio.subprocess.PIPE
    )
    percent = (await tool.communicate())[0].strip()
    return int(percent) / 100 if percent.isdigit() else None


def _turn(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}
