"""`vergence bench` and its subcommands. Each imports its code only when it runs.

The subcommands' docstrings are their help texts.
"""

import signal
import sys
from argparse import RawDescriptionHelpFormatter
from pathlib import Path

from ..engine.config import DEFAULT_MODEL
from ..frontend.cli.lifecycle import SIGNAL_STATUS_BASE
from ..frontend.cli.parser import HelpFormatter, Parser
from .load.flags import add_load_flags, add_output_flags, amount, positive
from .pages import DOCUMENT_MODEL, read_pages, report_page
from .peers.flags import PEER_FLAGS, add_peer_flags, peer_options
from .workloads import WORKLOADS

COMPARE_FLAGS = {"--model", "--rounds", "--only", "--no-baseline", "--busy", "--real-size"}
COMPARE_FLAGS |= PEER_FLAGS
ACCEPT_SERVE_FLAGS = ("compare", "load", "soak", "page", "grammar", "agent", "adapter")
DEFAULT_RULE = """\
With no NAME it runs `compare`; or `load`, if given one of its own flags, such
as --url or --workload. Flags after `--` go to the server that it starts.
These are the flags of `load`. For the others: vergence bench NAME --help"""


def run(words: list[str]) -> int:
    split = words.index("--") if "--" in words else len(words)
    words, serve_flags = words[:split], words[split + 1 :]
    name = words.pop(0) if words and not words[0].startswith("-") else None
    flags = {word.partition("=")[0].replace("_", "-") for word in words if word[:1] == "-"}
    if name is None and (flags <= COMPARE_FLAGS or flags & (COMPARE_FLAGS - {"--model"})):
        name = "compare"
    if name in BENCHMARKS:
        parser = _parser(f"vergence bench {name}", BENCHMARKS[name].__doc__)
    else:
        listing = _format_list("benchmarks", {n: f.__doc__ or "" for n, f in BENCHMARKS.items()})
        parser = _parser("vergence bench", f"{listing}\n\n{DEFAULT_RULE}")
        parser.usage = "vergence bench [NAME] [flags] [-- serve flags]"
        if name is not None:
            parser.error(
                f"unknown benchmark {name}; choose from {', '.join(BENCHMARKS)}, "
                "or put --url, --model or --workload before it"
            )
        name = "load"
    if serve_flags and name not in ACCEPT_SERVE_FLAGS:
        parser.error(f"flags after `--` are only for {', '.join(ACCEPT_SERVE_FLAGS)}")
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        return 0 if BENCHMARKS[name](parser, words, serve_flags) else 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_on_signal(number: int, _frame: object) -> None:
    """Raises SystemExit, so that a server that the benchmark started is stopped too."""
    sys.exit(SIGNAL_STATUS_BASE + number)


def _compare(parser: Parser, words: list[str], serve_flags: list[str]) -> bool:
    """The speed targets, as ratios to plain transformers and to other engines"""
    from .speed.compare import BUSY, REAL_SIZE_ROWS, ROWS, compare, real_size_model

    _add_model(parser)
    parser.add_argument("--rounds", type=positive, default=1, help="Take the median of this many")
    about = f"Some of {', '.join(ROWS)}"
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=about)
    parser.add_argument("--no-baseline", action="store_true", help="Skip transformers")
    parser.add_argument("--busy", action="store_true", help="Add a row: solo beside a busy loop")
    about = "Time a 2B model with random weights, or a Qwen-VL --model, against the best peer"
    parser.add_argument("--real-size", action="store_true", help=about)
    add_peer_flags(parser)
    a = parser.parse_strictly(words)
    model, rows, options = a.model, a.only, peer_options(a, all_by_default=a.real_size)
    if a.real_size:
        rows = REAL_SIZE_ROWS if rows is ROWS else rows
        if not {*rows} <= {*REAL_SIZE_ROWS}:
            parser.error(f"--real-size has only the rows {', '.join(REAL_SIZE_ROWS)}")
        model = real_size_model() if model == DEFAULT_MODEL else model
    with_baseline = not (a.no_baseline or a.real_size)
    rows = [*rows, BUSY] if a.busy else rows
    compare(model, serve_flags, a.rounds, rows, with_baseline, options, a.real_size)
    return True


def _load(parser: Parser, words: list[str], serve_flags: list[str]) -> bool:
    """Latency and throughput of any servers with OpenAI's API"""
    from .load.command import load_test

    parser.epilog = _format_list("workloads", {name: w.about for name, w in WORKLOADS.items()})
    add_load_flags(parser)
    return load_test(parser.parse_strictly(words), serve_flags)


def _report(parser: Parser, words: list[str], _: list[str]) -> bool:
    """Saved load tests side by side"""
    from .load.command import join_reports

    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="Written by --json")
    add_output_flags(parser)
    return join_reports(parser.parse_strictly(words))


def _soak(parser: Parser, words: list[str], serve_flags: list[str]) -> bool:
    """Mixed traffic with disconnects, bad input, hostile neighbours and kills"""
    from .endurance.soak import SoakOptions, soak

    _add_model(parser)
    parser.add_argument("--duration", type=positive, default=300, metavar="S")
    parser.add_argument("--requests", type=positive, default=1_000_000, metavar="N")
    parser.add_argument("--clients", type=_count, default=8, metavar="N", help="Of mixed traffic")
    parser.add_argument("--kill-every", type=_interval, default=60, metavar="S", help="0 for never")
    parser.add_argument(
        "--kills", type=_count, default=0, metavar="N", help="Go on until this many"
    )
    parser.add_argument(
        "--neighbour-every", type=_interval, default=5, metavar="S", help="0 for never"
    )
    parser.add_argument("--hang-after", type=amount, default=600, metavar="S")
    parser.add_argument("--seed", type=int, default=0)
    a = parser.parse_strictly(words)
    options = SoakOptions(
        a.duration,
        a.requests,
        a.clients,
        a.kill_every,
        a.hang_after,
        a.seed,
        a.neighbour_every,
        a.kills,
    )
    return soak(a.model, serve_flags, options)


