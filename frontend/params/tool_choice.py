"""The tools that a request offers, and which of them its answer may or must call."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Literal, Required, TypedDict

from msgspec import Meta

from ..errors import InvalidValue
from .structured import Schema

MAX_TOOLS = 1024


class Function(TypedDict, total=False):
    name: Required[Annotated[str, Meta(min_length=1, max_length=256)]]
    description: str | None
    parameters: Schema | None
    strict: bool | None
    defer_loading: bool | None  # vLLM's, for the chat template


class Tool(TypedDict, total=False):
    type: Literal["function"]
    function: Required[Function]
    defer_loading: bool | None


class AllowedTools(TypedDict):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ChosenTools(TypedDict, total=False):
    type: Literal["function", "allowed_tools"]
    function: Function
    allowed_tools: AllowedTools


ToolChoice = Literal["auto", "none", "required"] | ChosenTools


@dataclass(frozen=True)
class ToolUse:
    functions: list[Function] = field(default_factory=list)  # that may be called
    required: bool = False
    parallel: bool = True

    @property
    def strict(self) -> bool:
        return any(function.get("strict") for function in self.functions)


def choose_tools(
    tools: list[Tool] | None, choice: ToolChoice | None, parallel: bool | None
) -> ToolUse:
    tools, choice, parallel = tools or [], choice or "auto", parallel is not False
    offered = {tool["function"]["name"]: tool["function"] for tool in tools}
    if len(offered) < len(tools):
        ((name, count),) = Counter(tool["function"]["name"] for tool in tools).most_common(1)
        raise InvalidValue(f"{count} tools are named {name!r}. Give each its own name.", "tools")

    match choice:
        case "none":
            return ToolUse()
        case "auto" | "required":
            names, required = list(offered), choice == "required"
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}:
            names, required = [tool["function"]["name"] for tool in allowed], mode == "required"
        case {"function": {"name": name}} if choice.get("type") != "allowed_tools":
            names, required, parallel = [name], True, False
        case _:
            missing = choice.get("type", "function")
            raise InvalidValue(f"tool_choice needs the field {missing}.", "tool_choice")

    if unknown := [name for name in names if name not in offered]:
        raise InvalidValue(
            f"tool_choice names {unknown[0]!r}, which is not among the tools. Add it to tools.",
            "tool_choice",
        )
    if required and not names:
        raise InvalidValue("tool_choice requires a call, but there is no tool.", "tool_choice")
    return ToolUse([offered[name] for name in dict.fromkeys(names)], required, parallel)
