"""What one request costs is held once and given back, so that it does not harm the others."""

import asyncio
import gc
import threading
from contextlib import AsyncExitStack

import pytest
import zmq

from support.photos import ask, encoded, noise, photo
from support.serving import CHAT
from vergence.engine.checkpoint import Checkpoint
from vergence.frontend import AsyncEngine, InvalidValue, SamplingParams, StartupError

pytestmark = pytest.mark.usefixtures("in_process_module")

TILE_BYTES = 32 * 32 * 3
PHOTO_BYTES = 5 * TILE_BYTES  # once decoded


def fixed(tokens, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True} | fields)


def about_photo(number):
    return ask("What?", encoded(photo("chelsea.png", (64, 64 - number)), "JPEG"))


async def answer(engine, messages, params, **options):
    async with engine.open_chat(messages, params, **options) as generation:
        return await generation.collect()


@pytest.fixture(scope="module")
async def engine(tiny_vlm):
    """It holds the pixels of three photos, and decodes an image each time that it needs it."""
    options = {"media_memory_gb": 3 * PHOTO_BYTES / 2**30, "disable_mm_preprocessor_cache": True}
    async with AsyncEngine(tiny_vlm, max_num_seqs=64, **options) as started:
        yield started


@pytest.fixture
def bytes_sent(monkeypatch):
    """The size of each message that the frontend sends to its children."""
    sizes, send, frontend = [], zmq.Socket.send_multipart, threading.current_thread()

    def measuring(socket, frames, *arguments, **options):
        if threading.current_thread() is frontend:
            sizes.append(sum(memoryview(frame).nbytes for frame in frames))
        return send(socket, frames, *arguments, **options)

    monkeypatch.setattr(zmq.Socket, "send_multipart", measuring)
    return sizes


@pytest.mark.regression
async def test_pixels_go_to_the_core_once_for_all_choices(engine, bytes_sent):
    messages = ask("What?", *(noise(number) for number in range(3)))
    answers = await answer(engine, messages, fixed(2, n=128))
    assert len({tuple(each.token_ids) for each in answers}) == 1
    assert sum(size > PHOTO_BYTES for size in bytes_sent) == 1


@pytest.mark.regression
async def test_a_logit_bias_goes_to_the_core_once_for_all_choices(engine, bytes_sent):
    bias = dict.fromkeys(range(300), -1.5) | {77: 100}
    answers = await answer(engine, ask("Hi"), fixed(2, n=128, logit_bias=bias))
    assert [each.token_ids for each in answers] == [[77, 77]] * 128
    assert sum(size > 8 * len(bias) for size in bytes_sent) == 1


async def test_a_finished_request_s_rules_are_freed_without_the_garbage_collector(engine):
    def held():
        return sum(
            type(each).__name__ == "Shared" and hasattr(each.value, "banned")
            for each in gc.get_objects()
        )

    gc.collect()
    gc.disable()
    try:
        for _ in range(9):
            await answer(engine, ask("Hi"), fixed(2, bad_words=["a"]))
        await answer(engine, ask("Hi"), fixed(2))
        assert not held()
    finally:
        gc.enable()


@pytest.mark.regression
async def test_long_answers_do_not_hold_their_pixels(engine):
    async with AsyncExitStack() as held:
        for number in range(12):
            generation = engine.open_chat(about_photo(number), fixed(3000))
            await anext(aiter(await held.enter_async_context(generation)))
        assert engine.stats.running == 12


async def test_dropped_pixels_are_decoded_again_after_a_restart(engine):
    conversations = [
        *map(about_photo, range(8)),
        ask("A file larger than its pixels", noise(1, (99, 99))),
    ]
    params = fixed(100, temperature=1, seed=5)
    expected = await asyncio.gather(*(answer(engine, each, params) for each in conversations))
    async with AsyncExitStack() as held:
        streams = [
            await held.enter_async_context(engine.open_chat(x, params)) for x in conversations
        ]
        firsts = [await anext(aiter(stream)) for stream in streams]
        restarts = engine.restarts
        await engine._replicas._supervisors[0]._core.stop()
        rests = [await stream.collect() for stream in streams]
    assert engine.restarts == restarts + 1
    assert engine.stats.encoded_items  # by the new core
    for first, (rest,), (whole,) in zip(firsts, rests, expected, strict=True):
        assert first.token_ids + rest.token_ids == whole.token_ids


