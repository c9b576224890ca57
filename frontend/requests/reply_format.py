"""Decides, from a request and its prompt, how its output is parsed."""

from dataclasses import replace

from ..params.sampling import SamplingParams
from ..params.tool_choice import ToolUse
from ..prompts import Prompt, PromptFormat
from ..text.loops import LoopRule
from ..text.reasoning import Reasoning
from ..text.reply import ReplyFormat


def reply_format(
    model: PromptFormat, params: SamplingParams, tools: ToolUse, prompt: Prompt, is_chat: bool
) -> ReplyFormat:
    """It is held for as long as the request runs, so it keeps nothing large."""
    hidden = {None: model.control_ids, True: model.tokenizer.special_ids, False: frozenset()}
    raw = ReplyFormat(
        params.stop_strings,
        Reasoning.NEVER,
        tools,
        kept_stops=params.stop_strings if params.include_stop_str_in_output else (),
        keep_stop_token=bool(params.include_stop_str_in_output),
        hidden_ids=hidden[params.skip_special_tokens],
        keep_reasoning=params.include_reasoning is not False,
        return_token_ids=bool(params.return_token_ids),
        loop_rule=LoopRule.read(params.repetition_detection),
    )
    if not is_chat:
        return raw
    # The template's stop words must not cut into a format that the request asked for.
    constrained = params.structure() or tools.required
    stop_strings = params.stop_strings + ([] if constrained else model.stop_strings)
    reasoning = Reasoning.after(prompt.opens_reasoning, model.may_reason)
    named = replace(tools, functions=[{"name": each["name"]} for each in tools.functions])
    calls = model.tool_format.for_tools(tools.functions)
    return replace(
        raw, stop_strings=stop_strings, reasoning=reasoning, tools=named, tool_format=calls
    )
