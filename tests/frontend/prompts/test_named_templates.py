"""What --chat-template takes besides a whole file."""

import json

import pytest

from support.photos import ask, noise
from support.tiny_families import PUBLISHED
from vergence.engine.errors import StartupError

CHAT = [
    *ask("Which?", noise(0)),
    {"role": "assistant", "content": "That."},
    *ask("Or <image>\nthis?", noise(1)),
]


@pytest.fixture(scope="module")
def internvl(tmp_path_factory):
    return PUBLISHED["internvl-internlm2-300M"](tmp_path_factory.mktemp("internvl"))


@pytest.fixture
def prompt(build):
    async def prompt(model, messages, **flags):
        return await (await build(model, **flags)).text(messages, count_only=True)

    return prompt


@pytest.mark.parametrize(
    ("name", "own_name"), [("internvl2_5", "internvl2_5"), ("internvl2-internlm2", "Hermes-2")]
)
async def test_lmdeploys_name_gives_internvls_own_prompt(prompt, internvl, name, own_name):
    own = await prompt(internvl, CHAT, hf_overrides={"template": own_name})
    assert await prompt(internvl, CHAT, chat_template=name) == own


async def test_json_may_start_from_a_name(prompt, tiny_llm, tmp_path):
    file = tmp_path / "t.json"
    file.write_text(json.dumps({"model_name": "internlm2", "meta_instruction": "Be kind."}))
    assert await prompt(tiny_llm, ask("Hi"), chat_template=str(file)) == (
        "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


async def test_jinja_may_be_given_in_place(prompt, tiny_llm):
    jinja = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    assert await prompt(tiny_llm, ask("Hi"), chat_template=jinja) == "[Hi]"


async def test_another_name_is_refused_with_those_that_are_known(prompt, tiny_llm):
    with pytest.raises(StartupError, match=r"vicuna.*internvl2_5"):
        await prompt(tiny_llm, ask("Hi"), chat_template="vicuna")
