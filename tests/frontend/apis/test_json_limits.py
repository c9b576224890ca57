import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vergence.frontend.apis.json_limits import MAX_DEPTH, JsonLimiter
from vergence.frontend.errors import InvalidValue, RequestTooLarge

TRICKY_TEXT = st.text('"\\[]{},a', max_size=12)


@settings(derandomize=True, deadline=None)
@given(st.lists(TRICKY_TEXT, min_size=1, max_size=4), st.integers(1, 9), st.booleans())
def test_depth_is_exact_whatever_strings_hold_and_wherever_chunks_end(texts, size, too_deep):
    value = []
    for level in range(MAX_DEPTH - 1 + too_deep):
        text = texts[level % len(texts)]
        value = [text, value] if level % 2 else {text: value}
    body, limiter = json.dumps(value).encode(), JsonLimiter()
    try:
        for start in range(0, len(body), size):
            limiter.feed(body[start : start + size])
    except InvalidValue:
        assert too_deep
    else:
        assert not too_deep


def test_millions_of_tiny_values_are_refused_but_not_commas_in_text():
    JsonLimiter().feed(b'["' + b"," * 3_000_000 + b'"]')
    with pytest.raises(RequestTooLarge, match="JSON values"):
        JsonLimiter().feed(b"[" + b"[]," * 3_000_000)