async def test_dropped_pixels_are_decoded_again_after_a_preemption(tiny_vlm):
    options = {"kv_cache_gb": 0.0002, "encoder_cache_gb": 1e-6, "mm_processor_cache_gb": 1e-9}
    conversations, params = list(map(about_photo, range(4))), fixed(120, temperature=1, seed=5)
    async with AsyncEngine(tiny_vlm, **options) as engine:
        alone = [await answer(engine, each, params) for each in conversations]
        together = await asyncio.gather(*(answer(engine, each, params) for each in conversations))
        assert engine.stats.preemptions
    assert [x.token_ids for (x,) in together] == [x.token_ids for (x,) in alone]


@pytest.mark.slow
@pytest.mark.regression
async def test_logprobs_that_were_delivered_are_not_held(engine):
    async def count(number):
        stream = engine.chat(ask(str(number)), fixed(1700, logprobs=20))
        return sum([len(delta.logprobs) async for delta in stream])

    assert await asyncio.gather(*map(count, range(64)), return_exceptions=True) == [1700] * 64


@pytest.mark.regression
async def test_others_go_on_while_a_grammar_compiles(engine):
    fields = {f"field{number}": {"type": "string"} for number in range(3000)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    async with engine.open_chat(
        ask("Hi"), SamplingParams(guided_json=schema, max_tokens=1)
    ) as slow:
        collecting = asyncio.create_task(slow.collect())
        await answer(engine, ask("Hello"), fixed(4))
        assert not collecting.done()
        assert (await collecting)[0].text == "{"


@pytest.mark.regression
async def test_a_request_gets_in_beside_another_s_many_choices(engine):
    async with engine.open_chat(ask("Hi"), fixed(200, n=128)) as many:
        await anext(aiter(many))
        before = engine.stats.batches
        await answer(engine, ask("Hello"), fixed(1))
        assert engine.stats.batches - before < 200


async def test_the_prompt_ids_that_are_repeated_for_each_choice_are_bounded(engine, monkeypatch):
    monkeypatch.setattr("vergence.frontend.requests.processor.MAX_RETURNED_IDS", 100)
    assert await answer(engine, ask("Hi"), fixed(1, n=2, return_token_ids=True))
    with pytest.raises(InvalidValue, match="Lower n"):
        await answer(engine, ask("Hi"), fixed(1, n=50, return_token_ids=True))


@pytest.mark.regression
async def test_a_bad_keyword_never_reaches_the_core(engine):
    with pytest.raises(InvalidValue, match="background"):
        await answer(engine, ask("Hi"), fixed(1), background=None)


@pytest.mark.regression
def test_a_salt_hides_a_tenant_s_prefix_and_images(web):
    def encoded_items():
        lines = web.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if "vision_batch_size_sum" in line)

    def send(salt):
        before = encoded_items()
        body = {"messages": ask("A secret", noise(7411)), "max_tokens": 8, "temperature": 0}
        reply = web.post(CHAT, json=body | {"cache_salt": salt}).json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"], bool(cached), encoded_items() - before

    choices, cached, encodes = zip(*map(send, ["a", "b", None, "a", None]), strict=True)
    assert all(each == choices[0] for each in choices)
    assert cached == (False, False, False, True, True)
    assert encodes == (5, 5, 5, 0, 0)


@pytest.mark.regression
async def test_closing_an_engine_stops_its_start(tiny_vlm, monkeypatch):
    downloading, may_finish = threading.Event(), threading.Event()
    monkeypatch.setattr(
        Checkpoint, "fetch_weights", lambda *_: downloading.set() or may_finish.wait(60)
    )
    engine = AsyncEngine(tiny_vlm)
    starting = asyncio.create_task(engine.start())
    try:
        assert await asyncio.to_thread(downloading.wait, 60)
        await engine.close()
        may_finish.set()
        with pytest.raises(StartupError, match="closed"):
            await starting
    finally:
        await engine.close()
