"""Acts on the vLLM and LMDeploy flags that `foreign_flags.py` lists."""

import os
import sys
from argparse import SUPPRESS, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from ...engine.checkpoint import DEFAULT_REVISION
from ...engine.errors import StartupError
from ...engine.logs import in_log_format
from .foreign_flags import ENVIRONMENT, IGNORED, REFUSED, TRANSLATED, UNTRANSLATED_REASON, WARNED
from .parser import Parser
from .values import texts


def add_foreign_flags(parser: Parser) -> None:
    for name, value in split_rows(
        [*IGNORED.values(), *REFUSED.values(), *WARNED.values(), *TRANSLATED, *ENVIRONMENT]
    ):
        syntax: dict[str, Any] = {"nargs": "+"} if value in ("...", "*") else {}
        syntax = syntax if value else {"action": BooleanOptionalAction}
        parser.add_argument(name, dest=name, default=SUPPRESS, help=SUPPRESS, **syntax)
        if value.startswith("["):
            parser.optional_values.add(name)


def read_foreign_flags(arguments: Namespace, model: str) -> dict[str, Any]:
    """Returns the engine options that foreign flags translate to. Raises all refusals at once."""
    given = vars(arguments)
    own = {"MODEL": model, "REVISION": given.get("revision") or DEFAULT_REVISION}
    if refusals := list(_objections(REFUSED, given, own)):
        raise StartupError("\n".join(refusals))
    for objection in _objections(WARNED, given, own):
        notify(f"Warning: {objection}")
    for reason, row in IGNORED.items():
        if names := [name for name, _ in split_rows([row]) if name in given]:
            notify(f"Ignoring {', '.join(names)}. {reason}.")
    for usage, variable in ENVIRONMENT.items():
        value = given.get(usage.split()[0], "")
        is_bare = usage.endswith("]") and value.lower() == "true"
        if value and not is_bare:
            os.environ[variable] = value
    return _translate(given)


def split_rows(rows: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields each flag's name and its value placeholder, which is empty for a switch."""
    for row in rows:
        for usage in row.split(", "):
            name, _, value = usage.partition(" ")
            yield name, value


def merged(options: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Applies `overrides`. An option that is a JSON object is merged key by key."""
    return options | {
        name: options.get(name, {}) | value if isinstance(value, dict) else value
        for name, value in overrides.items()
    }


def notify(message: str) -> None:
    """Prints rather than logs, so that no --log-level hides the message."""
    print(in_log_format(message), file=sys.stderr)


def _objections(table: dict[str, str], given: dict[str, Any], own: dict[str, str]) -> Iterator[str]:
    for reason, row in table.items():
        flags = split_rows([row])
        if names := [name for name, ok in flags if _changes_behaviour(given.get(name), ok, own)]:
            yield f"Cannot honour {', '.join(names)}. {reason}."


def _changes_behaviour(value: Any, accepted: str, own: dict[str, str]) -> bool:
    """Whether a flag was given, with a value other than those that match Vergence's behaviour."""
    if not value:
        return False
    if accepted in own:
        return PurePath(value) != PurePath(own[accepted])
    if accepted == "*":
        return any(texts(text) != ["*"] for text in value)
    return accepted.isupper() or value not in accepted.split("|")


def _translate(given: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for usage, translate in TRANSLATED.items():
        if (name := usage.split()[0]) in given:
            try:
                translation = translate(given[name])
            except (ArgumentTypeError, ValueError) as error:
                raise StartupError(f"Bad value for {name}: {error}.") from None
            if translation is None:
                notify(f"Ignoring {name}. {UNTRANSLATED_REASON}.")
            options = merged(options, translation or {})
    return options
