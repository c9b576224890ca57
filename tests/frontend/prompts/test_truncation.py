import itertools
import re

import pytest

from support.photos import ask, image_part, noise
from vergence.frontend.errors import ContextLengthExceeded, TooManyImages
from vergence.frontend.prompts import Dropped

SYSTEM = [{"role": "system", "content": "Be brief."}]


def turns(count):
    return [
        {"role": role, "content": f"{role} {turn}. " + "Some more words. " * 3}
        for turn in range(count)
        for role in ("user", "assistant")
    ]


def steps(count, result):
    return [
        message
        for step in range(count)
        for message in (
            {"role": "assistant", "content": f"call {step};", "tool_calls": [{"id": str(step)}]},
            {"role": "tool", "content": [f"result {step};", result(step)]},
        )
    ]


def screenshot(step):
    return image_part(noise(step))


async def test_the_oldest_turns_go_and_are_reported(smollm):
    messages = SYSTEM + turns(40) + ask("Last?")
    with pytest.raises(ContextLengthExceeded, match="truncation"):
        await smollm.chat(messages, 500)
    whole = await smollm.chat(messages, truncation="auto")
    prompt = await smollm.chat(messages, 500, truncation="auto", max_tokens=100)
    kept = messages[1 + prompt.dropped.messages :]
    assert kept[0]["role"] == "user"
    assert prompt.tokens == (await smollm.chat(SYSTEM + kept)).tokens
    assert 200 < len(prompt.tokens) <= 400
    assert prompt.dropped.tokens == len(whole.tokens) - len(prompt.tokens)
    assert whole.dropped is None


async def test_a_growing_chat_mostly_keeps_its_prefix(smollm):
    prompts = [
        await smollm.chat(turns(n) + ask("?"), 2000, truncation="auto") for n in range(50, 110)
    ]
    assert all(prompt.dropped for prompt in prompts)
    moves = sum(a.tokens[:200] != b.tokens[:200] for a, b in itertools.pairwise(prompts))
    assert 0 < moves <= 8


async def test_an_agent_loses_its_oldest_images_and_no_text(tiny):
    messages = SYSTEM + ask("Task", noise(99)) + steps(15, screenshot)
    whole = await tiny.chat(messages)
    prompt = await tiny.chat(messages, len(whole.tokens) - 300, truncation="auto")
    lost = prompt.dropped.images
    assert prompt.dropped == Dropped(0, lost, len(whole.tokens) - len(prompt.tokens))
    assert 0 < lost < 14
    digests = [span.digest for span in whole.spans]
    assert [span.digest for span in prompt.spans] == digests[:5] + digests[5 + 5 * lost :]
    assert tiny.tokenizer.decode(prompt.tokens).count("[image removed]") == lost


@pytest.mark.parametrize("limit", range(150, 900, 150))
async def test_calls_stay_with_their_results(smollm, limit):
    messages = turns(2) + ask("Task") + steps(30, lambda _: "Some more words. " * 5)
    text = await smollm.text(messages, max_model_len=limit, truncation="auto")
    calls = re.findall(r"call (\d+);", text)
    assert calls == re.findall(r"result (\d+);", text)
    assert "Task" in text
    assert calls[-1] == "29"


async def test_the_image_limit_is_met_without_opening_what_is_dropped(tiny):
    messages = ask("Old", b"no image") + ask("Task") + steps(22, screenshot)
    prompt = await tiny.chat(messages, truncation="auto")
    assert prompt.dropped.messages == 1
    assert 10 < len(prompt.image_sizes) == 23 - prompt.dropped.images <= 20


async def test_a_vast_old_message_is_dropped(smollm):
    prompt = await smollm.chat(ask("word " * 10**6) + ask("Hi"), truncation="auto")
    assert prompt.tokens == (await smollm.chat(ask("Hi"))).tokens


async def test_the_last_question_is_never_cut(tiny):
    with pytest.raises(ContextLengthExceeded):
        await tiny.chat(turns(3) + ask("Hi", *map(noise, range(5))), 300, truncation="auto")
    with pytest.raises(TooManyImages):
        await tiny.chat(turns(3) + ask("Hi", *map(noise, range(21))), truncation="auto")
    prompt = await tiny.chat(turns(3) + ask("x" * 250), 300, truncation="auto", max_tokens=150)
    assert prompt.dropped.messages == 6
