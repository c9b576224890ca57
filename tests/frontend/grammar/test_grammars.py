"""Grammars written by the frontend, then matched against text by the worker's matcher."""

import json
from decimal import Decimal
from pathlib import Path
from string import ascii_lowercase
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

from support.tiny import tiny_tokenizer
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.protocol import Shared, Vocabulary
from vergence.frontend import InvalidValue, SamplingParams
from vergence.frontend.grammar.checker import GrammarChecker
from vergence.frontend.grammar.writer import GrammarWriter
from vergence.frontend.params.options import Options
from vergence.frontend.text.reasoning import Reasoning
from vergence.frontend.text.tokenizer import Tokenizer
from vergence.workers.sampling.grammar import Grammars

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
POINT = {
    "type": "object",
    "properties": {"x": {"$ref": "#/$defs/small"}},
    "required": ["x"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "maximum": 9}},
}
VOCAB_SIZE = 333  # more than the tokenizer has


class Model:
    def __init__(self, folder, tags):
        tiny_tokenizer(tags, "<|im_end|>").save_pretrained(folder)
        (folder / "config.json").write_text("{}")
        self.tokenizer = Tokenizer(Checkpoint.open(str(folder)))
        (self.end,) = self.tokenizer.eos_token_ids
        vocabulary = Vocabulary(self.tokenizer.to_json(), [self.end])
        self.checker = GrammarChecker(vocabulary)
        self.writer = GrammarWriter(self.tokenizer, self.checker)
        self.grammars = Grammars(vocabulary, VOCAB_SIZE)

    async def grammar(self, reasoning=Reasoning.NEVER, options=None, **fields):
        structure, tools = SamplingParams(**fields).structure(), Options(**options or {}).tool_use()
        return self.writer.after_reasoning(await self.writer.write(structure, tools), reasoning)

    def allowed(self, grammar, *texts):
        """The texts that the grammar accepts as a complete answer."""

        def allows(text):
            state = self.grammars.start(Shared(grammar), self.tokenizer.encode(text))
            return self.end in (self.next_tokens(state) or ())

        return list(filter(allows, texts))

    def next_tokens(self, state):
        """The token ids that may come next, or None if the grammar has failed."""
        (mask,), (failed,) = self.grammars.masks([(state, ())])
        bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
        return None if failed else np.flatnonzero(bits).tolist()


@pytest.fixture(scope="module")
async def models(tmp_path_factory):
    made = [Model(tmp_path_factory.mktemp("tokens"), tags) for tags in ([], TAGS)]
    yield made
    for each in made:
        await each.checker.close()


@pytest.fixture(params=[0, 1], ids=["spelled tags", "tag tokens"])
def model(request, models):
    return models[request.param]


@pytest.fixture
def plain(models):
    return models[0]


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, ['{"a": [1]}', "{}"], ["[]", "{} "]),
        ({"guided_json": POINT}, ['{"x":1}', '{\n  "x": 1\n}'], ['{"x": 10}', '{"x":  1}']),
        ({"guided_json": json.dumps(POINT)}, ['{"x": 1}'], ["{}", '{\n\n"x": 1}']),
        ({"guided_regex": r"a/\d|b\n"}, ["a/1", "b\n"], ["a/", "ab\n"]),
        ({"guided_choice": ["a", "ab", '"é\n', ""]}, ["a", "ab", '"é\n', ""], ["b", "aa"]),
        ({"guided_grammar": 'start: "(" start? ")"'}, ["(())"], ["(()"]),
        ({"structured_outputs": {"grammar": 'root ::= "a"+ [0-9]'}}, ["aa1"], ["a"]),
    ],
)
async def test_formats(plain, fields, good, bad):
    assert plain.allowed(await plain.grammar(**fields), *good, *bad) == good


async def test_a_complete_grammar_allows_only_eos(plain):
    grammar = await plain.grammar(guided_choice=["a"])
    state = plain.grammars.start(Shared(grammar), plain.tokenizer.encode("a"))
    for _ in range(2):
        assert plain.next_tokens(state) == [plain.end]
        state.accept([plain.end])
    assert (
        plain.next_tokens(plain.grammars.start(Shared(grammar), plain.tokenizer.encode("b")))
        is None
    )
    assert plain.next_tokens(plain.grammars.start(Shared("not a grammar("), [])) is None


async def test_a_format_constrains_only_what_follows_the_reasoning(model):
    answers = ['Hm {.\n</think>\n\n{"x": 1}', '</think>{"x": 1}']
    spelled = model.tokenizer.escape("</think>")
    wrong = ["Hm", "Hm</think>no", f'a{spelled}b</think>{{"x": 1}}', '</think>{"x":  1}']
    opened = await model.grammar(Reasoning.OPEN, guided_json=POINT)
    assert model.allowed(opened, *answers, *wrong, '{"x": 1}') == answers
    possible = await model.grammar(Reasoning.POSSIBLE, guided_json=POINT)
    whole = [f"<think>{answers[0]}", '{"x": 1}']
    assert model.allowed(possible, *whole, *answers) == whole


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


