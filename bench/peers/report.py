"""Prints Vergence's figures beside every peer's."""

import shlex
from collections import defaultdict
from collections.abc import Mapping

from rich.console import Console
from rich.table import Table

from .lineup import BASELINE
from .panel import Panel

Figures = Mapping[str, float]  # by row


def best_peer(row: str, unit: str, peers: Mapping[str, Figures]) -> str | None:
    names = [name for name, figures in peers.items() if row in figures and name != BASELINE]
    return (min if unit == "s" else max)(names, key=lambda name: peers[name][row], default=None)


def peer_table(units: Mapping[str, str], ours: Figures, peers: Mapping[str, Figures]) -> Table:
    """A column for each of `units`. The best peer's figure in each has a star."""
    table = Table("", *(f"{row}, {unit}" for row, unit in units.items()), title="Beside the peers")
    best = {row: best_peer(row, unit, peers) for row, unit in units.items()}
    for name, figures in {"Vergence": ours, **peers}.items():
        cells = [
            f"{figures[row]:.4g}" + " *" * (best[row] == name) if row in figures else ""
            for row in units
        ]
        table.add_row(name, *cells)
    ratios = []
    for row, name in best.items():
        ratio = name and (ours[row] / peers[name][row]) ** (-1 if units[row] == "s" else 1)
        ratios.append(f"{ratio:.2f}x" if ratio else "")
    table.add_section()
    table.add_row("Over the best peer (*)", *ratios)
    return table


def print_notes(panel: Panel, host: str, serve_flags: list[str]) -> None:
    notes = [f"Processor: {host}.", f"Vergence: {shlex.join(serve_flags) or 'its defaults'}."]
    for name, results in panel.results.items():
        rows: dict[str, dict[str, None]] = defaultdict(dict)
        for work, timing in results:
            rows[timing.settings][work.row] = None
        uses = [key + f" ({', '.join(each)})" * (len(rows) > 1) for key, each in rows.items()]
        notes.append(f"{name}: {'; '.join(uses)}.")
    if panel.timed_apart:
        notes.append(f"Timed after Vergence, for lack of memory: {', '.join(panel.timed_apart)}.")
    Console(markup=False, highlight=False).print(*notes, *panel.problems, sep="\n")
