"""Policies that the simulation cannot see, since they change no answer."""

from msgspec.structs import replace

from support.fake_worker import FakeWorker, item
from vergence.engine.protocol import Admitted, Limits, MediaSpan, Preempted, Sampling, Submit
from vergence.engine.scheduler.request import Request
from vergence.engine.scheduler.scheduler import Scheduler

LIMITS = Limits(
    max_model_len=2048,
    kv_blocks=512,
    step_sequences=8,
    step_tokens=64,
    step_items=8,
    step_patches=16,
    step_patches_while_streaming=4,
    vision_layers=4,
    encoder_cache_tokens=4096,
)


def make_request(request_id, *parts, max_tokens=4, background=False):
    tokens, spans = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
        else:
            spans.append(MediaSpan(part.digest, len(tokens), part.tokens))
            tokens += [0] * part.tokens
    items = [part for part in parts if not isinstance(part, list)]
    sampling = Sampling(max_tokens=max_tokens)
    return Request(Submit(request_id, tokens, len(tokens), spans, items, sampling, background))


class Bench:
    def __init__(self, **limits):
        self.scheduler = Scheduler(replace(LIMITS, **limits), prefix_caching=True)
        self.worker = FakeWorker(replace(LIMITS, **limits))

    def add(self, *arguments, **fields):
        self.scheduler.add(make_request(*arguments, **fields))

    def step(self):
        """The step, and the ids of the requests that got a token from it."""
        step = self.scheduler.plan()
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
    assert [(piece.start_layer, piece.stop_layer) for piece in pieces] == [
        *[(0, 4)] * 5,
        *[(layer, layer + 1) for layer in range(4)],
    ]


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
        submit = Submit(0, [1] * length, length, [], [], Sampling(max_tokens=1))
        return Request(submit, dynamic_rope_from=32).block_key(0)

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
