"""Parses a media URL without changing its escapes, which a signature may cover."""

import re
from urllib.parse import quote

from yarl import URL

BARE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
ALLOWED_PUNCTUATION = "%/?:@!$&'()*+,;="  # in a path or query, by RFC 3986


def parse_url(text: str) -> URL:
    """The host is normalised, so that the guard sees the name that is connected to."""
    spelled = URL(text, encoded=True)
    path, query = _escape(spelled.raw_path), _escape(spelled.raw_query_string)
    return URL(text).with_path("/").join(URL.build(path=path, query_string=query, encoded=True))


def _escape(text: str) -> str:
    """Escapes only what cannot be sent as it is."""
    # A Location header's bytes that are not UTF-8 arrive as surrogates.
    return quote(BARE_PERCENT.sub("%25", text), ALLOWED_PUNCTUATION, errors="surrogateescape")
