"""The request fields that shape a prompt, against transformers."""

import shutil

import pytest
import transformers
from tokenizers.processors import TemplateProcessing

from support.tiny import TEXT_TEMPLATE
from vergence.frontend import InvalidValue
from vergence.frontend.text.tokenizer import ESCAPE_MARKER

HI = [{"role": "user", "content": "Hi"}]
BOS = "<|im_end|>"
TEMPLATE = "{{ reasoning_effort }} {{ verbosity }} {{ documents }} " + TEXT_TEMPLATE


@pytest.fixture(scope="module")
def folder(tiny_llm, tmp_path_factory):
    folder = shutil.copytree(tiny_llm, tmp_path_factory.mktemp("bos") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    start = [(BOS, tokenizer.convert_tokens_to_ids(BOS))]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{BOS} $A", None, start)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
async def model(build, folder):
    return await build(folder)


@pytest.mark.parametrize("add", [None, False, True])
async def test_add_special_tokens(model, reference, add):
    assert reference.encode("Hi") != reference.encode("Hi", add_special_tokens=False)
    raw = await model.raw("Hi", add_special_tokens=add)
    assert raw.tokens == reference.encode("Hi", add_special_tokens=add is not False)
    text = reference.apply_chat_template(HI, add_generation_prompt=True, tokenize=False)
    chat = await model.chat(HI, add_special_tokens=add)
    assert chat.tokens == reference.encode(text, add_special_tokens=bool(add))


async def test_the_template_gets_the_fields_that_are_meant_for_it(model, reference):
    fields = {"reasoning_effort": "low", "verbosity": "high", "documents": [{"text": "Cats."}]}
    fields["add_generation_prompt"] = False
    expected = reference.apply_chat_template(HI, tokenize=False, **fields)
    assert await model.text(HI, **fields) == expected


async def test_a_message_may_be_continued_through_the_templates_keywords(model):
    messages = [*HI, {"role": "assistant", "content": "Well"}]
    text = await model.text(messages, chat_template_kwargs={"continue_final_message": True})
    assert text.endswith("assistant\nWell")


async def test_a_templates_error_never_shows_how_text_is_escaped(build, tiny_llm, tmp_path):
    template = tmp_path / "picky.jinja"
    refusal = "{% if picky %}{{ raise_exception(messages[0].content) }}{% endif %}"
    template.write_text(refusal + TEXT_TEMPLATE)
    model = await build(tiny_llm, chat_template=str(template))
    with pytest.raises(InvalidValue, match="im_end") as caught:
        await model.chat([{"role": "user", "content": BOS}], chat_template_kwargs={"picky": True})
    assert ESCAPE_MARKER not in caught.value.message


async def test_a_variable_may_have_any_name(build, tiny_llm, tmp_path):
    template = tmp_path / "names.jinja"
    template.write_text("{{ conversation }}{{ max_length }}" + TEXT_TEMPLATE)
    model = await build(tiny_llm, chat_template=str(template))
    text = await model.text(HI, chat_template_kwargs={"conversation": "a", "max_length": 7})
    assert text.startswith("a7")
