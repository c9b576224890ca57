"""The speed targets, and the table that compares the measurements with them."""

from dataclasses import dataclass
from statistics import median

from rich.table import Table

Readings = dict[str, list[float]]  # a value for each round

MAX_START_S, MAX_REAL_SIZE_START_S = 4, 15
PAGE_FACTOR = 5.5  # for a page from a PDF, over the baseline
MIN_COPIED_SHARE = 0.9  # below it, the copy row says nothing about copying


@dataclass(frozen=True)
class SpeedTarget:
    row: str
    unit: str
    against: str  # the name of the reading that it is compared with
    against_label: str
    factor: float  # how many times better it must be
    as_fraction: bool = False

    def gain(self, readings: Readings) -> float | None:
        if self.against not in readings:
            return None
        ours, theirs = median(readings[self.row]), median(readings[self.against])
        return theirs / ours if self.unit == "s" else ours / theirs

    def format_gain(self, gain: float) -> str:
        number = f"{gain:.3g}" if gain < 100 else f"{gain:.0f}"
        return f"1/{number}" if self.as_fraction else f"{number}x"


TARGETS = [
    SpeedTarget("photo", "s", "photo baseline", "baseline", 3),
    SpeedTarget("follow-up", "s", "photo baseline", "baseline photo", 200, as_fraction=True),
    SpeedTarget("moved", "s", "photo baseline", "baseline photo", 24, as_fraction=True),
    SpeedTarget("crowd", "req/s", "crowd baseline", "baseline", 3.5),
    SpeedTarget("solo", "tok/s", "solo baseline", "baseline", 9),
    SpeedTarget("busy", "tok/s", "solo", "quiet solo", 0.6),
    SpeedTarget("many", "tok/s", "many baseline", "baseline", 6),
    SpeedTarget("screenshot", "s", "screenshot setup", "new screen", 3),
    SpeedTarget("pause", "s", "pause photo", "that photo", 8, as_fraction=True),
    SpeedTarget("copy", "tok/s", "solo", "solo", 2),
]
REAL_SIZE_TARGETS = [
    SpeedTarget("photo", "s", "photo peer", "best peer", 1.5),
    SpeedTarget("solo", "tok/s", "solo peer", "best peer", 1.1),
    SpeedTarget("busy", "tok/s", "solo", "quiet solo", 0.6),
    SpeedTarget("many", "tok/s", "many peer", "best peer", 1.5),
]


def table(readings: Readings, rounds: int, real_size: bool = False) -> Table:
    result = Table("", "Vergence", "Against", "Ratio", "Target", "Met", title=f"Median of {rounds}")
    for target in REAL_SIZE_TARGETS if real_size else TARGETS:
        if target.row not in readings:
            continue
        against, ratio, met = "", "", ""
        if gain := target.gain(readings):
            against = f"{median(readings[target.against]):.4g} {target.against_label}"
            ratio, met = target.format_gain(gain), verdict(gain >= target.factor)
        if target.row == "copy":
            copied = min(readings["copied"])
            result.caption = f"Of the copy row's output, {copied:.0%} was copied from its prompt."
            met = met if copied >= MIN_COPIED_SHARE else "void"
        ours = f"{median(readings[target.row]):.4g} {target.unit}"
        bound = ("≤ " if target.as_fraction else "≥ ") + target.format_gain(target.factor)
        result.add_row(target.row, ours, against, ratio, bound, met)
    if "first start" in readings:
        result.add_row("first start", f"{max(readings['first start']):.1f} s")
    start_s, most_s = max(readings["start"]), MAX_REAL_SIZE_START_S if real_size else MAX_START_S
    result.add_row("start", f"{start_s:.1f} s", "", "", f"≤ {most_s} s", verdict(start_s <= most_s))
    return result


def verdict(met: bool) -> str:
    return "yes" if met else "[bold red]NO"
