"""Where choices go among replicas, at first and after a crash. The simulation covers resumption."""

from collections import Counter

from support.choices import make_choice
from vergence.engine.protocol import (
    Admitted,
    MediaSpan,
    Output,
    Outputs,
    Sample,
    Sampling,
    Scheduled,
    Stats,
)
from vergence.frontend import EngineCrashed
from vergence.frontend.requests.journal import Journal
from vergence.frontend.requests.router import EXTRA_LOAD


class Fleet(Journal):
    def __init__(self, replicas):
        super().__init__()
        for replica in range(replicas):
            self.start(replica)

    def start(self, replica):
        self.connect(lambda _: None, replica)

    def ask(self, text=(1,), image=None, **more):
        spans = [MediaSpan(image, len(text), 100)] if image else []
        tokens = [*text, *[0] * 100 * bool(image)]
        self.add(choice := make_choice(tokens, Sampling(max_tokens=99), spans, **more))
        return choice

    def where(self, choice):
        return (place := self._choices[choice]) and place.core.replica

    def run(self, choice, tokens=0):
        request_id = self._choices[choice].request_id
        self.apply(Scheduled([Admitted(request_id, 0)]))
        if tokens:
            self.apply(Outputs([Output(request_id, [Sample(0)] * tokens, None)], Stats()))


def test_an_image_or_a_prefix_goes_back_to_its_replica():
    fleet = Fleet(4)
    images = [fleet.where(fleet.ask([n], b"%d" % n)) for n in range(8)]
    texts = [fleet.where(fleet.ask([n] * 200)) for n in range(8)]
    assert Counter(images) == Counter(texts) == dict.fromkeys(range(4), 2)
    for n in (5, 5, 0, 3, 3, 3):
        assert fleet.where(fleet.ask([9] * 30, b"%d" % n)) == images[n]
        assert fleet.where(fleet.ask([n] * 200 + [9] * 30)) == texts[n]


def test_one_popular_image_does_not_overload_its_replica():
    fleet = Fleet(4)
    for _ in range(200):
        fleet.ask(image=b"popular")
        loads = [*map(fleet.load, range(4))]
        assert max(loads) <= 1.5 * min(loads) + EXTRA_LOAD
    assert loads == [50] * 4


def test_a_short_shared_prefix_or_another_tenant_s_attracts_nothing():
    fleet = Fleet(4)
    assert len({fleet.where(fleet.ask([7] * 64 + [n] * 900)) for n in range(4)}) == 4
    assert len({fleet.where(fleet.ask([8] * 900, salt=b"%d" % n)) for n in range(4)}) == 4


def test_all_move_at_once_from_a_replica_that_was_killed():
    fleet = Fleet(1)
    stream, prefilling, queued = (fleet.ask([n]) for n in range(3))
    fleet.run(stream, tokens=1)
    fleet.run(prefilling)
    fleet.start(1)
    fleet.disconnect("killed", 0, from_outside=True)
    assert [*map(fleet.where, (stream, prefilling, queued))] == [1, 1, 1]


def test_a_poisonous_prompt_stays_with_the_replica_that_it_crashed():
    fleet = Fleet(1)
    stream, poison = fleet.ask([1]), fleet.ask([2])
    fleet.run(stream, tokens=1)
    fleet.start(1)
    for _ in range(3):
        assert fleet.where(poison) == 0
        fleet.run(poison)
        fleet.disconnect("raised", 0, from_outside=False)
        assert fleet.where(stream) == fleet.where(fleet.ask()) == 1
        fleet.start(0)
    assert isinstance(poison.error, EngineCrashed)


def test_nothing_waits_for_a_replica_that_cannot_start():
    fleet = Fleet(1)
    fleet.run(choice := fleet.ask())
    fleet.start(1)
    fleet.disconnect("raised", 0, from_outside=False)
    assert fleet.where(choice) is None
    fleet.disconnect("no free GPU", 0)
    assert fleet.where(choice) == 1
