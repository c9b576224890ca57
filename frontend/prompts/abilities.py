"""What a chat template can render, found out at start-up by rendering probe conversations.

Given what it does not expect, a template may raise, print a repr, or silently leave it out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .message_reader import ROLES

PROBE = "A probe"

Turn = dict[str, Any]
Render = Callable[[list[Turn], dict[str, Any]], str]


@dataclass(frozen=True, kw_only=True)
class Abilities:
    strings: bool  # as a message's content
    parts: bool
    media: frozenset[tuple[str, str]]  # the roles and kinds of part that get a placeholder
    breaks_line_after_image: bool
    first_system: bool
    later_system: bool
    default_system: str  # the system prompt that it writes when there is none
    tools: bool
    tool_calls: bool
    tool_results: bool
    written_call: str = ""  # a conversation with a tool call, as it is rendered
    any_role: bool = False  # whether it writes a role as it is given


def probe(render: Render, placeholders: Mapping[str, str]) -> Abilities:
    """`placeholders` is by kind of media. Raises ValueError if not even a question renders."""
    errors: list[str] = []

    def attempt(*turns: Turn, **variables: Any) -> str:
        try:
            return render(list(turns), variables)
        except Exception as error:  # a template is a program, and may raise anything
            errors.append(str(error) or type(error).__name__)
            return ""

    def takes(content: Any) -> bool:
        text = attempt({"role": "user", "content": content})
        return PROBE in text and repr(PROBE) not in text

    strings, parts = takes(PROBE), takes([{"type": "text", "text": PROBE}])
    if not strings and not parts:
        raise ValueError(errors[0] if errors else "it leaves out the text")

    def turn(role: str, text: str = "Hello", **fields: Any) -> Turn:
        content = text if strings else [{"type": "text", "text": text}]
        return {"role": role, "content": content, **fields}

    def call(argument: str) -> Turn:
        function = {"name": "look", "arguments": {"at": argument}}
        calls = [{"id": "call00001", "type": "function", "function": function}]
        return turn("assistant", "", tool_calls=calls)

    def result(role: str) -> str:
        return attempt(question, call("it"), turn(role, PROBE, tool_call_id="call00001"))

    def with_media(role: str, kind: str) -> str:
        before = {"assistant": [question], "tool": [question, call("it")]}.get(role, [])
        probed = {"role": role, "content": [{"type": kind}, {"type": "text", "text": PROBE}]}
        return attempt(*before, probed, *[question] * (role == "system"))

    question = turn("user")
    parameters = {"type": "object", "properties": {}}
    function = {"name": "look", "description": PROBE, "parameters": parameters}
    written_call = attempt(question, call(PROBE))
    tool_calls = PROBE in written_call
    # A template that treats "tool" like any made-up role does not really support it.
    knows_role = result("tool").lower() != result("stranger").lower().replace("stranger", "tool")
    with_system = attempt(turn("system", PROBE), question)
    return Abilities(
        strings=strings,
        parts=parts,
        media=frozenset(
            (role, kind)
            for role in set(ROLES.values())
            for kind, placeholder in placeholders.items()
            if parts and placeholder and placeholder in with_media(role, kind)
        ),
        breaks_line_after_image=f"\n{PROBE}" in with_media("user", "image"),
        first_system=PROBE in with_system,
        later_system=PROBE in attempt(question, turn("assistant"), turn("system", PROBE), question),
        default_system=_in_place_of_probe(with_system, attempt(question)),
        tools=PROBE in attempt(question, tools=[{"type": "function", "function": function}]),
        tool_calls=tool_calls,
        tool_results=PROBE in result("tool") and (tool_calls or knows_role),
        written_call=written_call,
        any_role="stranger\n" in result("stranger"),
    )


def _in_place_of_probe(probed: str, text: str) -> str:
    before, found, after = probed.partition(PROBE)
    if found and text.startswith(before) and text[len(before) :].endswith(after):
        return text[len(before) :].removesuffix(after)
    return ""
