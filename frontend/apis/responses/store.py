"""Recent responses, in memory, for `previous_response_id` and for references to their items."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import msgspec

from ...errors import NotFound
from .schema import FunctionCallItem, Response

BYTES_PER_VALUE = 100  # that Python adds to each of a JSON text's


@dataclass(slots=True)
class _Entry:
    """A turn holds only its own items, so that a long conversation has each screenshot once."""

    items: list[Any]
    previous_id: str | None
    response: Response | None = None  # once it has finished
    size: int = 0


class ResponseStore:
    """Holds about `capacity` bytes, and forgets what was least recently used."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()

    def begin(self, response: Response, items: list[Any]) -> None:
        """Takes the input as soon as its request runs, so that it counts against the capacity."""
        entry = self._entries[response.id] = _Entry(items, response.previous_response_id)
        self._charge(response.id, entry, items)

    def finish(self, response: Response) -> None:
        if entry := self._entries.get(response.id):
            entry.response = response
            self._charge(response.id, entry, response)

    def discard(self, response_id: str) -> None:
        if entry := self._entries.pop(response_id, None):
            self.used -= entry.size

    def response(self, response_id: str, param: str | None = None) -> Response:
        if not ((entry := self._entries.get(response_id)) and entry.response):
            raise _not_found(f"The response {response_id!r:.100}", param)
        return entry.response

    def conversation(self, response_id: str | None) -> list[Any]:
        """All the items up to and including this response's."""
        turns, param = [], "previous_response_id"
        while response_id:
            if turns and response_id not in self._entries:
                raise _not_found("An earlier response of this conversation", param)
            output = [
                item
                for item in self.response(response_id, param).output
                if not isinstance(item, FunctionCallItem) or item.status == "completed"
            ]
            # The first turn is used last, and so is never dropped before those that need it.
            self._entries.move_to_end(response_id)
            entry = self._entries[response_id]
            turns.append(entry.items + msgspec.to_builtins(output))
            response_id = entry.previous_id
        return [item for turn in reversed(turns) for item in turn]

    def resolve(self, items: list[Any]) -> list[Any]:
        """With each `item_reference` replaced by its item."""
        return [
            self._item(str(item.get("id")), f"input[{index}].id")
            if isinstance(item, dict) and item.get("type") == "item_reference"
            else item
            for index, item in enumerate(items)
        ]

    def _item(self, item_id: str, param: str) -> Any:
        """Its id is KIND_KEY_INDEX, where its response's is resp_KEY."""
        entry = self._entries.get(f"resp_{item_id.partition('_')[2].partition('_')[0]}")
        for item in entry.response.output if entry and entry.response else ():
            if item.id == item_id:
                return msgspec.to_builtins(item)
        raise _not_found(f"The item {item_id!r:.100}", param)

    def _charge(self, response_id: str, entry: _Entry, content: object) -> None:
        text = msgspec.json.encode(content)
        size = len(text) + BYTES_PER_VALUE * (text.count(b",") + 1)
        entry.size, self.used = entry.size + size, self.used + size
        if entry.size > self.capacity:
            self.discard(response_id)
        while self.used > self.capacity:
            self.discard(next(iter(self._entries)))


def _not_found(what: str, param: str | None) -> NotFound:
    return NotFound(
        f"{what} is unknown, unfinished, or no longer stored: this server keeps only recent ones, "
        "up to --response-store-gb, and none from a batch or from before it started. "
        "Send the whole conversation as input.",
        param,
    )
