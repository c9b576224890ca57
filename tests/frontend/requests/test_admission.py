from contextlib import ExitStack
from types import SimpleNamespace

from vergence.frontend.requests.admission import MAX_HELD_LOGPROBS, Admission


async def test_logprobs_stay_bounded_while_the_largest_holder_is_not_read():
    admission, ended = Admission(capacity=99, timeout_s=60), []
    with ExitStack() as held:
        for number in range(9):
            slot = held.enter_context(admission.admit(1, owner=number))
            slot.generation = SimpleNamespace(
                end=lambda error, n=number: ended.append((n, error.status))
            )
            slot.hold_logprobs(MAX_HELD_LOGPROBS // (4 if number else 1))
    assert ended == [(0, 400)] * 4 + [(number, 429) for number in range(5, 9)]
