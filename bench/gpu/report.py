"""A part's results. Each is written at once, so that it survives a crash of the part."""

import json
import math
from pathlib import Path
from typing import Any


class Report:
    def __init__(self, file: Path) -> None:
        self._file = file

    def check(self, name: str, passed: bool, detail: str = "") -> None:
        self._write({"name": name, "passed": passed, "detail": detail})
        print(f"{'ok' if passed else 'FAILED':7}{name}  {detail}")

    def figure(self, name: str, value: float, unit: str, **context: Any) -> None:
        """A measurement. It fails nothing, even if its context says that a target was missed."""
        self._write({"name": name, "value": value, "unit": unit, **context})
        notes = (f"{key.replace('_', ' ')} {_short(each)}" for key, each in context.items())
        print(f"{name:44}{_short(value):>9} {unit:9}{', '.join(notes)}".rstrip())

    def ratio(self, value: float, part: str, name: str) -> float | None:
        """To a figure of an earlier part, if that was run."""
        file = self._file.with_stem(part)
        rows = map(json.loads, file.read_text().splitlines()) if file.exists() else ()
        return next((value / row["value"] for row in rows if row["name"] == name), None)

    def _write(self, row: dict[str, Any]) -> None:
        with self._file.open("a") as file:
            print(json.dumps(row, allow_nan=False), file=file)


def verdict(met: bool) -> str:
    return "met" if met else "missed"


def _short(value: object) -> str:
    if isinstance(value, float) and value:
        return f"{value:.{max(2 - math.floor(math.log10(abs(value))), 0)}f}"
    return str(value)
