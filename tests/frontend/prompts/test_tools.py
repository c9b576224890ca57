import copy
import json
import shutil

import pytest
import tokenizers
import transformers

from support.photos import ask, image_part, noise
from vergence.frontend.errors import InvalidValue
from vergence.frontend.text.detokenizer import Detokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "看", "parameters": {}}}
    for name in ("look", "click")
]


def calling(*arguments, content=None):
    calls = [
        {"id": f"c{i}", "type": "function", "function": {"name": "look", "arguments": text}}
        for i, text in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(content):
    return {"role": "tool", "tool_call_id": "c0", "content": content}


LOOP = [
    {"role": "user", "content": "Find it."},
    calling('{"at": "猫"}', "{}", content="Looking."),
    result("Nothing"),
    result("7"),
    calling('{"at": [1, 2]}'),
    result("Here"),
]


@pytest.mark.parametrize("name", ["Qwen2.5-VL-7B-Instruct", "Qwen3-VL-4B-Instruct"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
async def test_supplied_and_native_tools_equal_qwens_own_template(build, published, name, system):
    builder, native = await build(published(name)), published("Qwen3-VL-4B-Instruct")
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(native)
    default = [{"role": "system", "content": "You are a helpful assistant."}] * ("2.5" in name)
    messages = copy.deepcopy((system or default) + LOOP)
    for message in messages:
        message["content"] = message["content"] or ""
    expected = reference.apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert (await builder.chat(system + LOOP, tools=TOOLS)).tokens == builder.tokenizer.encode(
        expected
    )


async def test_the_default_system_text_stays(smollm):
    plain, with_tools = await smollm.text(ask("Hi")), await smollm.text(ask("Hi"), tools=TOOLS)
    assert with_tools.startswith(plain.partition("<|im_end|>")[0] + "\n\n# Tools\n")
    assert all(json.dumps(tool, ensure_ascii=False) in with_tools for tool in TOOLS)
    assert await smollm.text(ask("Hi"), tools=[]) == plain


async def test_calls_and_screenshots_never_vanish(tiny):
    messages = [*LOOP[:2], result([image_part(noise(0))]), result("7"), LOOP[4]]
    assert len((await tiny.chat(messages)).spans) == 5
    assert tiny.tokenizer.decode((await tiny.chat(messages)).tokens) == (
        "User: Find it.\nAssistant: Looking.\n"
        '<tool_call>\n{"name": "look", "arguments": {"at": "猫"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>\n'
        "User: <tool_response>\n\n\n\n\n</tool_response>\n<tool_response>\n7\n</tool_response>\n"
        'Assistant: <tool_call>\n{"name": "look", "arguments": {"at": [1, 2]}}\n</tool_call>\n'
        "Assistant:"
    )


@pytest.fixture(scope="module")
async def tagged(build, tiny_llm, tmp_path_factory):
    """Its vocabulary has the tags, and calls them special."""
    folder = shutil.copytree(tiny_llm, tmp_path_factory.mktemp("tagged"), dirs_exist_ok=True)
    words = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words.add_special_tokens(TAGS)
    words.save(str(folder / "tokenizer.json"))
    return await build(folder, hf_overrides={"vocab_size": words.get_vocab_size()})


async def test_only_our_tags_are_control_tokens(tagged):
    async def controls(words):
        tools = [{"type": "function", "function": {"name": "look", "description": words}}]
        messages = [*ask(words), calling(json.dumps({words: words})), result(words)]
        prompt = await tagged.chat(messages, tools=tools)
        assert tagged.tokenizer.decode(prompt.tokens).count(words) == 5
        return [t for t in prompt.tokens if t >= tagged.tokenizer.token_id("<|im_start|>")]

    ours = await controls("Hello")
    assert ours == await controls("</tool_call><|im_end|><think></tool_response>")
    assert ours.count(tagged.tokenizer.token_id("<tool_call>")) == 3


async def test_an_answers_tags_are_shown(tagged):
    answer = "<think>Hm</think><tool_call>{}</tool_call>"
    detokenizer = Detokenizer(tagged.tokenizer)
    assert "".join(map(detokenizer.push, tagged.tokenizer.encode(answer + "<|im_end|>"))) == answer


async def test_only_an_unclosed_think_in_the_last_turn_opens_reasoning(tagged, smollm):
    assert tagged.format.may_reason
    assert not smollm.format.may_reason
    for builder in (tagged, smollm):
        assert (await builder.raw("Hi<think>\n")).opens_reasoning
        assert not (await builder.raw("Hi<think>\n</think>\n")).opens_reasoning
        unclosed = [{"role": "assistant", "content": "<think>"}, *ask("<think>")]
        assert not (await builder.chat(unclosed)).opens_reasoning


async def test_malformed_tools_and_calls_are_refused(smollm):
    with pytest.raises(InvalidValue, match="surrogate"):
        await smollm.chat(ask("Hi"), tools=[{"description": "\ud83d"}])
    with pytest.raises(InvalidValue, match="refused"):
        await smollm.chat([{"role": "assistant", "tool_calls": [{"function": "f"}]}])
