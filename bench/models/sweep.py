"""Serves each tiny model on the transformers back end, and compares it with `generate`."""

import asyncio
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers

from ...engine.hf_processor import sample_image
from ...frontend import AsyncEngine, RequestError, SamplingParams, StartupError
from .recipes import RECIPES, Recipe
from .tiny import TYPES, save_tiny_model

TOLERANCE = 1e-4
PARAMS = SamplingParams(max_tokens=6, temperature=0, logprobs=5, ignore_eos=True)
# Small steps, so that prompts are cut into chunks and images are encoded in pieces.
OPTIONS: dict[str, Any] = {
    "model_impl": "transformers",
    "dtype": "float32",
    "device": "cpu",
    "max_num_batched_tokens": 96,
    "max_num_batched_patches": 128,
    "max_num_seqs": 8,
    "kv_cache_gb": 0.25,
    "generation_config": "none",
    "disable_log_requests": True,
    "disable_log_stats": True,
}

Message = dict[str, Any]


class Verdict(NamedTuple):
    model_type: str
    result: Literal["equal", "wrong", "refused", "not built"]
    detail: str = ""
    one_image: bool = False


def run(model_types: Sequence[str], manual: Path | None) -> bool:
    verdicts = []
    for model_type in model_types or TYPES:
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(verdict := asyncio.run(judge(model_type, Path(folder))))
        print(f"{model_type:<24} {verdict.result:<10} {verdict.detail}", flush=True)
    counts = Counter(verdict.result for verdict in verdicts)
    print(", ".join(f"{count} {result}" for result, count in counts.items()))
    if manual:
        manual.write_text(as_markdown(verdicts))
    return not counts["wrong"]


async def judge(model_type: str, folder: Path, **options: Any) -> Verdict:
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            save_tiny_model(model_type, folder)
            reference = Reference(model_type, folder)
            reference.logprobs(_questions()[0], [0])
    except Exception as error:  # a default config may be wrong in any way
        return Verdict(model_type, "not built", f"{error!r:.200}")
    try:
        async with AsyncEngine(str(folder), **OPTIONS | options) as engine:
            questions = _questions()
            answers = await asyncio.gather(*(_answer(engine, each) for each in questions))
            questions += questions[:1]  # now from the caches
            answers.append(await _answer(engine, questions[-1]))
    except StartupError as error:
        reason = str(error).rpartition(", because ")[2].replace(str(folder), "the tiny checkpoint")
        return Verdict(model_type, "refused", reason)
    except RequestError as error:
        return Verdict(model_type, "wrong", f"a request failed: {error}")
    with warnings.catch_warnings(action="ignore"):
        worst = max(
            reference.error(*pair) for pair in zip(questions, answers, strict=True) if pair[1]
        )
    result = "equal" if worst <= TOLERANCE else "wrong"
    return Verdict(model_type, result, f"{worst:.1e}", one_image=None in answers)


class Reference:
    def __init__(self, model_type: str, folder: Path) -> None:
        self._recipe = RECIPES.get(model_type, Recipe())
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        pillow = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        self._processor.image_processor = pillow
        model_class = getattr(transformers, TYPES[model_type])
        self._model = model_class.from_pretrained(folder, dtype=torch.float32)

    def error(self, question: Message, answer: Any) -> float:
        """The largest difference of a logprob, after the same tokens."""
        rows = self.logprobs(question, [token.token_id for token in answer.logprobs])
        return max(
            abs(each.logprob - row[each.token_id].item())
            for token, row in zip(answer.logprobs, rows, strict=True)
            for each in [token, *token.alternatives]
        )

    def logprobs(self, question: Message, answer: list[int]) -> torch.Tensor:
        if self._recipe.inputs:
            images = [part["image"] for part in question["content"] if "image" in part]
            text = "".join(part.get("text", "") for part in question["content"])
            inputs = self._recipe.inputs(self._processor, images, text)
        else:
            inputs = self._processor.apply_chat_template(
                [question],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        inputs.pop("labels", None)
        start = inputs["input_ids"].shape[1]
        self._model.generation_config.eos_token_id = None
        forced = self._model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(answer),
            prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - start]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(forced.logits).log_softmax(-1)


def _questions() -> list[Message]:
    wide, tall = (
        {"type": "image", "image": sample_image(size)} for size in [(420, 290), (200, 500)]
    )
    short, long = ({"type": "text", "text": text} for text in ["What is it?", "Describe it. " * 90])
    contents = [wide, short], [tall, long], [short, tall, short, wide, short]
    return [{"role": "user", "content": content} for content in contents]


async def _answer(engine: AsyncEngine, question: Message) -> Any:
    """None if the model is served with only one image."""
    try:
        async with engine.open_chat([question], PARAMS) as generation:
            (answer,) = await generation.collect()
    except RequestError as error:
        if error.code != "too_many_images":
            raise
        return None
    return answer


def as_markdown(verdicts: Sequence[Verdict]) -> str:
    def names(result: str, one_image: bool = False) -> str:
        chosen = (x for x in verdicts if (x.result, x.one_image) == (result, one_image))
        return ", ".join(f"`{each.model_type}`" for each in chosen) or "None"

    refusals = (
        "| `{}` | {} |".format(x.model_type, x.detail.replace("|", r"\|").replace("<", "&lt;"))
        for x in verdicts
        if x.result == "refused"
    )
    counts = Counter(verdict.result for verdict in verdicts)
    return PAGE.format(
        version=transformers.__version__,
        tolerance=TOLERANCE,
        total=len(verdicts),
        counts=counts,
        equal=names("equal"),
        one_image=names("equal", one_image=True),
        wrong=names("wrong"),
        refusals="\n".join(refusals),
        not_built=names("not built"),
    )


PAGE = """\
# Model types on the transformers back end

`vergence bench models --write docs/model-types.md` writes this page. For each of the {total}
image-text-to-text types of transformers {version}, it builds a tiny model with random weights, and
serves it with [`--model-impl transformers`](transformers.md) in float32. Prompts of one and of two
images run together, in small chunks, and then again from the caches. Their logprobs are compared
with those of transformers' `generate`.

A type that has a [native family](models.md) is served by that, whatever this page says of it.

## Equal to {tolerance:g}: {counts[equal]}

{equal}

With one image in a prompt: {one_image}

## Wrong: {counts[wrong]}

{wrong}

## Refused at start-up: {counts[refused]}

| Type | Because |
|---|---|
{refusals}

## Not tested

No tiny model of these could be built and run in transformers itself. A real checkpoint is probed
and checked like any other, and may be served.

{not_built}
"""
