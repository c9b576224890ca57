"""Limits on a request's JSON, over HTTP or in a batch file. They are checked before parsing."""

import numpy as np

from ..errors import InvalidValue, RequestTooLarge

MIB = 1 << 20
MAX_BODY_BYTES = 256 * MIB
MAX_DEPTH = 128
MAX_VALUES = 1 << 21  # parsed, each costs some 60 bytes however short its text

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


class JsonLimiter:
    """Counts a JSON text's depth and values as it arrives, and raises once either is too high."""

    def __init__(self) -> None:
        self._escape = b""  # a backslash that ended the last chunk
        self._in_string = False
        self._depth = 0
        self._values = 0

    def feed(self, chunk: bytes) -> None:
        if self._in_string and not self._escape and b'"' not in chunk and b"\\" not in chunk:
            return  # as in most of an image, and searching is far quicker than translating
        chunk = self._escape + chunk
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if chunk.endswith(b"\\") else b""
        if not (skeleton := chunk.translate(None, _NOT_STRUCTURE)):
            return
        marks = np.frombuffer(skeleton, np.uint8)
        quotes = marks == ord('"')
        in_string = np.logical_xor.accumulate(quotes) ^ self._in_string
        changes = _DEPTH_CHANGE[marks[~(in_string | quotes)]]
        self._in_string = bool(in_string[-1])
        if self._depth + changes.cumsum().max(initial=0) > MAX_DEPTH:
            raise InvalidValue(f"The body's JSON is nested more than {MAX_DEPTH} deep. Flatten it.")
        self._depth += int(changes.sum())
        self._values += int(np.count_nonzero(changes >= 0))
        if self._values > MAX_VALUES:
            raise RequestTooLarge(f"The body holds more than {MAX_VALUES} JSON values. Send less.")
