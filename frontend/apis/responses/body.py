"""The body of a request for a response."""

from typing import Annotated, Any, Literal, Required, TypedDict

from msgspec import Meta

from ...errors import UnsupportedParameter
from ...params.options import ReasoningEffort
from ...params.sampling import PositiveCount, SamplingParams
from ...params.structured import Schema
from ...params.tool_choice import MAX_TOOLS
from ..bodies import BlocksBody, given, only_in_chats, unsupported_type
from ..verdicts import RESPONSES

LOGPROBS = "message.output_text.logprobs"  # the rest of `include` names what there never is
USE_FUNCTIONS = "Run the tool in the client, and declare it as a function."

# ItemReader validates items; schema.py describes them under this name.
UnvalidatedItem = Annotated[Any, Meta(extra_json_schema={"$ref": "#/components/schemas/InputItem"})]


class ResponsesTool(TypedDict, total=False):
    type: Annotated[str, Meta(examples=["function"])]
    name: str
    description: str | None
    parameters: Schema | None
    strict: bool | None


class ResponsesToolChoice(TypedDict, total=False):
    type: Required[str]
    name: str
    mode: Literal["auto", "required"]
    tools: list[ResponsesTool]


class TextFormat(TypedDict, total=False):
    type: Required[Literal["text", "json_object", "json_schema"]]
    name: str | None
    description: str | None
    schema: Schema
    strict: bool | None


class TextSettings(TypedDict, total=False):
    format: TextFormat | None
    verbosity: Literal["low", "medium", "high"] | None


class ReasoningSettings(TypedDict, total=False):
    effort: ReasoningEffort | None
    summary: str | None  # the reasoning is always given whole
    mode: str | None


class ResponsesRequest(BlocksBody, frozen=True, kw_only=True):
    """Answer a conversation in the form of OpenAI's Responses API."""

    INPUT_FIELD = "input"
    ROUTE = RESPONSES

    input: str | list[UnvalidatedItem] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: PositiveCount | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    include: list[str] | None = None
    metadata: Annotated[dict[str, Any], Meta(max_length=16)] | None = None

    @property
    def items(self) -> list[Any]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input or []

    def params(self) -> SamplingParams:
        if LOGPROBS in (self.include or ()):
            raise only_in_chats(LOGPROBS, "include")
        form: Any = (self.text or {}).get("format")
        if form and form["type"] == "json_schema":
            form = {"type": "json_schema", "json_schema": form}
        return self._params(max_tokens=self.max_output_tokens, response_format=form)

    def options(self) -> dict[str, Any]:
        reasoning = self.reasoning or {}
        if reasoning.get("mode") not in (None, "standard"):
            raise UnsupportedParameter("reasoning.mode must be standard.", "reasoning.mode")
        return given(
            tools=_as_chat_tools(self.tools or [], "tools"),
            tool_choice=self._tool_choice(),
            reasoning_effort=reasoning.get("effort"),
            verbosity=(self.text or {}).get("verbosity"),
        )

    def _tool_choice(self) -> Any:
        if not isinstance(choice := self.tool_choice, dict):
            return choice
        if choice["type"] == "function":
            return {"type": "function", "function": given(name=choice.get("name"))}
        if choice["type"] != "allowed_tools":
            raise unsupported_type("a choice", choice["type"], "tool_choice", USE_FUNCTIONS)
        tools = _as_chat_tools(choice.get("tools", []), "tool_choice.tools")
        allowed = {"mode": choice.get("mode", "auto"), "tools": tools}
        return {"type": "allowed_tools", "allowed_tools": allowed}


def _as_chat_tools(tools: list[ResponsesTool], param: str) -> list[dict[str, Any]]:
    for index, tool in enumerate(tools):
        if (kind := tool.get("type", "function")) != "function":
            raise unsupported_type("a tool", kind, f"{param}[{index}]", USE_FUNCTIONS)
    keys = "name", "description", "parameters", "strict"
    return [
        {"type": "function", "function": given(**{key: tool.get(key) for key in keys})}
        for tool in tools
    ]
