"""Who is blamed for crashes. The simulation covers resumption."""

from unittest.mock import Mock

from support.choices import make_choice
from vergence.engine.protocol import Output, Outputs, Sample, Sampling, Shared, Stats, Submit
from vergence.frontend import EngineCrashed
from vergence.frontend.requests.journal import Journal


def live_through(crashes, tokens_between):
    """A request that gains some tokens before each crash; and whether a newcomer then gets in."""
    journal, sent = Journal(), []
    choice, newcomer = (make_choice([n], Sampling(max_tokens=9999)) for n in (1, 2))
    journal.add(choice)
    for _ in range(crashes):
        journal.connect(sent.append)
        output = Output(sent[-1].request_id, [Sample(0)] * tokens_between, None)
        journal.apply(Outputs([output], Stats()))
        journal.disconnect("killed")
    journal.connect(sent.append)
    journal.add(newcomer)
    return choice, isinstance(sent[-1], Submit) and sent[-1].prompt.value.tokens == [2]


def test_a_stream_that_keeps_making_progress_is_never_blamed():
    choice, admits_others = live_through(crashes=50, tokens_between=16)
    assert (choice.error, len(choice.samples), admits_others) == (None, 800, True)


def test_a_request_that_crashes_the_engine_after_every_token_is_failed():
    choice, admits_others = live_through(crashes=13, tokens_between=1)
    assert isinstance(choice.error, EngineCrashed)
    assert admits_others


def test_a_suspect_that_waits_for_its_pixels_is_not_blamed_for_another_s_crash():
    pixels = Mock(items=Shared([]), receiver=None)
    journal, sent = Journal(), []
    first, second = (make_choice([1], Sampling(max_tokens=9), pixels=x) for x in (None, pixels))
    journal.add(first)
    journal.add(second)
    for _ in range(2):
        journal.connect(sent.append)
        journal.disconnect("killed")
    pixels.items = None
    journal.connect(sent.append)
    journal.apply(Outputs([Output(sent[-1].request_id, [Sample(0)], None)], Stats()))
    assert not journal.disconnect("killed")
    assert not second.ended
