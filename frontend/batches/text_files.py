"""`--text-dir`: one text file for each input, made from a batch's results."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from .corpus import Corpus
from .results import Result

PAGE_BREAK = "\f"  # as pdftotext writes it


def write_text_files(corpus: Corpus, results: Path, folder: Path) -> None:
    """Pages are in order. A failed one is a note in brackets, so that no gap goes unseen."""
    with results.open("rb") as file:
        offsets = dict(_offsets(file))

        def read(custom_id: str) -> Result:
            file.seek(offsets[custom_id])
            return msgspec.json.decode(file.readline(), type=Result)

        for each in corpus:
            custom_ids = [name for name in map(each.custom_id, each.pages) if name in offsets]
            path = folder / f"{corpus.place_of(each)}.txt"
            if all(read(name).error for name in custom_ids):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w", encoding="utf-8") as text:
                for index, name in enumerate(custom_ids):
                    text.write(f"{PAGE_BREAK if index else ''}{_text_of(read(name))}\n")


def _offsets(file: BinaryIO) -> Iterator[tuple[object, int]]:
    offset = 0
    for line in file:
        if line.strip():
            yield msgspec.json.decode(line, type=Result).custom_id, offset
        offset += len(line)


def _text_of(result: Result) -> str:
    if result.error or not result.response:
        return f"[Not read: {result.error and result.error.message}]"
    content = result.response.body["choices"][0]["message"]["content"] or ""
    return content.strip().replace(PAGE_BREAK, "\n")
