"""Every request field of OpenAI's and Anthropic's is honoured, harmless or refused."""

import logging

import pytest
from anthropic.types.beta import message_create_params as beta_messages
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types import EmbeddingCreateParams, shared_params
from openai.types import completion_create_params as text
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from openai.types.shared_params.response_format_json_schema import JSONSchema

from vergence.frontend import UnsupportedParameter
from vergence.frontend.apis.anthropic.body import MessagesRequest
from vergence.frontend.apis.api import REMOTE_CLIENT
from vergence.frontend.apis.bodies import NESTED_FIELDS, parse_body
from vergence.frontend.apis.openai.bodies import (
    ChatRequest,
    CompletionRequest,
    TokenizeRequest,
)
from vergence.frontend.apis.openai.embeddings import EmbeddingRequest
from vergence.frontend.apis.responses.body import ResponsesRequest
from vergence.frontend.apis.verdicts import HARMLESS, REFUSED
from vergence.frontend.params.structured import JsonSchemaFormat
from vergence.frontend.params.tool_choice import Function

KINDS = [ChatRequest, CompletionRequest, TokenizeRequest]


def honoured(kind):
    nested = {f"{name}.{key}" for name, keys in NESTED_FIELDS.items() for key in keys}
    return {*kind.__struct_fields__, *kind.OPTIONS, *nested}


def refused(kind):
    return {name for name, verdict in REFUSED.items() if verdict.routes >= kind.ROUTE}


def parse(kind, name, value):
    for key in reversed(name.split(".")):
        value = {key: value}
    needed = {"prompt": "Hi"} if kind is CompletionRequest else {"messages": []}
    return parse_body(needed | value, kind, REMOTE_CLIENT)


@pytest.mark.parametrize(("kind", "module"), [(ChatRequest, chat), (CompletionRequest, text)])
def test_every_parameter_of_the_openai_package_has_a_verdict(kind, module):
    names = set(module.CompletionCreateParamsStreaming.__annotations__)
    names |= {f"stream_options.{name}" for name in ChatCompletionStreamOptionsParam.__annotations__}
    assert {"model", "seed", "stream"} < names
    assert names - honoured(kind) - refused(kind) - HARMLESS == set()


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (ResponsesRequest, ResponseCreateParamsStreaming),
        (MessagesRequest, MessageCreateParamsStreaming),
        (MessagesRequest, beta_messages.MessageCreateParamsStreaming),
        (EmbeddingRequest, EmbeddingCreateParams),
    ],
)
def test_so_has_every_parameter_of_the_other_apis(kind, parameters):
    names = parameters.__annotations__.keys() - {"betas"}  # which is sent as a header
    assert "model" in names
    assert names - honoured(kind) - refused(kind) - HARMLESS == set()


def test_tools_and_schemas_have_all_of_openais_fields():
    assert (
        shared_params.FunctionDefinition.__annotations__.keys() <= Function.__annotations__.keys()
    )
    assert JSONSchema.__annotations__.keys() <= JsonSchemaFormat.__annotations__.keys()


@pytest.mark.parametrize("kind", KINDS)
def test_no_field_has_two_verdicts(kind):
    assert not honoured(kind) & (refused(kind) | HARMLESS)
    assert not refused(kind) & HARMLESS


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_field_is_named_unless_it_asks_for_nothing(kind, caplog):
    caplog.set_level(logging.INFO, "vergence")
    for name in refused(kind):
        for value in [None, *REFUSED[name].accepted]:
            parse(kind, name, value)
        with pytest.raises(UnsupportedParameter, match=name) as caught:
            parse(kind, name, 7)
        assert caught.value.param == name
    parse(kind, "user", "someone")
    assert not caplog.records


def test_a_value_that_asks_for_nothing_may_be_spelled_loosely():
    for name, value in [("best_of", "1"), ("best_of", 1.0), ("echo", "false"), ("echo", 0)]:
        parse(CompletionRequest, name, value)
