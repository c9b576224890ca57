from contextlib import ExitStack

from vergence.frontend.requests.admission import MAX_HELD_LOGPROBS, Admission


async def test_logprobs_stay_bounded_while_the_largest_holder_is_not_read():
    admission, ended = Admission(capacity=99, timeout_s=60), []
    admission.refusal = None
    with ExitStack() as held:
        for number in range(9):
            ticket = held.enter_context(admission.admit(1, owner=number))
            ticket.on_abort = lambda error, number=number: ended.append((number, error.status))
            admission.hold_logprobs(ticket, MAX_HELD_LOGPROBS // (4 if number else 1))
    assert ended == [(0, 400)] * 4 + [(number, 429) for number in range(5, 9)]
