"""What a reader gets, and what is logged of it, however the core groups the tokens."""

import logging
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tiny import SMOLLM
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.logs import ACTIVITY_LOGGER
from vergence.engine.protocol import (
    Output,
    Outputs,
    Precedence,
    PromptTokens,
    Sample,
    Sampling,
    Shared,
    Stats,
)
from vergence.frontend import Answer
from vergence.frontend.params.tool_choice import ToolUse
from vergence.frontend.prompts import Prompt
from vergence.frontend.requests.generation import Generation
from vergence.frontend.requests.journal import Journal
from vergence.frontend.telemetry.monitor import Monitor
from vergence.frontend.text.reasoning import Reasoning
from vergence.frontend.text.reply import ReplyFormat
from vergence.frontend.text.tokenizer import Tokenizer

CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
texts = st.lists(st.sampled_from(["a", " the", "\n", "猫", "🦜", "</think>", CALL]), min_size=1)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.open(SMOLLM))


class Served:
    def __init__(self, tokenizer, trace, form, n):
        self.journal, self.answer = Journal(), Answer()
        self.journal.connect(lambda _: None)
        samplings = [Sampling(max_tokens=9999, logprobs=0, choice=i) for i in range(n)]
        slot = SimpleNamespace(logprobs=0, hold_logprobs=lambda count: None)
        self.generation = Generation(self.journal, tokenizer, Prompt([1]), form, slot)
        self.generation.submit(
            Shared(PromptTokens([1])), [(x, Precedence()) for x in samplings], trace
        )

    def deliver(self, tokens, reason=None):
        samples = [Sample(token, -token) for token in tokens]
        self.journal.apply(Outputs([Output(0, samples, reason)], Stats()))

    def read(self):
        for delta in self.generation.poll():
            self.answer.extend(delta)


@contextmanager
def serving(monitor, tokenizer, stops, reasoning=Reasoning.NEVER, parallel=True, n=1):
    form = ReplyFormat(stops, reasoning, ToolUse(functions=[{"name": "f"}], parallel=parallel))
    with monitor.serving("id") as trace:
        served = Served(tokenizer, trace, form, n)
        yield served
        served.generation.end()


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    texts.map("".join),
    st.lists(st.sampled_from(["a the", "e\n", "猫🦜"]), max_size=2),
    st.sampled_from([Reasoning.NEVER, Reasoning.OPEN]),
    st.booleans(),
    st.integers(2, 9),
)
def test_several_tokens_at_once_read_like_one_at_a_time(
    tokenizer, text, stops, reasoning, parallel, size
):
    def summary(size):
        monitor, tokens = Monitor(EngineConfig()), tokenizer.encode(text)
        with serving(monitor, tokenizer, stops, reasoning, parallel) as served:
            for start in range(0, len(tokens), size):
                reason = "length" if start + size >= len(tokens) else None
                served.deliver(tokens[start : start + size], reason)
                served.read()
        answer, usage = served.answer, served.generation.usage
        assert answer.finish_reason
        assert usage.completion_tokens == len(answer.logprobs) == len(answer.token_ids)
        calls = [(call.index, call.arguments) for call in answer.tool_calls]
        return answer.text, answer.reasoning, calls, answer.logprobs, answer.finish_reason

    assert summary(size) == summary(1)


def test_a_fault_past_the_stop_string_is_no_failure(tokenizer, caplog):
    caplog.set_level(logging.INFO, ACTIVITY_LOGGER)
    monitor = Monitor(EngineConfig())
    with serving(monitor, tokenizer, [" two"]) as served:
        served.deliver(tokenizer.encode("one two three"))
        served.deliver([], "corrupt")
        served.read()
    assert (served.answer.text, served.answer.finish_reason) == ("one", "stop")
    assert "finished (stop): 1 prompt tokens (0 cached, 0 image), 2 output;" in caplog.text
    assert not any(monitor.activity.failures.values())


def test_a_stop_string_is_not_where_the_request_was_cut_short(tokenizer, caplog):
    caplog.set_level(logging.INFO, ACTIVITY_LOGGER)
    monitor = Monitor(EngineConfig())
    with serving(monitor, tokenizer, [" two"], n=2) as served:
        served.deliver(tokenizer.encode("one two"))
        served.read()
    assert "cancelled in queue" in caplog.text
