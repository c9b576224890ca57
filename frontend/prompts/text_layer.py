"""Turns a PDF page's text layer into a guess at what a model writes when it reads the page."""

import re

SOFT_HYPHENS = re.compile("[\x02\xad\ufffe]\\s*")  # PDFium's marks where a word was broken
LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
FULL_LINE_SHARE = 0.8  # of the characters of the longest line nearby
NARROWEST_COLUMN = 30  # characters


def as_running_text(layer: str) -> str:
    """Models join the lines of a paragraph, and the halves of a hyphenated word."""
    lines = [line.split() for line in layer.translate(LIGATURES).splitlines() if line.strip()]
    pieces = []
    for index, words in enumerate(lines):
        pieces += [
            SOFT_HYPHENS.sub("", " ".join(words)),
            "\n" if _ends_paragraph(lines, index) else " ",
        ]
    return "".join(pieces[:-1])


def _ends_paragraph(lines: list[list[str]], index: int) -> bool:
    """If the next word would have fitted on this line."""
    widths = [_width(line) for line in lines[max(index - 1, 0) : index + 3]]
    following = lines[index + 1][:1] if index + 1 < len(lines) else []
    return _width(lines[index] + following) < max(FULL_LINE_SHARE * max(widths), NARROWEST_COLUMN)


def _width(words: list[str]) -> float:
    """PDFium gives the lines around a broken word as one."""
    text = " ".join(words)
    return len(text) / len(SOFT_HYPHENS.split(text))
