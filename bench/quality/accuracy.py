"""How far the int8 default is from the exact float32 mode, on photos and on rendered text.

The exact mode answers each question greedily, and every mode scores those answers, teacher-forced.
Reading (OCR) is measured twice: teacher-forced on the page's true text, and free-running, on each
mode's own greedy transcription.
"""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor
from transformers import AutoProcessor

from ...engine.checkpoint import Checkpoint
from ...engine.errors import VergenceError
from ...engine.sizing.host import usable_cores
from ...engine.sizing.precision import Precision
from ...engine.specs import read_spec
from ...kernels.formats import CPU_FLOAT32, CPU_INT4, CPU_INT8
from ...kernels.ops import Ops
from ...kernels.select import select_ops
from ..extra import require_cpu_kernels
from ..photos import NAMES, read_photo
from .bare_model import BareModel

MAX_KL = 0.01
MIN_AGREEMENT = 0.97
MIN_TOKENS = 1000
MAX_FORCED_LOSS = 0.01  # in the share of a page's tokens that a mode gets right
MAX_FREE_LOSS = 0.02  # in the share of a page's characters that an answer has right

PHOTOS = [*NAMES, "page.png"]
PASSAGES = [
    "The night ferry leaves pier 14 at 21:35 and reaches the island before dawn. Cabins cost 68 "
    "euros, bicycles travel free, and the kitchen serves soup until midnight.",
    "Invoice 50917 is due on 3 March. It covers twelve oak shelves, four brass hinges and one tin "
    "of varnish, for a total of 482.60 dollars, delivery included.",
    "Water the seedlings twice a week and keep them above 15 degrees. When the fourth leaf opens, "
    "move each one to a larger pot and turn it toward the window.",
    "Room 208 is closed on Friday while the windows are replaced. Lectures move to the east hall, "
    "and the library stays open until 19:00 for anyone who needs a desk.",
    "Mix 250 grams of flour with two eggs and a pinch of salt. Rest the dough for half an hour, "
    "roll it thin, and boil the ribbons for no more than three minutes.",
    "The bridge was finished in 1932 and carries six lanes of traffic. Its steel arch rises 134 "
    "metres above the water, and painting it takes a crew about ten years.",
    "Order 7731 left our warehouse on Monday and should arrive within four working days. If the "
    "box is damaged, refuse it and call us before the end of the week.",
    "Unplug the printer before you open the rear cover. Pull the jammed sheet out slowly with both "
    "hands, close the cover, and press the green button to continue.",
]


@dataclass(frozen=True)
class Case:
    group: str
    image: Image.Image
    question: str
    longest_edge: int
    text: str | None = None  # the text rendered in the image


class Reading(NamedTuple):
    """The share of a page that a mode gets right."""

    forced: float
    free: float


@dataclass(frozen=True)
class Score:
    """KL and top-1 agreement for each answer token, and both modes' reading of each page."""

    divergences: Tensor
    agreements: Tensor
    readings: list[tuple[Reading, Reading]]

    @classmethod
    def joined(cls, scores: Sequence["Score"]) -> "Score":
        return cls(
            torch.cat([score.divergences for score in scores]),
            torch.cat([score.agreements for score in scores]),
            [reading for score in scores for reading in score.readings],
        )

    @property
    def kl(self) -> float:
        return self.divergences.mean().item()

    @property
    def agreement(self) -> float:
        return self.agreements.float().mean().item()

    @property
    def mean_readings(self) -> list[Reading]:
        """The exact mode's and the fast mode's; empty if there are no pages."""
        return [
            Reading(fmean(page.forced for page in mode), fmean(page.free for page in mode))
            for mode in zip(*self.readings, strict=True)
        ]

    @property
    def gates(self) -> dict[str, bool]:
        exact, fast = self.mean_readings
        return {
            f"at least {MIN_TOKENS} tokens": len(self.divergences) >= MIN_TOKENS,
            f"mean KL <= {MAX_KL}": self.kl <= MAX_KL,
            f"top-1 >= {MIN_AGREEMENT:.0%}": self.agreement >= MIN_AGREEMENT,
            "reads as well, teacher-forced": exact.forced - fast.forced <= MAX_FORCED_LOSS,
            "reads as well, free-running": exact.free - fast.free <= MAX_FREE_LOSS,
        }


def photo_case(name: str, longest_edge: int) -> Case:
    return Case("photos", read_photo(name), "Describe this image in detail.", longest_edge)


