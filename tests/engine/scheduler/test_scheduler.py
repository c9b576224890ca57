"""Policies that the simulation cannot see, since they change no answer."""

import pytest
from msgspec.structs import replace

from support.fake_worker import FakeWorker, item
from vergence.engine.protocol import (
    Admitted,
    Limits,
    MediaSpan,
    Precedence,
    Preempted,
    PromptTokens,
    Sampling,
    Shared,
    Submit,
)
from vergence.engine.scheduler.request import Prompt, Request
from vergence.engine.scheduler.scheduler import Scheduler

LIMITS = Limits(
    max_model_len=2048,
    kv_blocks=512,
    step_sequences=8,
    step_tokens=64,
    step_items=8,
    step_patches=16,
    step_patches_while_streaming=4,
    max_item_patches=400,
    encoder_cache_tokens=4096,
)


def make_request(
    request_id, *parts, max_tokens=4, salt=b"", prediction=(), grammar=None, **precedence
):
    tokens, spans = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
        else:
            spans.append(MediaSpan(part.digest, len(tokens), part.tokens))
            tokens += [0] * part.tokens
    items = [part for part in parts if not isinstance(part, list)]
    sampling = Sampling(max_tokens=max_tokens, grammar=grammar)
    prompt = Shared(PromptTokens(tokens, spans, salt, list(prediction)))
    return Request(
        Submit(request_id, prompt, sampling, Shared(items), precedence=Precedence(**precedence))
    )


class Bench:
    def __init__(self, **limits):
        self.scheduler = Scheduler(replace(LIMITS, **limits), prefix_caching=True)
        self.worker = FakeWorker(replace(LIMITS, **limits))

    def add(self, *arguments, **fields):
        self.scheduler.add(make_request(*arguments, **fields))

    def step(self):
        """The step, and the ids of the requests that got a token from it."""
        step = self.scheduler.plan(even_if_empty=True)
        assert step.plan.has_work
        self.events = self.scheduler.take_events()
        self.report = self.scheduler.complete(
            step, replace(self.worker.step(step.plan), encoder_s=2)
        )
        return step, [output.request_id for output in self.report.outputs]

    def finish(self):
        steps = []
        while len(self.scheduler):
            steps.append(self.step())
        return steps


def test_tiles_of_different_requests_share_a_batch():
    bench = Bench()
    for number in range(4):
        bench.add(number, [number], item(number), [1])
    step, answered = bench.step()
    assert len(step.plan.encode.items) == 4
    assert answered == [0, 1, 2, 3]


def test_a_stream_gets_a_token_after_every_piece_of_another_s_work():
    bench = Bench()
    bench.add(0, [1], max_tokens=200)
    bench.step()
    bench.add(1, *map(item, range(5)), item(9, patches=16), [2] * 300)
    steps = bench.finish()
    assert all(0 in answered for _, answered in steps)
    pieces = [step.plan.encode for step, _ in steps if step.plan.encode]
    kinds = [(len(each.items), bool(each.advance), len(each.completed)) for each in pieces]
    assert kinds == [*[(1, False, 0)] * 5, *[(0, True, 0)] * 4, (0, False, 1)]


def test_many_images_take_turns_with_a_later_request():
    bench = Bench()
    bench.add(0, *map(item, range(100)), [1])
    bench.add(1, item(100), [1], max_tokens=1)
    while 1 not in bench.step()[1]:
        pass
    assert bench.scheduler.stats().encoded_items <= 16 + 4


def test_a_prefix_hit_inside_an_image_encodes_only_that_image():
    bench = Bench(encoder_cache_tokens=20)
    images = [item(0, tokens=20), item(1, tokens=20)]
    bench.add(0, *images, [1])
    bench.add(1, [5], item(2, tokens=20), [1])  # takes over the encoder cache
    bench.finish()
    bench.add(2, *images, [2])
    step, _ = bench.step()
    assert bench.events == [Admitted(2, cached_tokens=32, has_media=True)]
    assert step.plan.encode.items == images[1:]


