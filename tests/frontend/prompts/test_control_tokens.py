"""Which special tokens an answer keeps, with the published tokenizers' own."""

import pytest

from support.tiny import SMOLLM, SMOLVLM
from vergence.bench.pages import DOCUMENT_MODEL
from vergence.frontend import SamplingParams
from vergence.frontend.outputs import Delta
from vergence.frontend.params.tool_choice import ToolUse
from vergence.frontend.prompts import Prompt
from vergence.frontend.requests.reply_format import reply_format
from vergence.frontend.text.reply import ReplyReader

QWEN_BOX = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>"


def shown(builder, text, skip):
    params = SamplingParams(skip_special_tokens=skip)
    form = reply_format(builder.format, params, ToolUse(), Prompt([]), is_chat=True)
    reader, delta = ReplyReader(builder.tokenizer, form, 0, []), Delta()
    for token in builder.tokenizer.encode(text):
        reader.push(token, delta)
    reader.finish(delta)
    return delta.text


async def test_a_models_markup_is_kept_and_its_control_tokens_are_not(build):
    builder = await build(DOCUMENT_MODEL)
    markup = "<doctag><otsl><ched>A<nl><fcel>1<nl></otsl>"
    control = "<|start_of_role|><|end_of_role|><image><global-img><row_1_col_2><|pad|>"
    assert shown(builder, control + markup, None) == markup
    assert shown(builder, control + markup, False) == control + markup
    assert shown(builder, control + markup, True) == "A1"


@pytest.mark.parametrize("model", [SMOLVLM, SMOLLM])
async def test_chat_models_show_none_of_their_templates_tokens(build, model):
    assert shown(await build(model), "<|im_start|>a<|im_end|><|endoftext|>", None) == "a"


@pytest.mark.parametrize(
    ("name", "text", "bare"),
    [
        ("Qwen2-VL-7B-Instruct", QWEN_BOX, "cat(1,2),(3,4)"),
        ("Qwen2.5-VL-7B-Instruct", QWEN_BOX, "cat(1,2),(3,4)"),
        ("InternVL2-2B", "<ref>cat</ref><box>[[1, 2, 3, 4]]</box>", "cat[[1, 2, 3, 4]]"),
    ],
)
async def test_boxes_come_through_with_false(build, published, name, text, bare):
    builder = await build(published(name))
    assert [shown(builder, text, skip) for skip in (False, None, True)] == [text, bare, bare]
    kept = builder.tokenizer.special_ids - builder.format.control_ids
    assert kept <= (await build(SMOLLM)).tokenizer.special_ids  # which the stand-in words bring
