from types import SimpleNamespace

import pytest

from vergence.frontend.requests import journal
from vergence.frontend.telemetry import log_lines, monitor, stages, trace


@pytest.fixture
def clock(monkeypatch):
    """Time moves only when the test sets `now`."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    for module in (journal, log_lines, monitor, stages, trace):
        monkeypatch.setattr(module, "time", clock)
    return clock
