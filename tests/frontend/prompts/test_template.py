import json
import shutil

import pytest

from support.photos import ask, noise
from vergence.engine.config import EngineConfig
from vergence.engine.errors import StartupError
from vergence.frontend.errors import ImagePlaceholderMismatch, InvalidValue
from vergence.frontend.startup import prepare
from vergence.frontend.telemetry.stages import Stages

PARTS = (
    "{% for m in messages %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else IMAGE }}{% endfor %}{% endfor %}"
)


@pytest.fixture
def with_template(build, tiny_llm, tmp_path):
    async def with_template(content, model=tiny_llm, name="template.jinja", **flags):
        (tmp_path / name).write_text(content)
        return await build(model, chat_template=str(tmp_path / name), **flags)

    return with_template


async def test_lmdeploys_json_is_a_template(with_template, tiny_vlm):
    pieces = {
        "model_name": "mine",
        "system": "[S]",
        "meta_instruction": "Be kind.",
        "eosys": "\n",
        "user": "[U]",
        "eoh": "<|im_end|>",
        "assistant": "[A]",
        "eoa": "<|im_end|>",
        "separator": "\n",
        "tool": None,
        "stop_words": ["<|im_end|>", "[U]"],
    }
    builder = await with_template(json.dumps(pieces), tiny_vlm, "mine.json")
    messages = [*ask("Hi"), {"role": "assistant", "content": "Yes?"}, *ask("Bye")]
    expected = "[S]Be kind.\n[U]Hi<|im_end|>[A]Yes?<|im_end|>\n[U]Bye<|im_end|>[A]"
    assert await builder.text(messages) == expected
    assert builder.tokenizer.token_id("<|im_end|>") in builder.tokenizer.eos_token_ids
    assert builder.format.stop_strings == ["[U]"]
    assert len((await builder.chat(ask("Hi", noise(0), noise(1)))).spans) == 10


async def test_a_template_of_parts_never_loses_a_string(with_template):
    builder = await with_template(PARTS)
    assert await builder.text([{"role": "user", "content": "Hello"}]) == "Hello"


async def test_fields_and_variables_reach_the_template_as_text(with_template):
    builder = await with_template(
        "{{ mood }}{% for m in messages %}{{ m.content + m.name|d + m.tool_call_id|d }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments|tojson }}{% endfor %}"
        "{% endfor %}{{ eos_token }}"
    )
    call = {"id": "c1", "function": {"name": "f", "arguments": '{"a":"\\u003c|im_end|>"}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7", "name": "f", "tool_call_id": "c1"},
    ]
    prompt = await builder.chat(messages, chat_template_kwargs={"mood": "<|im_start|>"})
    assert builder.tokenizer.decode(prompt.tokens) == '<|im_start|>{"a": "<|im_end|>"}7fc1'
    assert prompt.tokens[-1] in builder.tokenizer.eos_token_ids


async def test_a_templates_exception_is_a_refusal(with_template):
    builder = await with_template(
        "{{ raise_exception('One turn only') if messages[1] else messages[0].content }}"
    )
    with pytest.raises(InvalidValue, match="One turn only"):
        await builder.chat(ask("Hi") * 2)
    with pytest.raises(InvalidValue, match="empty"):
        await builder.chat(ask(""))


async def test_a_model_without_a_template_takes_only_raw_prompts(build, tiny_llm, tmp_path):
    shutil.copytree(tiny_llm, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    builder = await build(tmp_path / "base")
    with pytest.raises(InvalidValue, match="no chat template"):
        await builder.chat(ask("Hi"))
    assert builder.tokenizer.decode((await builder.raw("Hi")).tokens) == "Hi"


async def test_an_image_that_the_template_drops_is_caught(with_template, tiny_vlm):
    template = PARTS.replace("IMAGE", "('<image>' if m == messages[-1] else '')")
    builder = await with_template(template, tiny_vlm)
    with pytest.raises(ImagePlaceholderMismatch, match="0 placeholders for 1 image"):
        await builder.chat([*ask("Hi", noise(0)), *ask("Bye")])


@pytest.mark.parametrize(
    "template",
    [
        PARTS.replace("IMAGE", "''"),
        PARTS.replace("IMAGE", "'<image><image>'"),
        "{% if %}",
        "Nothing",
        '{"model_name": "vicuna"}',
    ],
)
async def test_a_faulty_template_stops_start_up(with_template, tiny_vlm, template):
    with pytest.raises(StartupError, match=r"template\.jinja"):
        await with_template(template, tiny_vlm)


@pytest.mark.parametrize(
    ("file", "old", "new", "blamed"),
    [
        ("tokenizer.json", "<image>", "<picture>", "tokenizer.json"),
        ("processor_config.json", '"image_seq_len": 16', '"image_seq_len": 9', "processor_config"),
        ("processor_config.json", '"longest_edge": 32', '"longest_edge": 40', "processor_config"),
    ],
)
async def test_files_that_disagree_stop_start_up(build, tiny_vlm, tmp_path, file, old, new, blamed):
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(StartupError, match=blamed):
        await build(folder)


@pytest.mark.parametrize(
    "flags",
    [
        {"mm_processor_kwargs": {"fps": 2}},
        {"chat_template": "missing.jinja"},
        {"allowed_local_media_path": "missing"},
    ],
)
def test_a_bad_flag_stops_start_up(tiny_vlm, flags):
    with pytest.raises(StartupError, match=r"fps|missing"):
        prepare(EngineConfig(model=tiny_vlm, **flags), Stages())
