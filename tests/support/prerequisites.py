"""Programs and privileges that some tests need. A laptop may lack them, but CI may not."""

import os

import pytest


def require(available, what):
    """Skips the test if `what` is not available, except in CI, where a skip would go unseen."""
    if available:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"This test needs {what}, and CI must run it.", pytrace=False)
    pytest.skip(f"needs {what}")
