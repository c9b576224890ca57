"""Turns a PDF page's text layer into a guess at what a model writes when it reads the page."""

import re

SOFT_HYPHENS = re.compile("[\x02\xad\ufffe]\\s*")  # PDFium's marks where a word was broken
LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})


def as_running_text(layer: str) -> str:
    """Models join the lines of a paragraph, and the halves of a hyphenated word."""
    return " ".join(SOFT_HYPHENS.sub("", layer).translate(LIGATURES).split())
