"""JSON for readers that split it into lines: events of a stream, and results of a batch."""

import msgspec

# JSON allows these in strings, but str.splitlines, and so httpx's iter_lines, splits at them.
_ESCAPES = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def encode_line(content: object) -> bytes:
    """Without a line ending."""
    line = msgspec.json.encode(content)
    if not line.isascii():
        for raw, escaped in _ESCAPES:
            line = line.replace(raw, escaped)
    return line
