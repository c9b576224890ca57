"""Derives command-line flags from the structs that define the options."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct, inspect

from ...engine.config import DEFAULT_MODEL, EngineConfig, Options, parse_options
from ...engine.errors import StartupError
from ...engine.logs import FORMAT_VARIABLE
from .foreign import add_foreign_flags, merged, notify, read_foreign_flags
from .foreign_flags import ALIAS_NOTICES, UNSUPPORTED_VALUE_HINTS, VALUE_ALIASES
from .parser import CONFIG_FLAG, Parser
from .values import mapping, texts, whole_number

LOG_LEVELS = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
LEVEL_ALIASES = {"WARN": "WARNING", "FATAL": "CRITICAL", "NOTSET": "DEBUG"}
SCALARS: dict[type, Callable[[str], Any]] = {
    inspect.IntType: whole_number,
    inspect.FloatType: float,
    inspect.StrType: str,
}
FOREIGN_HELP = (
    "Other flags of vLLM and LMDeploy, such as --trust-remote-code and --backend, are translated, "
    "ignored with a notice, or refused with the reason. See docs/flags.md."
)


def add_engine_flags(parser: Parser, *, positional_model: bool = True) -> None:
    if positional_model:
        about = f"A hub name or a folder (default: {DEFAULT_MODEL})"
        parser.add_argument("model_argument", nargs="?", metavar="MODEL", help=about)
    about = "Flags from a YAML file; the command line wins"
    parser.add_argument(CONFIG_FLAG, type=Path, metavar="FILE", help=about)
    add_flags(parser, EngineConfig)
    add_foreign_flags(parser)
    parser.epilog = parser.epilog or FOREIGN_HELP


def add_log_level(parser: Parser) -> None:
    parser.topic("logging").add_argument(
        "--log-level",
        type=lambda text: LEVEL_ALIASES.get(text.upper(), text.upper()),
        choices=LOG_LEVELS,
        default="INFO",
        metavar="|".join(LOG_LEVELS),
        help="The least that is logged (default: %(default)s)",
    )
    parser.topic("logging").add_argument(
        "--log-format",
        action=_SetLogFormat,
        choices=["text", "json"],
        metavar="text|json",
        help="json writes an object a line, with its date (default: text)",
    )


def engine_config(arguments: argparse.Namespace) -> EngineConfig:
    if model := getattr(arguments, "model_argument", None):
        if getattr(arguments, "model", model) != model:
            raise StartupError(f"Two models were named: {model} and {arguments.model}. Name one.")
        arguments.model = model
    if not hasattr(arguments, "model"):
        _refuse_model_after_list(arguments)
    translated = read_foreign_flags(arguments, getattr(arguments, "model", DEFAULT_MODEL))
    options = merged(translated, _given_options(arguments, EngineConfig))
    if limits := options.get("limit_mm_per_prompt"):
        options["limit_mm_per_prompt"] = _media_counts(limits)
    return _validated(EngineConfig, options)


def add_flags(parser: Parser, options: type[Struct], title: str = "") -> None:
    """Adds a flag for each field, under the field's own topic or, if given, under `title`."""
    struct, heading = inspect.type_info(options), ""
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        assert isinstance(field.type, inspect.Metadata), f"{field.name} needs flag()"
        extra = field.type.extra or {}
        about = (field.type.extra_json_schema or {})["description"] + _default_suffix(field.default)
        heading = title or extra.get("topic", heading)
        parser.topic(heading).add_argument(
            _flag_name(field.name),
            *extra["aliases"],
            default=argparse.SUPPRESS,
            **_argparse_settings(field.name, field.type.type, about, extra["value"]),
        )


def read_flags(arguments: argparse.Namespace, options: type[Options]) -> Options:
    return _validated(options, _given_options(arguments, options))


def _given_options(arguments: argparse.Namespace, options: type[Struct]) -> dict[str, Any]:
    return {
        name: value for name, value in vars(arguments).items() if name in options.__struct_fields__
    }