def test_a_moved_image_comes_from_the_encoder_cache():
    bench = Bench()
    bench.add(0, item(0, tokens=40), [1])
    bench.finish()
    bench.add(1, [7], item(0, tokens=40), [1])
    step, answered = bench.step()
    assert (bench.events[0].cached_tokens, step.plan.encode, answered) == (0, None, [1])


def test_a_shared_prefix_is_computed_once_when_requests_arrive_together():
    bench = Bench()
    for number in range(5):
        bench.add(number, [3] * 160, [number])
    bench.finish()
    assert bench.scheduler.stats().prefill_tokens == 160 + 5


def test_block_keys_cover_the_image_and_its_place():
    def key(*parts):
        return make_request(0, *parts, [0] * 16).block_key(0)

    keys = [key(), key(item(0)), key(item(1)), key([0], item(0)), key(item(0), item(0))]
    assert len(set(keys)) == len(keys)
    assert key([0] * 16, item(0)) == key([0] * 16, item(1))


def test_blank_blocks_are_reused_so_that_few_pages_are_touched():
    bench = Bench()
    for number in range(50):
        bench.add(number, [number % 12], max_tokens=8)
        bench.finish()
    assert not any(bench.worker.kv[16:])


def test_background_requests_give_up_their_rows():
    bench = Bench(step_sequences=2)
    for number in range(3):
        bench.add(number, [number] * 40, max_tokens=50, background=True)
    bench.step()
    bench.add(9, [9], max_tokens=1)
    assert 9 in bench.step()[1]
    assert bench.scheduler.stats().preemptions == 1


def test_a_prompt_with_a_rope_base_of_its_own_shares_only_with_its_equals():
    def key(length):
        return Prompt(PromptTokens([1] * length), dynamic_rope_from=32).block_keys[0]

    assert key(20) == key(32) != key(33) != key(34)


def test_streams_get_steps_to_themselves_between_pieces():
    bench = Bench(steps_between_encodes=2)
    bench.add(0, [1], max_tokens=8)
    bench.step()
    bench.add(1, *map(item, range(7)), [1], max_tokens=1)
    encoded = [len(step.plan.encode.items) if step.plan.encode else 0 for step, _ in bench.finish()]
    assert encoded == [1, 0, 0, 1, 0, 0, 1, 4]


def test_a_stream_is_spared_while_its_first_token_is_in_flight():
    bench = Bench()
    bench.add(0, [1, 2, 3])
    bench.scheduler.plan()
    bench.add(1, *map(item, range(8)), [1])
    assert len(bench.scheduler.plan().plan.encode.items) == 1


def test_a_preemption_is_reported_before_the_admission_that_caused_it():
    bench = Bench(step_sequences=1)
    bench.add(0, [1, 2], background=True)
    bench.step()
    bench.add(1, [3], max_tokens=1)
    bench.step()
    assert bench.events == [Preempted(0), Admitted(1, cached_tokens=0, has_media=False)]
    bench.step()
    assert bench.events == [Admitted(0, cached_tokens=0, has_media=False)]


def test_encoder_time_is_reported_for_each_request_until_its_first_token():
    bench = Bench()
    bench.add(0, [1], max_tokens=9)
    bench.add(1, [2] * 100)
    reported = []
    for _ in range(3):
        bench.step()
        reported.append(bench.report.encoder_s)
    assert reported == [{0: 2, 1: 2}, {1: 2}, {}]


def admissions(bench):
    admitted = []
    while len(bench.scheduler):
        bench.step()
        admitted += [event.request_id for event in bench.events if isinstance(event, Admitted)]
    return admitted


def test_the_lowest_priority_goes_first_and_then_the_earliest_turn():
    bench = Bench(step_sequences=1)
    bench.add(0, [1], priority=-5, background=True)
    bench.add(1, [2], priority=3)
    bench.add(2, [3], turn=7)
    bench.add(3, [4], turn=6)
    bench.add(4, [5], priority=-1, turn=9)
    assert admissions(bench) == [4, 3, 2, 1, 0]


