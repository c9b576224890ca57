"""The body of a request for a message."""

from functools import partial
from typing import Annotated, Any, Literal, Required, TypedDict

from msgspec import Meta

from ...params.options import ReasoningEffort
from ...params.sampling import SamplingParams, StopString
from ...params.structured import Schema
from ...params.tool_choice import MAX_TOOLS
from ...prompts import ChatInput, PromptInput
from ..bodies import BlocksBody, given, unsupported_type
from ..verdicts import MESSAGES
from .turns import TurnReader

TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
USE_CUSTOM = "Run the tool in the client, and declare it with an input_schema."

# TurnReader validates these; schema.py describes them under these names.
UnvalidatedTurn = Annotated[Any, Meta(extra_json_schema={"$ref": "#/components/schemas/Turn"})]
UnvalidatedBlock = Annotated[
    Any, Meta(extra_json_schema={"$ref": "#/components/schemas/InputBlock"})
]


class MessagesTool(TypedDict, total=False):
    type: str | None
    name: str
    description: str | None
    input_schema: Schema | None
    input_examples: list[Any] | None
    strict: bool | None


class MessagesToolChoice(TypedDict, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str
    disable_parallel_tool_use: bool | None


class Thinking(TypedDict, total=False):
    type: Required[Literal["enabled", "adaptive", "disabled"]]
    budget_tokens: int  # a target, which these models were not trained to follow
    display: Literal["summarized", "omitted"] | None


class OutputFormat(TypedDict):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(TypedDict, total=False):
    effort: ReasoningEffort | None
    format: OutputFormat | None


class MessagesRequest(BlocksBody, frozen=True, kw_only=True):
    """Answer a conversation in the form of Anthropic's Messages API."""

    INPUT_FIELD = "messages"
    ROUTE = MESSAGES

    messages: list[UnvalidatedTurn]
    system: str | list[UnvalidatedBlock] | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=64)] | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place for output_config.format

    def inputs(self) -> list[PromptInput]:
        return [ChatInput(self.messages, partial(TurnReader, self.system))]

    def params(self) -> SamplingParams:
        form = (self.output_config or {}).get("format") or self.output_format
        omitted = (self.thinking or {}).get("display") == "omitted"
        return self._params(
            stop=self.stop_sequences,
            response_format=form and {"type": "json_schema", "json_schema": form},
            include_reasoning=False if omitted else None,
        )

    def options(self) -> dict[str, Any]:
        options = given(
            tools=[_as_chat_tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools or ())],
            enable_thinking=self.thinking and self.thinking["type"] != "disabled",
            reasoning_effort=(self.output_config or {}).get("effort"),
        )
        if choice := self.tool_choice:
            named = {"type": "function", "function": given(name=choice.get("name"))}
            options["tool_choice"] = TOOL_CHOICES.get(choice["type"], named)
            options["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
        return options


def _as_chat_tool(tool: MessagesTool, param: str) -> dict[str, Any]:
    if (kind := tool.get("type") or "custom") != "custom":
        raise unsupported_type("a tool", kind, param, USE_CUSTOM)
    schema = tool.get("input_schema")
    if examples := tool.get("input_examples"):
        schema = (schema or {}) | {"examples": examples}
    name, description, strict = tool.get("name"), tool.get("description"), tool.get("strict")
    function = given(name=name, description=description, parameters=schema, strict=strict)
    return {"type": "function", "function": function}
