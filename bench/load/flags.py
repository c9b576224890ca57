"""The flags of a load test."""

import argparse
import json
import math
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...frontend.cli.parser import Parser
from ..client import Json
from ..workloads import QUESTION
from .samples import LATENCIES

DEFAULT_DURATION_S = 20.0
SMALLEST_AMOUNT, LARGEST_AMOUNT = 1e-4, 1e6


def add_load_flags(parser: Parser) -> None:
    add = parser.topic("servers (one value for all, or one for each URL)").add_argument
    add_list = partial(add, nargs="+", action="extend", default=[])
    add_list("--url", help="Servers with OpenAI's API; by default a Vergence is started")
    add_list("--api-key", metavar="KEY", help="A bearer key")
    add_list("--model", help="By default the server's first; with no URL, the one to serve")
    add_list("--label", metavar="TEXT", help="The server's name in the report")
    add_list("--extra-body", type=_object, metavar="JSON", help="More fields; null removes one")

    add = parser.topic("work").add_argument
    add_list = partial(add, nargs="+", action="extend", default=[])
    about = "Those below (default: the first six), JSONL files or image folders"
    add_list("--workload", metavar="NAME", help=about)
    about = f"The question on a folder's images (default: {QUESTION})"
    add("--prompt", metavar="TEXT", help=about)
    add("--verbatim", action="store_true", help="Do not make your own files new to the caches")
    add("--salt", metavar="TEXT", help="Send the very inputs of an earlier run, not new ones")

    add = parser.topic("arrivals (by default, each workload's own)").add_argument
    add_list = partial(add, nargs="+", action="extend", default=[])
    add_list("--concurrency", type=positive, metavar="N", help="Clients that wait for each answer")
    add_list("--rate", type=amount, metavar="R", help="Poisson arrivals, in requests a second")
    add("--sweep", action="store_true", help="Find the highest rate within the goals")
    add("--requests", type=positive, metavar="N", help="The length of a run")
    about = f"Or that of a run at a rate (default: {DEFAULT_DURATION_S:g})"
    add("--duration", type=amount, metavar="S", help=about)
    add("--seed", type=int, default=0, metavar="N", help="Of the arrival times (default: 0)")

    add = parser.topic("goals").add_argument
    add_list = partial(add, nargs="+", action="extend", default=[])
    add_list("--goal", type=_goal, metavar="NAME=S", help=f"A limit on {', '.join(LATENCIES)}")
    about = "Of requests within the goals, for a rate to pass a sweep (default: 0.9)"
    add("--attainment", type=_share, default=0.9, metavar="SHARE", help=about)
    about = "A request that takes longer has hung (default: 600)"
    add("--timeout", type=amount, default=600.0, metavar="S", help=about)
    add_output_flags(parser)


def add_output_flags(parser: Parser) -> None:
    add = parser.topic("output").add_argument
    add("--json", type=_writable, metavar="FILE", help="Save the figures and each request's times")
    add("--html", type=_writable, metavar="FILE", help="Save a page with plots")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str, most: float = LARGEST_AMOUNT) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not SMALLEST_AMOUNT <= value <= most:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number from {SMALLEST_AMOUNT:g} to {most:,.0f}"
        )
    return value


def _share(text: str) -> float:
    return amount(text, most=1)


def _goal(text: str) -> tuple[str, float]:
    name, _, seconds = text.partition("=")
    with suppress(argparse.ArgumentTypeError):
        if name in LATENCIES:
            return name, amount(seconds)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a goal. Write NAME=SECONDS, as in total=0.5, "
        f"with one of {', '.join(LATENCIES)}"
    )


def _object(text: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r:.200} is not a JSON object")
    return value


def _writable(text: str) -> Path:
    """Checked before the run, so that a bad path cannot lose its results."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else f"{path.parent}/", os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}. Name a file in a writable folder")
    return path
