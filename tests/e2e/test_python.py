"""AsyncEngine and Engine, as a program uses them."""

import asyncio
import subprocess
import sys
import time

import psutil
import pytest

from support.photos import ask, data_url, encoded, noise
from support.reference import answer_of
from support.serving import eventually, wait_for
from vergence.frontend import (
    AsyncEngine,
    Engine,
    EngineUnavailable,
    ImagePlaceholderMismatch,
    InvalidImage,
    InvalidValue,
    SamplingParams,
    StartupError,
)
from vergence.frontend.apis.api import Api
from vergence.frontend.apis.routes import CHAT_BATCH_PATH, TEXT_PATH

FIXED = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
ENDLESS = SamplingParams(ignore_eos=True, n=8)


@pytest.fixture(scope="module")
async def engine(tiny_vlm):
    async with AsyncEngine(tiny_vlm, stall_timeout=3, max_queued_requests=8) as started:
        yield started


async def test_an_image_may_be_given_in_any_form(engine, tmp_path):
    image, path = noise(1), tmp_path / "image.png"
    image.save(path)
    answers = set()
    for source in (image, path, str(path), encoded(image), data_url(image)):
        deltas = [delta async for delta in engine.generate("<image>?", FIXED, images=[source])]
        answers.add(tuple(token for delta in deltas for token in delta.token_ids))
        assert (deltas[-1].finish_reason, deltas[-1].usage.completion_tokens) == ("length", 12)
    assert len(answers) == 1


async def test_errors_are_typed(engine):
    with pytest.raises(ImagePlaceholderMismatch) as caught:
        await anext(engine.generate("<image><image>", images=[noise(1)]))
    assert (caught.value.status, caught.value.code) == (400, "image_placeholder_mismatch")
    for bad in (SamplingParams(top_p=float("nan")), SamplingParams(max_tokens="4.5")):
        with pytest.raises(InvalidValue):
            await anext(engine.chat(ask("Hi"), bad))


async def test_leaving_the_loop_cancels_the_request(engine):
    before = engine.stats.decode_tokens
    async for _ in engine.chat(ask("Hi"), ENDLESS):
        break
    await eventually(lambda: engine.open_requests == engine.stats.running == 0)
    assert engine.stats.decode_tokens - before < 8 * 4000


async def test_logprobs_are_bounded_and_only_the_largest_holder_is_ended(engine, monkeypatch):
    monkeypatch.setattr("vergence.frontend.requests.admission.MAX_HELD_LOGPROBS", 2000)
    modest = SamplingParams(max_tokens=60, ignore_eos=True, logprobs=0)
    greedy = SamplingParams(ignore_eos=True, logprobs=20, n=2)
    for _ in range(2):  # the second time shows that the count came back
        answers = (answer_of(engine, ask("Hi"), params) for params in (modest, greedy))
        answer, error = await asyncio.gather(*answers, return_exceptions=True)
        assert len(answer.logprobs) == 60
        assert error.code == "invalid_value"


async def test_a_list_with_too_many_logprobs_is_not_told_to_retry(engine, monkeypatch):
    monkeypatch.setattr("vergence.frontend.requests.admission.MAX_HELD_LOGPROBS", 2000)
    body = {"prompt": ["Hi"] * 8, "max_tokens": 40, "ignore_eos": True, "logprobs": 20}
    with pytest.raises(InvalidValue, match="logprobs"):
        await Api(engine, []).answer(TEXT_PATH, body, "list")


async def test_a_list_waits_for_the_image_memory_that_it_holds_itself(engine, monkeypatch):
    pixels = engine.processor.prompts.media.pixels
    async with engine.open_chat(ask("What?", noise(4)), FIXED):
        monkeypatch.setattr(pixels, "capacity", pixels.used)
    monkeypatch.setattr(pixels, "_timeout_s", 0.001)
    body = {"messages": [ask("What?", noise(5 + n)) for n in range(3)], "max_tokens": 4}
    reply = await Api(engine, []).answer(CHAT_BATCH_PATH, body, "list")
    assert len(reply["choices"]) == 3


async def test_choices_share_one_prefill(engine):
    before = engine.stats
    params = SamplingParams(n=8, max_tokens=2)
    async with engine.open_chat(ask("What?", noise(2)), params) as generation:
        await generation.collect()
    assert engine.stats.encoded_items - before.encoded_items == 5
    assert (
        engine.stats.prefill_tokens - before.prefill_tokens
        <= generation.usage.prompt_tokens + 7 * 16
    )