def _validated(options: type[Options], values: dict[str, Any]) -> Options:
    try:
        return parse_options(options, values)
    except StartupError as error:
        field = re.search(r"`(\w+)[^`]*`\.$", str(error))
        raise StartupError(f"{error} Check {_flag_name(field[1])}." if field else error) from None


def _refuse_model_after_list(arguments: argparse.Namespace) -> None:
    """In `--api-key KEY owner/name` the name would become a key, and another model be served."""
    for name, values in vars(arguments).items():
        if isinstance(values, list) and len(values) > 1:
            last = str(values[-1])
            is_name = "/" in last and not re.search("://|=|{", last)  # and not a URL or an adapter
            if is_name or Path(last, "config.json").exists():
                raise StartupError(
                    f"{_flag_name(name)} takes several values, so it is unclear whether "
                    "its last is the model. Put MODEL before the flags, or use --model."
                )


def _media_counts(limits: dict[str, Any]) -> dict[str, Any]:
    """Keeps only the counts. vLLM also takes profiling sizes and `audio=0`, which are dropped."""
    counts = {
        kind: limit.get("count") if isinstance(limit, dict) else limit
        for kind, limit in limits.items()
    }
    return {kind: n for kind, n in counts.items() if n is not None and (kind, n) != ("audio", 0)}


def _flag_name(option: str) -> str:
    return "--" + option.lstrip("-").replace("_", "-")


def _default_suffix(value: object) -> str:
    if isinstance(value, bool):
        return " (default: on)" if value else ""
    if isinstance(value, float):
        value = f"{value:g}"
    return f" (default: {value})" if isinstance(value, str | int) else ""


def _argparse_settings(option: str, kind: inspect.Type, about: str, metavar: str) -> dict[str, Any]:
    match kind:
        case inspect.UnionType(types=(inner, _)):
            return _argparse_settings(option, inner, about, metavar)
        case inspect.BoolType():
            return {"help": about, "action": argparse.BooleanOptionalAction}
        case inspect.ListType():
            metavar = metavar or "TEXT"
            return {"help": about, "action": _Accumulate, "nargs": "+", "metavar": metavar}
        case inspect.DictType():
            return {"help": about, "action": _Accumulate, "type": mapping, "metavar": "JSON"}
        case inspect.LiteralType(values=values):
            read, metavar = _one_of(option, values), "|".join(map(str, values))
            if len(values) > 4:  # too many to fit beside the flag's names
                about, metavar = f"{', '.join(map(str, values))}. {about}", "NAME"
        case _:
            read = SCALARS[type(kind)]
            metavar = metavar or ("TEXT" if read is str else "N")
    return {"help": about, "type": _with_aliases(option, read), "metavar": metavar}


def _one_of(option: str, values: Sequence[Any]) -> Callable[[str], Any]:
    choices = {str(value): value for value in values}

    def choice(text: str) -> Any:
        if text not in choices:
            advice = f". {hint}" if (hint := UNSUPPORTED_VALUE_HINTS.get(option)) else ""
            raise argparse.ArgumentTypeError(f"{text} is not one of {', '.join(choices)}{advice}")
        return choices[text]

    return choice


def _with_aliases(option: str, read: Callable[[str], Any]) -> Callable[[str], Any]:
    if not (aliases := VALUE_ALIASES.get(option)):
        return read

    def read_alias(text: str) -> Any:
        if text not in aliases:
            return read(text)
        if notice := ALIAS_NOTICES.get(option):
            notify(f"Reading {_flag_name(option)} {text} as {aliases[text]}. {notice}")
        return aliases[text]

    return read_alias


class _SetLogFormat(argparse.Action):
    """At once, since reading the other flags may print notices."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        os.environ[FORMAT_VARIABLE] = values


class _Accumulate(argparse.Action):
    """A repeated flag adds to its list or its JSON object."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        if isinstance(values, dict):
            values = getattr(namespace, self.dest, {}) | values
        else:
            values = [*getattr(namespace, self.dest, []), *chain(*map(texts, values))]
        setattr(namespace, self.dest, values)