def _accuracy(parser: Parser, words: list[str], _: list[str]) -> bool:
    """How far the fast default is from the exact mode"""
    _add_model(parser)
    parser.add_argument("--int4", action="store_true", help="Also measure --quantization int4")
    arguments = parser.parse_strictly(words)
    from .quality import accuracy

    return accuracy.run(arguments.model, arguments.int4)


def _reading(parser: Parser, words: list[str], _: list[str]) -> bool:
    """How well the fast default reads real PDFs, beside the exact mode"""
    from .quality import reading

    parser.add_argument("files", nargs="+", metavar="FILE", help="A PDF, or FILE#page=1-3")
    _add_model(parser, DOCUMENT_MODEL)
    parser.add_argument("--kv-cache-dtype", default="auto", metavar="NAME", help="Of the default")
    parser.add_argument("--save", type=Path, metavar="DIR", help="Keep the transcriptions here")
    a = parser.parse_strictly(words)
    return reading.run(a.model, a.files, a.kv_cache_dtype, a.save)


def _page(parser: Parser, words: list[str], serve_flags: list[str]) -> bool:
    """Seconds a page, with and without its text layer, beside other engines"""
    from .speed import page

    about = "A PDF, or FILE#page=1-3 (default: a made-up report)"
    parser.add_argument("files", nargs="*", metavar="FILE", help=about)
    _add_model(parser, DOCUMENT_MODEL)
    parser.add_argument("--no-baseline", action="store_true", help="Skip transformers")
    add_peer_flags(parser)
    a = parser.parse_strictly(words)
    pages = list(read_pages(a.files)) or [report_page(seed=0)]
    return page.run(a.model, pages, not a.no_baseline, serve_flags, peer_options(a))


def _grammar(parser: Parser, words: list[str], serve_flags: list[str]) -> bool:
    """The speed of constrained decoding beside that of free decoding"""
    from .speed import structured_output

    _add_model(parser)
    return structured_output.run(parser.parse_strictly(words).model, serve_flags)


def _agent(parser: Parser, words: list[str], serve_flags: list[str]) -> bool:
    """Twenty turns of an agent that adds a screenshot in each"""
    from .speed import agent

    _add_model(parser)
    return agent.run(parser.parse_strictly(words).model, serve_flags)


def _adapter(parser: Parser, words: list[str], serve_flags: list[str]) -> bool:
    """The speed with a LoRA adapter of rank 16, beside that without"""
    _add_model(parser)
    model = parser.parse_strictly(words).model
    from .speed import adapter

    return adapter.run(model, serve_flags)


def _width(parser: Parser, words: list[str], _: list[str]) -> bool:
    """A few layers of a large hybrid and of a mixture of experts, beside transformers"""
    parser.parse_strictly(words)
    from .speed import real_width

    real_width.run()
    return True


def _models(parser: Parser, words: list[str], _: list[str]) -> bool:
    """A tiny model of each of transformers' types, served on its own code and compared"""
    parser.add_argument("types", nargs="*", metavar="TYPE", help="Such as llava (default: all)")
    parser.add_argument("--write", type=Path, metavar="FILE", help="Save the results as Markdown")
    a = parser.parse_strictly(words)
    from .models import sweep

    if unknown := {*a.types} - {*sweep.TYPES}:
        parser.error(f"{min(unknown)} is no image-text-to-text type of transformers")
    return sweep.run(a.types, a.write)


def _kernels(parser: Parser, words: list[str], _: list[str]) -> bool:
    """Each kernel beside this host's ceilings"""
    parser.parse_strictly(words)
    from .speed import cpu_kernels

    cpu_kernels.run()
    return True


def _overhead(parser: Parser, words: list[str], _: list[str]) -> bool:
    """The frontend and the core over a worker that computes nothing"""
    parser.parse_strictly(words)
    from .speed import overhead

    return overhead.run()


def _frontend(parser: Parser, words: list[str], _: list[str]) -> bool:
    """Streams and images a second through one frontend, for 1, 2 and 8 idle replicas"""
    parser.parse_strictly(words)
    from .speed import frontend

    frontend.run()
    return True


def _host(parser: Parser, words: list[str], _: list[str]) -> bool:
    """The host's time and launches for a step on a GPU, measured without one"""
    parser.parse_strictly(words)
    from .speed import host

    return host.run()


class _ListHelpFormatter(RawDescriptionHelpFormatter, HelpFormatter):
    """Keeps the line breaks in the lists of benchmarks and workloads."""


def _parser(name: str, about: str | None) -> Parser:
    return Parser(prog=name, description=about, formatter_class=_ListHelpFormatter)


def _format_list(title: str, descriptions: dict[str, str]) -> str:
    lines = [f"  {name:<12}{about}" for name, about in descriptions.items()]
    return "\n".join([f"{title}:", *lines])


def _count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def _interval(text: str) -> float:
    return 0 if text == "0" else amount(text)


def _add_model(parser: Parser, default: str = DEFAULT_MODEL) -> None:
    parser.add_argument("--model", default=default, help="A hub name or a folder")


BENCHMARKS = {
    "compare": _compare,
    "load": _load,
    "report": _report,
    "soak": _soak,
    "accuracy": _accuracy,
    "reading": _reading,
    "page": _page,
    "grammar": _grammar,
    "agent": _agent,
    "adapter": _adapter,
    "models": _models,
    "kernels": _kernels,
    "width": _width,
    "overhead": _overhead,
    "frontend": _frontend,
    "host": _host,
}
