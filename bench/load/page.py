"""Renders a report as one self-contained HTML file."""

import itertools
from pathlib import Path

import jinja2

from .figures import goal_lines, remarks, rows, sweep_line
from .plots import Series, draw
from .report import Report, Run

# The Okabe-Ito palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def render(report: Report) -> str:
    colours = dict(zip(report.servers, itertools.cycle(COLOURS)))

    def series(runs: list[Run]) -> Series:
        servers = dict.fromkeys(run.server for run in runs)
        return [(colours[name], [run for run in runs if run.server == name]) for name in servers]

    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        colours=colours,
        first_runs=[next(run for run in report.runs if run.server == name) for name in colours],
        equal=report.did_equal_work,
        unequal=report.unequal_work,
        goals=goal_lines(report),
        remarks=remarks(report),
        sweeps=[sweep_line(sweep) for sweep in report.sweeps],
        workloads=[
            {"name": name, "runs": runs, "rows": rows(runs), "plots": draw(series(runs))}
            for name, runs in report.by_workload().items()
        ],
    )