def test_a_priority_preempts_nobody():
    bench = Bench(step_sequences=1)
    bench.add(0, [1])
    bench.step()
    bench.add(1, [2], priority=-9)
    assert (admissions(bench), bench.scheduler.stats().preemptions) == ([1], 0)


def test_a_request_s_many_choices_make_way_for_another_s_first():
    bench = Bench(step_sequences=4)
    for sibling in range(20):
        bench.add(sibling, [1], max_tokens=50, turn=sibling, sibling=sibling)
    bench.step()
    bench.add(99, [2], turn=1)
    assert 99 in bench.step()[1]
    assert bench.events[0] == Preempted(3)


def test_nothing_is_preempted_unless_that_makes_enough_room():
    bench = Bench(kv_blocks=12, step_tokens=256)
    bench.add(0, [1] * 70, max_tokens=9)
    bench.add(1, [2] * 20, max_tokens=9, background=True)
    bench.step()
    bench.add(2, [3] * 130)
    bench.finish()
    assert bench.scheduler.stats().preemptions == 0


def test_blocks_that_others_share_are_not_counted_as_room():
    bench = Bench(kv_blocks=12, step_tokens=256)
    bench.add(0, [1] * 81, max_tokens=9)
    bench.add(1, [1] * 81, max_tokens=9, background=True)
    for _ in range(2):
        bench.step()
    bench.add(2, [3] * 112)
    bench.step()
    assert (bench.scheduler.stats().running, bench.events) == (2, [])


def test_pixels_are_dropped_at_the_first_token_so_a_preemption_returns_the_request():
    bench = Bench(step_sequences=1)
    request = make_request(0, item(0), [1], max_tokens=9, background=True)
    bench.scheduler.add(request)
    bench.step()
    assert not request.items
    bench.add(1, [3], max_tokens=1)
    bench.step()
    assert bench.events[0] == Preempted(0, needs_pixels=True)
    assert not len(bench.scheduler)


def test_only_equal_salts_share_blocks():
    bench, cached = Bench(), []
    for number, salt in enumerate([b"a", b"b", b"", b"a", b""]):
        bench.add(number, [1] * 33, salt=salt, max_tokens=1)
        bench.step()
        cached.append(bench.events[0].cached_tokens)
    assert cached == [0, 0, 0, 32, 32]


def test_others_start_and_go_on_while_a_grammar_compiles():
    bench, grammar = Bench(), Shared("five steps")
    bench.worker.compile_steps = 5
    bench.add(0, [1], grammar=grammar, max_tokens=1)
    bench.add(1, [2], max_tokens=9)
    assert [bench.step()[1] for _ in range(7)] == [*[[1]] * 5, [0, 1], [1]]
    bench.add(2, [3], grammar=grammar)
    assert 2 in bench.step()[1]


def test_a_step_admits_a_bounded_number_of_tokens_even_if_they_are_cached(monkeypatch):
    monkeypatch.setattr("vergence.engine.scheduler.scheduler.ADMITTED_TOKENS_PER_STEP", 60)
    bench = Bench()
    bench.add(9, [1] * 33, max_tokens=1)
    bench.finish()
    for number in range(5):
        bench.add(number, [1] * 33)
    assert [len(bench.step()[0].plan.new_rows) for _ in range(3)] == [2, 2, 1]


def test_a_prediction_is_drafted_and_changes_no_token():
    def run(prediction):
        bench = Bench(draft_tokens=7, step_cost_tokens=1000)
        bench.add(0, [1, 2], max_tokens=60, prediction=prediction)
        outputs = []
        while len(bench.scheduler):
            bench.step()
            outputs += bench.report.outputs
        accepted = sum(output.predicted[0] for output in outputs if output.predicted)
        return [sample.token for output in outputs for sample in output.samples], accepted

    answer, accepted = run([])
    assert accepted == 0
    for prediction, least in [(answer, 45), (answer[:20] + answer[30:], 30), (answer[::-1], 0)]:
        tokens, accepted = run(prediction)
        assert tokens == answer
        assert accepted >= least


def chunk_sizes(step):
    return [chunk.stop - chunk.start for chunk in step.plan.chunks]