def text_case(text: str, font_pixels: int, longest_edge: int) -> Case:
    page = Image.new("RGB", (longest_edge, 512), "white")
    lines = textwrap.fill(text, min(60, int(1.8 * longest_edge / font_pixels)))
    font = ImageFont.load_default(font_pixels)
    ImageDraw.Draw(page).multiline_text((16, 24), lines, "black", font, spacing=font_pixels // 2)
    group = "small text" if font_pixels < 16 else "text"
    return Case(group, page, "Transcribe the text in this image.", longest_edge, text)


def page_cases() -> list[Case]:
    sizes = [(28, 1024), (20, 512), (13, 1024), (11, 512)]
    return [text_case(text, *size) for text in PASSAGES for size in sizes]


def all_cases() -> list[Case]:
    return [photo_case(name, edge) for name in PHOTOS for edge in (512, 1024)] + page_cases()


class Comparison:
    def __init__(self, model: str, exact: Ops[Any, Any], *fast: Ops[Any, Any]) -> None:
        checkpoint = Checkpoint.open(model)
        if read_spec(checkpoint).family != "smolvlm":
            raise VergenceError(f"{model} is not a SmolVLM, and only those can be measured.")
        checkpoint.fetch_weights()
        self._exact = BareModel(checkpoint, exact)
        self._fast = [BareModel(checkpoint, ops) for ops in fast]
        self._processor = AutoProcessor.from_pretrained(checkpoint.folder, backend="pil")
        self._stop_id = self._processor.tokenizer.eos_token_id

    def score(self, case: Case) -> list[Score]:
        """One score for each fast mode."""
        inputs = self._inputs(case)
        prompt = self._exact.embed(*inputs)
        answer = self._exact.answer(prompt, self._stop_id)
        wanted = self._exact.logprobs(prompt, answer)
        exact_reading = self._reading(self._exact, prompt, case.text, answer) if case.text else None
        scores = []
        for model in self._fast:
            prompt, readings = model.embed(*inputs), []
            got = model.logprobs(prompt, answer)
            if case.text and exact_reading:
                own = model.answer(prompt, self._stop_id)
                readings.append((exact_reading, self._reading(model, prompt, case.text, own)))
            divergences = (wanted.exp() * (wanted - got)).sum(-1)
            scores.append(Score(divergences, wanted.argmax(-1) == got.argmax(-1), readings))
        return scores

    def _reading(self, model: BareModel, prompt: Tensor, text: str, answer: list[int]) -> Reading:
        truth = self._processor.tokenizer.encode(" " + text, add_special_tokens=False)
        transcript = self._processor.decode(answer, skip_special_tokens=True)
        return Reading(model.share_predicted(prompt, truth), share_transcribed(text, transcript))

    def _inputs(self, case: Case) -> tuple[Tensor, Tensor, Tensor]:
        content = [{"type": "image"}, {"type": "text", "text": case.question}]
        text = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        raw = {"do_rescale": False, "do_normalize": False}
        inputs = self._processor(
            text=text,
            images=[case.image],
            return_tensors="pt",
            images_kwargs={"size": {"longest_edge": case.longest_edge}, **raw},
        )
        ids, tiles = inputs.input_ids[0], inputs.pixel_values[0].permute(0, 2, 3, 1)
        return ids, ids == self._processor.image_token_id, tiles.byte().contiguous()


def share_transcribed(text: str, answer: str) -> float:
    """The share of the text's characters that the answer has, in order."""
    matcher = SequenceMatcher(None, text, " ".join(answer.split()), autojunk=False)
    return sum(match.size for match in matcher.get_matching_blocks() if match.size > 2) / len(text)


def report(title: str, groups: dict[str, list[Score]]) -> bool:
    """Prints one mode's table, and says whether it passed every gate."""
    scores = {name: Score.joined(group) for name, group in groups.items()}
    total = Score.joined(list(scores.values()))
    columns = ["Images", "Tokens", "Mean KL", "Top-1", "Read, forced", "Read, free"]
    table = Table(*columns, title=title, caption="Reading: this mode (the exact mode)")
    for name, score in (scores | {"all": total}).items():
        pairs = zip(*score.mean_readings, strict=True)
        readings = [f"{fast:.1%} ({exact:.1%})" for exact, fast in pairs]
        tokens = str(len(score.divergences))
        table.add_row(name, tokens, f"{score.kl:.4f}", f"{score.agreement:.1%}", *readings)
    verdicts = [f"{'Held' if held else 'FAILED'}: {gate}" for gate, held in total.gates.items()]
    Console().print(table, *verdicts, sep="\n")
    return all(total.gates.values())


def run(model: str, with_int4: bool = False) -> bool:
    """Prints the tables, and says whether every gate held, with and without the int8 KV cache.

    The gates are for defaults, so int4's table does not count.
    """
    require_cpu_kernels()  # or the exact mode would be compared with itself
    cases = all_cases()
    exact = select_ops(CPU_FLOAT32, usable_cores())
    gated = [CPU_INT8, CPU_INT8.with_int8_kv()]
    modes = [select_ops(each, usable_cores()) for each in gated + [CPU_INT4] * with_int4]
    comparison = Comparison(model, exact, *modes)
    results: list[dict[str, list[Score]]] = [{} for _ in modes]
    for case in track(cases, "Comparing", transient=True):
        for groups, score in zip(results, comparison.score(case), strict=True):
            groups.setdefault(case.group, []).append(score)
    titles = [
        f"{Precision(ops.numerics).name}, {ops.description}, KV cache in {ops.kv_dtype}"
        for ops in modes
    ]
    verdicts = list(map(report, titles, results))
    return all(verdicts[: len(gated)])
