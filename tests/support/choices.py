"""Choices for a journal that has no Generation above it."""

from types import SimpleNamespace

from vergence.frontend.requests.journal import Choice
from vergence.frontend.telemetry.trace import RequestTrace

NO_READER = SimpleNamespace(choice_changed=lambda: None)


def make_choice(prompt, sampling, spans=(), items=(), trace=None):
    if trace is None:
        (trace,) = RequestTrace().add_prompt(len(prompt), 0, 1, sampling.max_tokens)
    return Choice(prompt, list(spans), list(items), sampling, trace, NO_READER)
