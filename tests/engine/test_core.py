import weakref

from support.fake_worker import item
from vergence.engine.config import EngineConfig
from vergence.engine.core import Core
from vergence.engine.protocol import (
    Cancel,
    Limits,
    MediaSpan,
    Outputs,
    Plan,
    PromptTokens,
    Sample,
    Sampling,
    Scheduled,
    Shared,
    StepResult,
    Submit,
)


def test_requests_share_one_copy_of_equal_pixels_until_the_last_ends():
    limits = Limits(max_model_len=64, kv_blocks=4, step_sequences=1, step_tokens=8)
    core, copies = Core(EngineConfig(), limits, print, print), []
    for number in range(5):
        tile = item(0)
        copies.append(weakref.ref(tile.pixels))
        spans = [MediaSpan(tile.digest, 0, 8)]
        core.handle(
            Submit(
                number, Shared(PromptTokens([0] * 9, spans)), Sampling(max_tokens=1), Shared([tile])
            )
        )
    del tile
    for number in range(5):
        assert sum(copy() is not None for copy in copies) == 1
        core.handle(Cancel(number))
    assert all(copy() is None for copy in copies)


def messages_after_a_drafted_step(*arrivals):
    """To the frontend and to the workers, in the order of sending."""
    limits = Limits(
        max_model_len=64,
        kv_blocks=16,
        step_sequences=8,
        step_tokens=64,
        draft_tokens=4,
        step_cost_tokens=100,
    )
    sent = []
    core = Core(EngineConfig(async_scheduling=False), limits, sent.append, sent.append)
    core.handle(Submit(0, Shared(PromptTokens([7] * 20)), Sampling(max_tokens=30)))
    core.advance()
    core.complete(StepResult([[Sample(7)]]))
    core.advance()
    assert sent[-1].chunks[0].draft
    sent.clear()
    for each in arrivals:
        core.handle(each)
    core.complete(StepResult([[Sample(7), Sample(7)]]))
    core.advance()
    return list(map(type, sent))


def test_workers_that_wait_on_a_drafted_step_get_their_plan_before_its_outputs_leave():
    assert messages_after_a_drafted_step() == [Plan, Outputs]


def test_outputs_still_come_before_the_events_of_a_later_plan():
    arrival = Submit(1, Shared(PromptTokens([1])), Sampling(max_tokens=1))
    assert messages_after_a_drafted_step(arrival) == [Outputs, Scheduled, Plan]