def test_a_short_prompt_does_not_wait_for_a_long_one_s_prefill():
    bench = Bench()
    bench.add(0, [1] * 2000)
    bench.step()
    bench.add(1, [2] * 60)
    assert [bench.step()[1] for _ in range(2)] == [[], [1]]


def test_equal_prompts_are_prefilled_in_order():
    bench = Bench()
    for number in range(3):
        bench.add(number, [number] * 200)
    assert chunk_sizes(bench.step()[0]) == [62, 1, 1]


def test_chunks_shrink_as_attention_grows_and_while_a_stream_runs():
    bench = Bench(costly_positions=128, prefill_tokens_while_streaming=9)
    bench.add(0, [1] * 1200, max_tokens=99)
    sizes = [chunk_sizes(bench.step()[0])[0] for _ in range(40)]
    assert sizes[:2] == [64, 64]
    assert all(size * sum(sizes[:index]) <= 72 * 128 for index, size in enumerate(sizes))
    while not bench.step()[1]:
        pass
    bench.add(1, [2] * 100)
    assert chunk_sizes(bench.step()[0]) == [1, 10]


def test_runs_with_slow_masks_take_turns_and_others_go_every_step():
    bench, grammar = Bench(), Shared("slow")
    for number in range(7):
        bench.add(number, [1], grammar=grammar if number else None, max_tokens=99)
    for _ in range(3):
        bench.step()
    assert [bench.step()[1] for _ in range(4)] == [[0, 1, 2], [0, 3, 4], [0, 5, 6], [0, 1, 2]]


def test_a_slow_row_gets_no_draft_tokens():
    def drafted(grammar):
        bench = Bench(draft_tokens=7, step_cost_tokens=1000)
        bench.add(0, [1, 2], max_tokens=200, grammar=grammar)
        bench.finish()
        return bench.scheduler.stats().drafted_tokens

    assert drafted(None) > drafted(Shared("slow")) == 0


def test_a_request_that_left_for_its_pixels_keeps_its_place_until_a_run_ends():
    bench = Bench(kv_blocks=6)
    bench.add(0, [1] * 30, max_tokens=40, turn=0)
    bench.add(1, item(0), [2] * 22, max_tokens=40, turn=1)
    while not bench.scheduler.stats().preemptions:
        bench.step()
    assert bench.events == [Preempted(1, needs_pixels=True)]
    bench.add(2, [3], turn=2)
    answered = [number for _, numbers in bench.finish() for number in numbers]
    assert answered == sorted(answered)


def steps_until_answered(bench, request_id):
    return next(number for number in range(1, 999) if request_id in bench.step()[1])


@pytest.mark.parametrize(("patches", "most_steps"), [(4, 2), (20, 12), (100, 52)])
def test_a_smaller_image_takes_turns_with_a_large_one(patches, most_steps):
    bench = Bench()
    bench.add(0, item(0, patches=400), [1], max_tokens=1)
    bench.step()
    bench.add(1, item(1, patches=patches), [1], max_tokens=1)
    assert steps_until_answered(bench, 1) <= most_steps
    assert steps_until_answered(bench, 0) <= 100  # it has lost no work


def test_images_of_one_size_go_in_order_but_background_ones_give_way():
    for background, first in [(False, 0), (True, 1)]:
        bench = Bench()
        bench.add(0, item(0, patches=400), [1], max_tokens=1, background=background)
        bench.step()
        bench.add(1, item(1, patches=300), [1], max_tokens=1)
        assert [number for _, numbers in bench.finish() for number in numbers] == [first, 1 - first]


def test_attention_counts_towards_an_item_s_cost():
    for costly_patches, whole in [(None, True), (4, False)]:
        bench = Bench(costly_patches=costly_patches)
        bench.add(0, item(0, patches=12), [1])
        assert bool(bench.step()[0].plan.encode.items) == whole


def test_a_cancelled_request_s_paused_image_is_dropped():
    bench = Bench()
    bench.add(0, item(0, patches=400), [1])
    bench.step()
    bench.scheduler.cancel(0)
    bench.add(1, [1])
    bench.step()
    assert not bench.worker.paused
