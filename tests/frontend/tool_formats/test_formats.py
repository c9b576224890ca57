"""Each format: chat templates write calls, the parser reads them back, and grammars bind them."""

import json
import os
import random
from itertools import pairwise
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.tiny import tiny_tokenizer
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.protocol import Shared, Vocabulary
from vergence.frontend import InvalidValue, SamplingParams
from vergence.frontend.chat_messages import Message
from vergence.frontend.families.internvl import TEMPLATE as INTERNVL_TEMPLATE
from vergence.frontend.grammar.checker import GrammarChecker
from vergence.frontend.grammar.writer import GrammarWriter
from vergence.frontend.params.tool_choice import ToolUse
from vergence.frontend.prompts.template import ChatTemplate
from vergence.frontend.prompts.template_files import TemplateFile
from vergence.frontend.text.reasoning import Reasoning, ReasoningParser
from vergence.frontend.text.tags import CHANNEL_TAGS
from vergence.frontend.text.tokenizer import Tokenizer
from vergence.frontend.tool_formats.choice import FORMATS, Llama3, QwenXml
from vergence.frontend.tool_formats.gemma4 import Gemma4
from vergence.frontend.tool_formats.hermes import Hermes
from vergence.frontend.tool_formats.internlm2 import InternLM2
from vergence.frontend.tool_formats.parser import ToolCallParser
from vergence.workers.sampling.grammar import Grammars

VOCAB_SIZE = 352
PLAN = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 40},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "note": {"anyOf": [{"type": "string", "pattern": "^[a-c]{2}$"}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "unit": {"enum": ["km", "kmi", 3]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"next": {"$ref": "#/$defs/stop"}, "open": {"type": "boolean"}},
            "additionalProperties": False,
        }
    },
}
FUNCTIONS = [{"name": "plan", "parameters": PLAN, "strict": True}, {"name": "plan_b"}]
GOOD = [
    {"city": "007", "days": 3},
    {"city": "", "days": 30, "note": None, "unit": 3},
    {"city": 'a "b"\n} </tool_call>\\', "days": 1, "note": "ab", "unit": "km"},
    {"city": "東京, x:y", "days": 2, "stops": [{"next": {"open": True}, "open": False}, {}]},
]
BAD = [
    {"city": "Oslo"},
    {"city": "Oslo", "days": 31},
    {"city": "x" * 41, "days": 1},
    {"city": "Oslo", "days": 1, "note": "abc"},
    {"city": "Oslo", "days": 1, "stops": [{}, {}, {}]},
    {"city": "Oslo", "days": 1, "stops": [{"open": 1}]},
    {"city": "Oslo", "days": 1, "unit": "k"},
    {"city": "Oslo", "days": 1, "zone": 1},
]


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{gemma_value(v)}" for k, v in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def written(form, name, arguments):
    """A call as the model's makers document it."""
    if form is Gemma4:
        return f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>"
    if form is QwenXml:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    key = "arguments" if form is Hermes else "parameters"
    body = json.dumps({"name": name, key: arguments}, ensure_ascii=False)
    return {
        Hermes: f"<tool_call>\n{body}\n</tool_call>",
        InternLM2: f"<|action_start|><|plugin|>\n{body}<|action_end|>",
        Llama3: body,
    }[form]


def parse(form, chunks, functions=FUNCTIONS):
    parser = ToolCallParser({f["name"] for f in functions}, True, form().for_tools(functions))
    results = [*map(parser.push, chunks), parser.finish()]
    calls = [(call.name, json.loads(call.arguments)) for _, each in results for call in each]
    return "".join(text for text, _ in results), calls


class Model:
    def __init__(self, folder, form, tags=None):
        tags = [*form.tags, "<|channel>", "<channel|>"] if tags is None else tags
        tiny_tokenizer(tags, "<|im_end|>").save_pretrained(folder)
        (folder / "config.json").write_text("{}")
        self.form, self.tokenizer = form, Tokenizer(Checkpoint.open(str(folder)))
        (self.end,) = self.tokenizer.eos_token_ids
        vocabulary = Vocabulary(self.tokenizer.to_json(), [self.end])
        self.checker = GrammarChecker(vocabulary)
        self.writer = GrammarWriter(self.tokenizer, self.checker, form())
        self.grammars = Grammars(vocabulary, VOCAB_SIZE)

    def next_tokens(self, grammar, tokens):
        (mask,), (failed,) = self.grammars.masks(
            [(self.grammars.start(Shared(grammar), tokens), ())]
        )
        bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
        return [] if failed else np.flatnonzero(bits).tolist()

    def allows(self, grammar, text):
        return self.end in self.next_tokens(grammar, self.tokenizer.encode(text))


