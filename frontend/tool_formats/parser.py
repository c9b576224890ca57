"""Extracts tool calls from streamed text. The result never depends on how the text is chunked."""

import secrets
from collections.abc import Collection

from ..outputs import ToolCall
from ..text.tags import hold_back_partial_tag
from .base import Call, ToolFormat
from .hermes import HERMES

# A preview reads the whole call again, so it waits until that has grown by this share.
PREVIEW_GROWTH = 1 / 128


class ToolCallParser:
    """A call is held back until it is complete, and the whitespace before it is dropped.

    One that is malformed, or that names no tool in `names`, stays content.
    """

    def __init__(self, names: Collection[str], parallel: bool, form: ToolFormat = HERMES) -> None:
        self.call_count = 0
        self._names = names
        self._parallel = parallel and form.separator is not None
        self._form = form
        self._starts = (form.start, *form.other_starts)
        self._held = ""
        self._searched = 0  # where the search for the closing tag resumes; 0 outside a call
        self._open: ToolCall | None = None
        self._previewed = 0  # how much of the call that covers

    @property
    def done(self) -> bool:
        """Whether generation must stop: parallel calls are off, and one call has been made."""
        return self.call_count > 0 and not self._parallel

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are safe to emit."""
        if not self._names:
            return text, []
        self._held += text
        content, calls = "", []
        while not self.done:
            if not self._searched:
                found = [at for tag in self._starts if (at := self._held.find(tag)) >= 0]
                if not found:
                    safe, self._held = min(
                        hold_back_partial_tag(self._held, t) for t in self._starts
                    )
                    return content + safe, calls
                safe = self._held[: min(found)].rstrip()
                content, self._held = content + safe, self._held[len(safe) :]
            if (end := self._find_end()) is None:
                break
            block, self._held, self._searched = self._held[:end], self._held[end:], 0
            if call := self._parse(block):
                calls.append(call)
            else:
                content += block
            self._open, self._previewed = None, 0
        return content, calls

    def open_call(self) -> ToolCall | None:
        """The call that is being held back, once its name is known. It may yet prove malformed."""
        if self._searched and len(self._held) > self._previewed * (1 + PREVIEW_GROWTH):
            self._previewed = len(self._held)
            if (call := self._form.preview(self._held.lstrip())) and call.name in self._names:
                self._open = self._identified(call)
        return self._open

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Flushes what was held back. Models often leave out the last call's closing tag."""
        held, self._held = self._held, ""
        if self.done or (self.call_count and held.isspace()):
            return "", []
        call = self._parse(held) if self._searched else None
        return ("", [call]) if call else (held, [])

    def _find_end(self) -> int | None:
        """The index just past the first closing tag that is not inside a value."""
        end = self._form.end
        while (start := self._held.find(end, self._searched)) >= 0:
            self._searched = start + len(end)
            if not self._form.is_unfinished(self._held[:start]):
                return self._searched
        self._searched = max(self._searched, len(self._held) - len(end) + 1, 1)
        return None

    def _parse(self, block: str) -> ToolCall | None:
        try:
            call = self._form.read(block.strip())
        except (ValueError, RecursionError):
            return None
        if call.name not in self._names:
            return None
        complete = self._identified(call)
        self.call_count += 1
        return complete

    def _identified(self, call: Call) -> ToolCall:
        """It keeps the id of its preview, if it goes on from that."""
        shown = self._open
        if shown and call.name == shown.name and call.arguments.startswith(shown.arguments):
            call_id = shown.id
        else:
            call_id = f"call_{secrets.token_hex(12)}"
        return ToolCall(self.call_count, call_id, call.name, call.arguments)