@pytest.mark.slow
async def test_a_blocked_event_loop_is_not_taken_for_a_stall(engine):
    async with engine.open_chat(ask("Hi"), FIXED) as generation:
        time.sleep(5)  # noqa: ASYNC251
        assert len((await generation.collect())[0].token_ids) == 12
    assert engine.restarts == 0


async def test_a_batch_keeps_its_order_and_its_good_answers(engine):
    images = [noise(50 + n) for n in range(20)]
    items = [("What?", image) for image in images]
    items += [("What?", b"no image"), ("What?", images[:2]), ("What?", *images[:2]), "Hi", 7]
    items += [ask("What?", images[3])]
    results, again = await asyncio.gather(
        engine.batch(items, FIXED), engine.batch(iter(items[:20]), FIXED)
    )
    alone = [await answer_of(engine, ask("What?", image), FIXED) for image in images]
    assert len({answer.text for answer in alone}) > 10
    for answers in (results[:20], again):
        assert [answer.text for answer in answers] == [answer.text for answer in alone]
    bad, listed, spread, question, nonsense, messages = results[20:]
    assert (type(bad), type(nonsense)) == (InvalidImage, InvalidValue)
    assert listed.usage.image_tokens == spread.usage.image_tokens == 2 * 94
    assert (question.finish_reason, messages.text) == ("length", alone[3].text)
    assert await engine.batch([]) == []
    with pytest.raises(InvalidValue, match="temperature"):
        await engine.batch(items, SamplingParams(temperature=9))


async def test_a_batch_waits_for_a_full_queue(engine):
    async with engine.open_chat(ask("Hi"), ENDLESS):
        batch = asyncio.create_task(engine.batch(["Hi"], FIXED))
        assert not (await asyncio.wait([batch], timeout=0.1))[0]
    assert (await batch)[0].finish_reason == "length"


async def test_the_blocking_engine_works_inside_a_running_loop(engine, tiny_vlm):
    messages, before = ask("What?", noise(3)), set(psutil.Process().children())
    expected = await answer_of(engine, messages, FIXED)
    with Engine(tiny_vlm) as blocking:
        assert "".join(delta.text for delta in blocking.chat(messages, FIXED)) == expected.text
        assert blocking.tokenize(messages).count == expected.usage.prompt_tokens
        assert blocking.monitor.activity.counts.ended_requests == 2
        choosing = SamplingParams(structured_outputs={"choice": ["cat", "dog"]})
        assert {answer.text for answer in blocking.batch(["Which?"] * 5, choosing)} <= {
            "cat",
            "dog",
        }
        reentrant = (messages for _ in range(3) if blocking.tokenize(messages).count)
        assert [answer.text for answer in blocking.batch(reentrant, FIXED)] == [expected.text] * 3
        with pytest.raises(ImagePlaceholderMismatch):
            next(blocking.generate("<image><image>", images=[noise(1)]))

        for _ in blocking.chat(messages, ENDLESS):
            break
        wait_for(lambda: blocking._engine.open_requests == 0)
        unfinished = blocking.chat(messages, ENDLESS)
        next(unfinished)
    with pytest.raises(EngineUnavailable, match="not running"):
        next(unfinished)
    assert set(psutil.Process().children()) <= before


def test_a_blocking_engine_that_cannot_start_says_why(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(StartupError, match=r"config\.json"):
        Engine(tmp_path).start()
    assert set(psutil.Process().children()) <= before  # its core starts before the checks


@pytest.mark.usefixtures("in_process")
async def test_closing_ends_open_requests(tiny_llm):
    engine = AsyncEngine(tiny_llm)
    with pytest.raises(EngineUnavailable, match="has not started"):
        await anext(engine.chat(ask("Hi")))
    async with engine:
        pending = asyncio.create_task(answer_of(engine, ask("Hi"), ENDLESS))
        await eventually(lambda: engine.open_requests)
    with pytest.raises(EngineUnavailable, match="shut down"):
        await pending


def test_options_are_checked_by_name_and_range():
    with pytest.raises(StartupError, match="Did you mean max_model_len"):
        AsyncEngine(max_model_length=5)
    with pytest.raises(StartupError, match=r">= 1.*max_num_seqs"):
        AsyncEngine(max_num_seqs=0)


def test_a_script_needs_no_main_guard(tiny_llm, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "script.py").write_text(f"""
import asyncio
from vergence.frontend import AsyncEngine, SamplingParams

async def main():
    async with AsyncEngine({tiny_llm!r}) as engine:
        async for delta in engine.generate("Hi", SamplingParams(max_tokens=1)):
            print(delta.usage.completion_tokens)

asyncio.run(main())
""")
    command = [sys.executable, "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr
