import json
import re

import pytest

from support.photos import ask, data_url, noise
from vergence.frontend.errors import ContextLengthExceeded


async def refusal(building):
    with pytest.raises(ContextLengthExceeded) as error:
        await building
    return error.value.message


async def test_a_prompt_fits_if_one_token_of_answer_does(tiny):
    messages = ask("What is this?", noise(0))
    length = len((await tiny.chat(messages)).tokens)
    assert len((await tiny.chat(messages, length + 1, max_tokens=500)).tokens) == length
    message = await refusal(tiny.chat(messages, length))
    assert f"maximum context length is {length} tokens" in message
    assert f"has {length} input tokens" in message


async def test_each_images_cost_and_a_setting_that_fits_are_given(smolvlm):
    messages = ask("Hi", noise(0), noise(1), noise(2, (64, 16)))
    message = await refusal(smolvlm.chat(messages, 1100))
    assert (
        f"2 x {smolvlm.format.image_tokens(64, 48)} + {smolvlm.format.image_tokens(64, 16)}"
        in message
    )
    assert '"low"' in message
    kwargs = json.loads(re.search(r"\{.*\}", message)[0])
    assert 500 < len((await smolvlm.chat(messages, 1100, mm_processor_kwargs=kwargs)).tokens) < 1100


async def test_no_image_setting_is_offered_when_the_text_is_the_cause(smolvlm):
    message = await refusal(smolvlm.chat(ask("word " * 2000, noise(0)), 1000))
    assert "max_pixels" not in message
    assert "base64" not in message


@pytest.mark.parametrize("size", [(64, 64), (1000, 1000)])
async def test_base64_in_the_text_is_pointed_out(smolvlm, size):
    url = data_url(noise(0, size))
    for text in (url, url.partition(",")[2]):
        assert "belongs in an image_url part" in await refusal(smolvlm.chat(ask(f"See {text}")))


async def test_a_vast_prompt_is_not_counted_whole(smolvlm):
    text = "word " * 20_000_000
    for building in (
        smolvlm.chat(ask(text)),
        smolvlm.chat(ask(text), truncation="auto"),
        smolvlm.chat([{"role": "user"}] * 50_000),
        smolvlm.raw(text),
    ):
        counted = re.search(r"at least (\d+) input", await refusal(building))
        assert 8192 < int(counted[1]) < 100_000


async def test_long_text_of_few_tokens_is_accepted(smolvlm):
    assert len((await smolvlm.raw("-" * 100_000)).tokens) < 8192
