"""Choices for a journal that has no Generation above it."""

from types import SimpleNamespace

from vergence.engine.protocol import PromptTokens, Shared
from vergence.frontend.requests.choice import Choice
from vergence.frontend.telemetry.trace import RequestTrace

NO_READER = SimpleNamespace(choice_changed=lambda choice, new_tokens: None)


def make_choice(prompt, sampling, spans=(), pixels=None, trace=None, **more):
    if trace is None:
        (trace,) = RequestTrace().add_prompt(len(prompt), 0, 1, sampling.max_tokens)
    return Choice(
        Shared(PromptTokens(prompt, list(spans), **more)), pixels, sampling, trace, NO_READER
    )
