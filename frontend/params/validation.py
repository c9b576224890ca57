"""Checks plain values against a declared type, with errors that name the field."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any, TypeVar

import msgspec
import numpy as np

from ..errors import InvalidValue

Checked = TypeVar("Checked")

MAX_LOGGED_NAMES = 256
CHECKED_CHARACTERS = 1 << 20  # at a time, so that other threads get the GIL in between

logger = logging.getLogger("vergence")
_logged_names: defaultdict[str, set[str]] = defaultdict(set)


def convert(value: Any, kind: type[Checked], *, string_keys: bool = False) -> Checked:
    """Where a number or a switch is declared, 3.0 and "3" are 3, and 1 and "true" are True.

    With `string_keys`, as in JSON, a key such as "12" may stand for a number.
    """
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=string_keys)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        named = re.search(r"`\$\.([\w.\[\]]*?)(\[\.\.\.\])?`", place) or re.search(
            r"required field `(\w+)`", problem
        )
        param = named[1] if named else None
        raise InvalidValue(f"Invalid {param or 'request'}: {problem}.", param) from None


def without_numpy(value: Any, depth: int = 2) -> Any:
    """Python's own values in place of NumPy's, down to `depth` levels of lists and dicts."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if depth and isinstance(value, dict):
        return {without_numpy(k, 0): without_numpy(v, depth - 1) for k, v in value.items()}
    if depth and isinstance(value, list | tuple) and not set(map(type, value)) <= {int, str}:
        return [without_numpy(item, depth - 1) for item in value]
    return value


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
    for name in {str(name)[:64] for name in islice(names, MAX_LOGGED_NAMES)} - logged:
        if len(logged) < MAX_LOGGED_NAMES:
            logged.add(name)
            logger.info("Ignoring the unknown %s field %r", place, name)
