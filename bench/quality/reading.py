"""The accuracy gate for documents: both modes read real pages, scored against the text layer.

Each mode runs freely, through the engine. A page's score is the F1 of its words as a multiset, so
the order of columns and cells does not count, while words that are lost or made up do.
"""

import html
import re
import time
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...engine.errors import VergenceError
from ...frontend import Answer, Engine, RequestError, SamplingParams
from ..pages import PROMPT, PdfPage, read_pages

MIN_PAGES = 20
MIN_WORDS = 20  # a page with fewer in its text layer is a scan or a picture
MAX_LOSS = 0.005
MARKUP = re.compile(r"</?\w+>|<_\w+_>")  # DocTags
PARAMS = SamplingParams(temperature=0, max_tokens=4096, repetition_detection=True)


@dataclass(frozen=True)
class Row:
    name: str
    exact: float
    fast: float


def words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()))


def score(transcript: str, text_layer: str) -> float:
    read, true = words(html.unescape(MARKUP.sub(" ", transcript))), words(text_layer)
    return 2 * (read & true).total() / (read.total() + true.total())


def gates(rows: list[Row]) -> dict[str, bool]:
    loss = fmean(row.exact - row.fast for row in rows)
    return {
        f"at least {MIN_PAGES} pages": len(rows) >= MIN_PAGES,
        f"the default is within {100 * MAX_LOSS:g} points of the exact mode": loss <= MAX_LOSS,
    }


def transcribe(model: str, pages: list[PdfPage], **options: Any) -> list[Answer]:
    began, answers = time.perf_counter(), []
    with Engine(model, **options) as engine:
        results = engine.batch([page.messages(PROMPT) for page in pages], PARAMS)
    for page, result in zip(pages, results, strict=True):
        if isinstance(result, RequestError):
            raise VergenceError(f"{page.name}: {result}")
        answers.append(result)
    Console(stderr=True).print(f"{options} read them in {time.perf_counter() - began:.0f} s.")
    return answers


def run(model: str, names: list[str], kv_cache_dtype: str, save: Path | None) -> bool:
    """Prints the table, and says whether the gate held."""
    pages = [page for page in read_pages(names) if words(page.text_layer).total() >= MIN_WORDS]
    if not pages:
        raise VergenceError("None of the pages has a text layer. Give PDFs that are not scans.")
    modes = {"default": {"kv_cache_dtype": kv_cache_dtype}, "exact": {"dtype": "float32"}}
    scores = {}
    for mode, options in modes.items():
        texts = [answer.text for answer in transcribe(model, pages, **options)]
        scores[mode] = [score(t, page.text_layer) for t, page in zip(texts, pages, strict=True)]
        for number, text in enumerate(texts if save else [], start=1):
            assert save
            save.mkdir(parents=True, exist_ok=True)
            (save / f"{number}.{mode}.txt").write_text(text, encoding="utf-8")
    rows = list(map(Row, (page.name for page in pages), scores["exact"], scores["default"]))
    mean = Row("mean", fmean(scores["exact"]), fmean(scores["default"]))
    table = Table("Page", "Exact", "Default", title="Words read, as F1 against the text layer")
    for row in [*rows, mean]:
        table.add_row(Text(row.name), f"{row.exact:.2%}", f"{row.fast:.2%}")
    verdicts = [f"{'Held' if held else 'FAILED'}: {gate}" for gate, held in gates(rows).items()]
    Console().print(table, *verdicts, sep="\n")
    return all(gates(rows).values())