@pytest.fixture(scope="module", params=FORMATS)
async def model(request, tmp_path_factory):
    yield (made := Model(tmp_path_factory.mktemp("tokens"), request.param))
    await made.checker.close()


@pytest.mark.parametrize("form", FORMATS)
@given(arguments=st.sampled_from(GOOD), cuts=st.lists(st.integers(0, 200)))
def test_a_call_is_read_however_it_is_chunked(form, arguments, cuts):
    text = "Let me see {this} <b>.\n" + written(form, "plan", arguments)
    edges = [0, *sorted(cuts), len(text) + 200]
    chunks = [text[a:b] for a, b in pairwise(edges)]
    assert parse(form, chunks) == ("Let me see {this} <b>.", [("plan", arguments)])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("arguments", [*GOOD, {"city": "a </parameter> <|", "note": "not null"}])
def test_a_preview_only_grows_into_the_call_and_is_never_whole(form, arguments):
    parser = ToolCallParser({"plan"}, True, form().for_tools(FUNCTIONS))
    previews, calls = [], []
    for character in written(form, "plan", arguments):
        calls += parser.push(character)[1]
        previews += filter(None, [parser.open_call()])
    (call,) = calls
    assert {(each.id, each.name) for each in previews} == {(call.id, "plan")}
    texts = [*dict.fromkeys(each.arguments for each in previews), call.arguments]
    assert all(b.startswith(a) and a != b for a, b in pairwise(texts))
    assert len(texts) > len(arguments["city"]) // 2


@pytest.mark.parametrize("form", FORMATS)
def test_what_is_no_call_of_a_known_tool_stays_content(form):
    call = written(form, "plan", GOOD[0])
    for text in (written(form, "other", {"a": {"b": 1}}) + " Done.", call[: call.index("007")]):
        assert parse(form, text) == (text, [])


@pytest.mark.parametrize("form", [form for form in FORMATS if form is not Llama3])
def test_calls_follow_one_another(form):
    text = written(form, "plan_b", {}) + form.separator + written(form, "plan", GOOD[0])
    assert parse(form, text) == ("", [("plan_b", {}), ("plan", GOOD[0])])


def test_llama_may_announce_a_call_in_two_ways():
    call = written(Llama3, "plan_b", {})
    for text in (f"<|python_tag|>{call}", '{"type": "function", ' + call[1:]):
        assert parse(Llama3, text, FUNCTIONS[1:]) == ("", [("plan_b", {})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "string"}, "a </parameter> b", "a </parameter> b"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "3", 3),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "integer"}, "twelve", "twelve"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({"$ref": "#/properties/x"}, "1", 1),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, value):
    functions = [{"name": "f", "parameters": {"properties": {"x": schema}}}]
    assert parse(QwenXml, written(QwenXml, "f", {"x": text}), functions)[1] == [("f", {"x": value})]


@pytest.mark.parametrize("required", [True, False])
async def test_the_grammar_takes_valid_calls_only(model, required):
    grammar = await model.writer.write(None, ToolUse(FUNCTIONS, required))
    calls = [written(model.form, "plan", arguments) for arguments in GOOD + BAD]
    calls = [call for call in calls if model.form is Gemma4 or "\\" not in call]  # it holds a tag
    valid = [call for call in calls if model.allows(grammar, call)]
    assert valid == calls[: -len(BAD)]
    assert model.allows(grammar, written(model.form, "plan_b", {}))
    assert not model.allows(grammar, written(model.form, "other", {}))
    assert model.allows(grammar, "No call.") != required


async def test_whatever_the_grammar_lets_be_sampled_is_a_valid_call(model):
    grammar = await model.writer.write(None, ToolUse(FUNCTIONS[:1], True, parallel=False))
    for rng in map(random.Random, range(12)):
        tokens = []
        while (token := rng.choice(model.next_tokens(grammar, tokens))) != model.end:
            tokens.append(token)
        content, [(name, arguments)] = parse(model.form, [model.tokenizer.decode(tokens)])
        assert (content, name) == ("", "plan")
        jsonschema.validate(arguments, PLAN)


