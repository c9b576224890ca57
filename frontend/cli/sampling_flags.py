"""The flags of `chat` and `batch` that set a request's fields."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..params.sampling import SamplingParams
from ..params.validation import convert
from .parser import Parser

NUMBERS = {
    "max_tokens": (int, "The longest answer (default: what the context leaves)"),
    "seed": (int, "Makes sampling reproducible"),
    "top_p": (float, "Sample from the likeliest tokens that make up this share"),
    "top_k": (int, "Sample from this many of the likeliest tokens"),
    "min_p": (float, "Leave out tokens with less than this share of the best one's chance"),
    "repetition_penalty": (float, "Above 1, makes tokens less likely once they have come"),
    "presence_penalty": (float, "-2 to 2, taken from the logit of a token that has come"),
    "frequency_penalty": (float, "-2 to 2, taken from it for each time"),
    "no_repeat_ngram_size": (int, "Let no run of this many tokens come twice"),
}
SWITCHES = {
    "repetition_detection": "End an answer that is caught in a loop",
    "skip_special_tokens": "Drop all special tokens, or keep all (default: keep only markup)",
}
FIELDS = ("temperature", *NUMBERS, *SWITCHES, "stop", "guided_json")


def add_sampling_flags(parser: Parser, default_temperature: str) -> None:
    """The parser must resolve conflicts: --seed replaces the one that the engine flags ignore."""
    add = parser.topic("sampling").add_argument
    temperature = (float, f"0 to 2, where 0 is greedy (default: {default_temperature})")
    for name, (kind, about) in ({"temperature": temperature} | NUMBERS).items():
        add("--" + name.replace("_", "-"), type=kind, metavar="N", help=about)
    for name, about in SWITCHES.items():
        add("--" + name.replace("_", "-"), action=argparse.BooleanOptionalAction, help=about)
    add("--stop", action="append", metavar="TEXT", help="End here. May be given many times")
    about = "Answer in JSON that fits this schema, or the one in this file"
    add("--json-schema", dest="guided_json", type=_schema, metavar="JSON|FILE", help=about)


def sampling_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, once they are checked."""
    fields = {name: value for name in FIELDS if (value := getattr(arguments, name)) is not None}
    convert(fields, SamplingParams)
    return fields


def _schema(text: str) -> dict[str, Any]:
    try:
        inline = text.lstrip().startswith("{")
        schema = json.loads(text if inline else Path(text).expanduser().read_bytes())
    except (OSError, ValueError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text!r:.80} as JSON: {error}") from None
    if not isinstance(schema, dict):
        raise argparse.ArgumentTypeError("a schema must be a JSON object")
    return schema
