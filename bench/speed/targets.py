"""The speed targets, and the table that compares the measurements with them."""

from dataclasses import dataclass
from statistics import median

from rich.table import Table

Readings = dict[str, list[float]]  # a value for each round

MAX_START_S = 10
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
    SpeedTarget("photo", "s", "photo baseline", "baseline", 2.2),
    SpeedTarget("follow-up", "s", "photo baseline", "baseline photo", 200, as_fraction=True),
    SpeedTarget("moved", "s", "photo baseline", "baseline photo", 20, as_fraction=True),
    SpeedTarget("crowd", "req/s", "crowd baseline", "baseline", 2.4),
    SpeedTarget("solo", "tok/s", "solo baseline", "baseline", 7.5),
    SpeedTarget("many", "tok/s", "many baseline", "baseline", 5.5),
    SpeedTarget("screenshot", "s", "screenshot setup", "new screen", 3),
    SpeedTarget("pause", "s", "pause photo", "that photo", 8, as_fraction=True),
    SpeedTarget("copy", "tok/s", "solo", "solo", 2),
]


def table(readings: Readings, rounds: int) -> Table:
    result = Table("", "Vergence", "Against", "Ratio", "Target", "Met", title=f"Median of {rounds}")
    for target in TARGETS:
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
    start_s = max(readings["start"])
    met = verdict(start_s <= MAX_START_S)
    result.add_row("start", f"{start_s:.1f} s", "", "", f"≤ {MAX_START_S} s", met)
    return result


def verdict(met: bool) -> str:
    return "yes" if met else "[bold red]NO"