async def test_a_json_answer_may_stand_in_place_of_a_call(model):
    structure = SamplingParams(guided_json={"type": "object", "required": ["x"]}).structure()
    grammar = await model.writer.write(structure, ToolUse(FUNCTIONS))
    assert model.allows(grammar, '{"x": 1}')
    assert model.allows(grammar, model.form.mark + written(model.form, "plan", GOOD[0]))


async def test_a_strict_tool_is_refused_what_its_format_cannot_enforce(model):
    dated = {"properties": {"day": {"type": "string", "format": "date"}}}
    tools = ToolUse([{"name": "f", "parameters": dated, "strict": True}], True)
    if model.form in (QwenXml, Gemma4):
        with pytest.raises(InvalidValue, match=r"'format'.*strict"):
            await model.writer.write(None, tools)
    else:
        grammar = await model.writer.write(None, tools)
        assert not model.allows(grammar, written(model.form, "f", {"day": "soon"}))


async def test_a_thought_channel_may_come_before_a_call(model):
    grammar = await model.writer.write(None, ToolUse(FUNCTIONS, True))
    grammar = model.writer.after_reasoning(grammar, Reasoning.POSSIBLE)
    call = written(model.form, "plan_b", {})
    text = f"<|channel>thought\nWhich one?\n<channel|>{call}"
    assert model.allows(grammar, text)
    parser = ReasoningParser(Reasoning.POSSIBLE, CHANNEL_TAGS)
    parts = [*map(parser.push, text), parser.finish()]
    assert list(map("".join, zip(*parts, strict=True))) == ["Which one?", call]


def template_of(jinja, folder, tags=(), **variables):
    tiny_tokenizer(["<|im_start|>", *tags], "<|im_end|>").save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    jinja = "".join(f"{{% set {k} = {v!r} %}}" for k, v in variables.items()) + jinja
    return ChatTemplate(TemplateFile(folder, jinja), Tokenizer(Checkpoint.open(str(folder))), {})


def called(arguments):
    function = {"name": "plan", "arguments": json.dumps(arguments)}
    return Message(
        "assistant", (), "", {"tool_calls": [{"type": "function", "function": function}]}
    )


@pytest.mark.parametrize(
    ("form", "call"),
    [
        (Llama3, '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        (Gemma4, "<|tool_call>call:{{ f.name }}{{ f.arguments }}<tool_call|>"),
        (QwenXml, "<tool_call><function={{ f.name }}>{{ f.arguments }}"),
        (Hermes, "<tool_call>{{ f | tojson }}</tool_call>"),
        (Hermes, ""),
    ],
)
def test_the_format_is_the_one_that_the_template_writes(tmp_path, form, call):
    jinja = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    jinja += "{% set f = c.function %}" + call + "{% endfor %}{% endfor %}"
    assert type(template_of(jinja, tmp_path).tool_format) is form


def test_internlm2_is_told_of_tools_in_its_own_turns(tmp_path):
    template = template_of(
        INTERNVL_TEMPLATE, tmp_path, InternLM2.tags, system="Hello.", end="<|im_end|>"
    )
    messages = [Message("user", ("Go",), ""), called(GOOD[0]), Message("tool", ("Done",), "")]
    tools = [{"type": "function", "function": {"name": "plan"}}]
    assert template.render(messages, {"tools": tools}).split("<|im_end|><|im_start|>") == [
        "<|im_start|>system\nHello.",
        'system name=<|plugin|>\n[{"name": "plan"}]',
        "user\nGo",
        "assistant\n" + written(InternLM2, "plan", GOOD[0]),
        "environment name=<|plugin|>\nDone",
        "assistant\n",
    ]


def test_calls_that_the_published_qwen_template_writes_are_read_back(tmp_path):
    if not (published := os.environ.get("VERGENCE_CHECKPOINTS")):
        pytest.skip("VERGENCE_CHECKPOINTS is not set")
    template = template_of(
        Path(published, "Qwen3.5-0.8B/chat_template.jinja").read_text(), tmp_path
    )
    for arguments in GOOD:
        text = template.render([Message("user", ("Go",), ""), called(arguments)], {})
        assert parse(type(template.tool_format), [text])[1] == [("plan", arguments)]
