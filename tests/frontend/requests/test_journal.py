"""Who is blamed for crashes. The simulation covers resumption."""

from vergence.engine.protocol import Output, Outputs, Sample, Sampling, Stats, Submit
from vergence.frontend import EngineCrashed
from vergence.frontend.requests.journal import Entry, Journal


def live_through(crashes, tokens_between):
    """A request that gains some tokens before each crash; and whether a newcomer then gets in."""
    journal, sent = Journal(), []
    entry, newcomer = (Entry([n], [], [], Sampling(max_tokens=9999), lambda: None) for n in (1, 2))
    journal.add(entry)
    for _ in range(crashes):
        journal.connect(sent.append)
        output = Output(sent[-1].request_id, [Sample(0)] * tokens_between, None)
        journal.apply(Outputs([output], Stats()))
        journal.disconnect("killed")
    journal.connect(sent.append)
    journal.add(newcomer)
    return entry, isinstance(sent[-1], Submit) and sent[-1].tokens == [2]


def test_a_stream_that_makes_headway_is_never_blamed():
    entry, admits_others = live_through(crashes=50, tokens_between=16)
    assert (entry.error, len(entry.samples), admits_others) == (None, 800, True)


def test_a_request_that_crashes_the_engine_after_every_token_is_failed():
    entry, admits_others = live_through(crashes=13, tokens_between=1)
    assert isinstance(entry.error, EngineCrashed)
    assert admits_others
