"""One workload's plots, as SVG. The page has the legend, so they contain no user text."""

import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from .figures import duration
from .report import Run
from .samples import LATENCIES, Latency, latencies

PLOTTED: tuple[Latency, ...] = ("first-token", "inter-token", "total")
MAX_POINTS = 500  # of a series, to keep the page small
STYLE: dict[Any, object] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}

Series = list[tuple[str, list[Run]]]  # the colour and the runs of each server


def draw(series: Series) -> list[str]:
    """Plots latency against load if there are several loads, and otherwise distributions."""
    runs = [run for _, each in series for run in each]
    names: list[Latency] = [n for n in PLOTTED if any(n in r.summary.latency_s for r in runs)]
    with matplotlib.rc_context(STYLE):
        if len(runs) > len(series):
            plots = [*(_latency_curve(series, name) for name in names), _goodput_curve(series)]
        else:
            plots = [*(_distribution(series, name) for name in names), _timeline(series)]
        return [_svg(axes) for axes in plots]


def _distribution(series: Series, name: Latency) -> Axes:
    axes = _axes(f"{LATENCIES[name]}: share of answers within")
    for colour, (run,) in series:
        if values := sorted(latencies(run.samples, name)):
            step = -(-len(values) // MAX_POINTS)
            axes.ecdf(values[::-step], color=colour, linewidth=2)
        if name in run.goals:
            axes.axvline(run.goals[name], color="grey", linestyle=":")
    axes.set_xlim(left=0)
    axes.xaxis.set(major_formatter=_durations(), major_locator=MaxNLocator(4))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _timeline(series: Series) -> Axes:
    axes = _axes("Total, by planned time (a cross is a failure)")
    for colour, (run,) in series:
        for marker, failed in (("o", False), ("x", True)):
            samples = [sample for sample in run.samples if bool(sample.failure) == failed]
            samples = samples[:: len(samples) // MAX_POINTS + 1]
            times, totals = [s.planned_s for s in samples], [s.total_s for s in samples]
            axes.plot(times, totals, marker, color=colour, markersize=6 if failed else 3)
    duration_s = max(run.summary.duration_s for _, (run,) in series)
    axes.set(xlim=(-0.02 * duration_s, duration_s), ylim=(0, axes.get_ylim()[1] * 1.05))
    axes.xaxis.set(major_formatter=_durations(), major_locator=MaxNLocator(4))
    axes.yaxis.set_major_formatter(_durations())
    return axes


def _latency_curve(series: Series, name: Latency) -> Axes:
    axes = _load_axes(f"{LATENCIES[name]}: p50, and p90 dashed", series)
    for colour, runs in series:
        runs = [run for run in runs if name in run.summary.latency_s]
        loads, ranks = list(map(_load, runs)), [run.summary.latency_s[name] for run in runs]
        axes.plot(loads, [each.p50 for each in ranks], "o-", color=colour, markersize=3)
        axes.plot(loads, [each.p90 for each in ranks], "o--", color=colour, markersize=3)
        if runs and name in runs[0].goals:
            axes.axhline(runs[0].goals[name], color="grey", linestyle=":")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(_durations())
    return axes


def _goodput_curve(series: Series) -> Axes:
    axes = _load_axes("Goodput, and throughput dashed, in req/s", series)
    for colour, runs in series:
        loads, style = list(map(_load, runs)), {"color": colour, "markersize": 3}
        axes.plot(loads, [run.summary.goodput_per_s for run in runs], "o-", **style)
        axes.plot(loads, [run.summary.requests_per_s for run in runs], "o--", **style)
    axes.set_ylim(bottom=0)
    return axes


def _load(run: Run) -> float:
    return run.load.rate or run.load.concurrency or 1


def _load_axes(title: str, series: Series) -> Axes:
    runs = [run for _, each in series for run in each]
    units = {"offered req/s" if run.load.rate else "clients" for run in runs}
    axes = _axes(title, " or ".join(sorted(units)))
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    return axes


def _durations() -> FuncFormatter:
    return FuncFormatter(lambda seconds, _: duration(seconds) if seconds else "0")


def _axes(title: str, xlabel: str = "") -> Axes:
    return Figure((4, 2.6), layout="constrained").add_subplot(title=title, xlabel=xlabel)


def _svg(axes: Axes) -> str:
    figure, buffer = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    text = buffer.getvalue()
    return text[text.index("<svg") :]