GO, GO_ON = call("go", '{"x": 1}'), call("go_on", "{}")
BOTH, CHATTY, WRONG = f"{GO}\n{GO_ON}", f"Well.\n{GO}\n", call("go", "{}")
TOOLS = [tool("go", POINT), tool("go_on")]


@pytest.mark.parametrize(
    ("options", "fields", "good"),
    [
        ({"tool_choice": "required"}, {}, [GO, GO_ON, BOTH]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {}, [GO, GO_ON]),
        ({"tool_choice": tool("go_on")}, {"guided_choice": ["Hi"]}, [GO_ON]),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [tool("go")]},
                }
            },
            {},
            [GO],
        ),
        ({}, {"guided_choice": ["Hi"]}, [GO, GO_ON, BOTH, "Hi"]),
        ({"tool_choice": "none"}, {"guided_choice": ["Hi"]}, ["Hi"]),
        ({"tools": [tool("go", POINT, strict=True)]}, {}, [GO, CHATTY, "Hi"]),
    ],
)
async def test_tool_choices(model, options, fields, good):
    grammar = await model.grammar(options={"tools": TOOLS} | options, **fields)
    assert model.allowed(grammar, GO, GO_ON, BOTH, CHATTY, WRONG, "Hi") == good


async def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(plain):
    schema = {"properties": {"x": {"type": "array", "uniqueItems": True}}}
    options = {"tools": [tool("go", schema)], "tool_choice": "required"}
    assert plain.allowed(await plain.grammar(options=options), GO, WRONG) == [WRONG]
    with pytest.raises(InvalidValue, match=r"tools cannot be enforced.*uniqueItems"):
        await plain.grammar(options={"tools": [tool("go", schema, strict=True)]})


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Pets(BaseModel):
    tags: set[int]
    home: Path
    pet: Cat | Dog = Field(discriminator="kind")
    price: Decimal


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9\-]+\.)+[A-Za-z]{2,}$"
PETS = {"tags": [1], "home": "/", "pet": {"kind": "dog"}, "price": "1.5"}
OPTIONAL = {f"k{n}": {"type": "null"} for n in range(700)}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (Pets.model_json_schema(), PETS, PETS | {"pet": {"kind": "cow"}}),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a@b.cd", "a"),
        ({"items": {"pattern": r"\bx\b", "maxLength": 1}}, ["y"], ["yy"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 1, 1.5),
        ({"type": "number", "multipleOf": 1e-12, "minimum": 0}, 0.5, -1),
        ({"type": "any", "enum": [1, "a"]}, "a", "b"),
        ({"type": "object", "properties": None, "required": None}, {"a": 1}, []),
        ({"$schema": "https://json-schema.org/draft-07/schema", "type": "null"}, None, 1),
        (
            {"type": "object", "patternProperties": {"^(?!_)": {}}, "additionalProperties": False},
            {"a": 1},
            1,
        ),
        ({"properties": {"pattern": {"type": "string", "pattern": "(?=a)"}}}, {}, {"pattern": 1}),
        (
            {"properties": OPTIONAL | {"a": {"type": "null"}}, "required": ["a"]},
            {"a": None, "k5": None},
            {"k5": None},
        ),
    ],
)
async def test_a_lax_tool_keeps_all_of_its_schema_that_compiles(plain, schema, good, bad):
    properties = {"n": {"type": "string", "pattern": "^[0-9]$"}, "x": schema}
    parameters = {"properties": properties, "$defs": schema.get("$defs", {})}
    before = json.dumps(parameters)
    options = {"tools": [tool("go", parameters)], "tool_choice": "required"}
    arguments = [{"n": "1", "x": good}, {"n": "1", "x": bad}, {"n": "a", "x": good}]
    calls = [call("go", json.dumps(each)) for each in arguments]
    assert plain.allowed(await plain.grammar(options=options), *calls) == calls[:1]
    assert json.dumps(parameters) == before  # the prompt shows the whole schema


def wide(prefix):
    return {"properties": {f"{prefix}{n}": True for n in range(2500)}}


def chain(length):
    links = {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {}}}


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"guided_json": {"type": "text"}}, "text"),
        ({"guided_json": {"$ref": "#/missing"}}, "/missing"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"guided_json": "{"}, "truncated"),
        ({"guided_json": {"const": object()}}, "object"),
        ({"guided_json": {"const": "x" * 2**20}}, "the limit is 1048576"),
        ({"guided_json": chain(15_000)}, "nested too deeply"),
        (
            {"guided_json": {"prefixItems": [wide(letter) for letter in ascii_lowercase]}},
            "too long",
        ),
        ({"guided_regex": "(?=a)"}, "look-around"),
        ({"guided_regex": r"[^\s\S]"}, ""),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": "start: <no_such_token>"}, "no_such_token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_refusals_name_the_field_and_the_fault(plain, fields, phrase):
    with pytest.raises(InvalidValue, match=phrase or None) as caught:
        await plain.grammar(**fields)
    assert [caught.value.param] == list(fields)
