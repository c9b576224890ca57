"""Parsers for flag values."""

import json
import re
from argparse import ArgumentTypeError
from decimal import Decimal
from typing import Any

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def whole_number(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if match := re.fullmatch(r"(-?\d+(?:\.\d+)?)([kmgKMG]?)", text):
        number = Decimal(match[1]) * UNITS[match[2]]
        if number == int(number):
            return int(number)
    raise ArgumentTypeError(f"{text!r} is not a whole number, such as 8192 or 8K")


def mapping(text: str) -> dict[str, Any]:
    """Parses a JSON object, or name=value pairs such as image=50,video=2."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        pairs = (pair.split("=", 1) for pair in text.split(","))
        return {name.strip(): json.loads(value) for name, value in pairs}
    except (ValueError, RecursionError):
        raise ArgumentTypeError(f"{text!r:.200} is neither JSON nor name=value pairs") from None


def texts(text: str) -> list[str]:
    """Parses a JSON list of strings. Any other text is a list of one."""
    items = json_or_text(text)
    is_list = isinstance(items, list) and all(isinstance(item, str) for item in items)
    return items if is_list else [text]


def json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError):
        return text
