"""Checks plain values against a declared type, with errors that name the field."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from ..errors import InvalidValue

Checked = TypeVar("Checked")

MAX_LOGGED_NAMES = 256
CHECKED_CHARACTERS = 1 << 20  # at a time, so that other threads get the GIL in between

logger = logging.getLogger("vergence")
_logged_names: defaultdict[str, set[str]] = defaultdict(set)


def convert(value: Any, kind: type[Checked], *, string_keys: bool = False) -> Checked:
    """With `string_keys`, as in JSON, a key such as "12" may stand for a number."""
    try:
        return msgspec.convert(value, kind, str_keys=string_keys)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        named = re.search(r"`\$\.([\w.\[\]]*?)(\[\.\.\.\])?`", place) or re.search(
            r"required field `(\w+)`", problem
        )
        param = named[1] if named else None
        raise InvalidValue(f"Invalid {param or 'request'}: {problem}.", param) from None


def check_text(text: Any, param: str) -> str:
    if not isinstance(text, str):
        raise wrong_type(param, "a string", text)
    for start in range(0, 0 if text.isascii() else len(text), CHECKED_CHARACTERS):
        try:
            text[start : start + CHECKED_CHARACTERS].encode()
        except UnicodeEncodeError as error:
            raise InvalidValue(
                f"{param} has half of a surrogate pair at character {start + error.start}. "
                "Send whole Unicode characters.",
                param,
            ) from None
    return text


def wrong_type(param: str, expected: str, value: Any) -> InvalidValue:
    found = "null" if value is None else type(value).__name__
    return InvalidValue(f"{param} must be {expected}, not {found}.", param)


def log_ignored(place: str, names: Iterable[object]) -> None:
    """Logs each unknown field's name once."""
    logged = _logged_names[place]
    for name in {str(name)[:64] for name in names} - logged:
        if len(logged) < MAX_LOGGED_NAMES:
            logged.add(name)
            logger.info("Ignoring the unknown %s field %r", place, name)
