from types import SimpleNamespace

import pytest

from vergence.frontend.apis.responses.body import ResponsesRequest
from vergence.frontend.apis.responses.store import ResponseStore
from vergence.frontend.apis.responses.writer import ResponsesWriter
from vergence.frontend.errors import NotFound
from vergence.frontend.outputs import Answer, Usage
from vergence.frontend.params.options import Options

TURN = 100_000


async def respond(store, text, previous=None, fails=False):
    async def collect():
        return [Answer(text="Ok", finish_reason="stop")] * (not fails)

    store.conversation(previous)
    body = ResponsesRequest(input=text, previous_response_id=previous)
    generation = SimpleNamespace(collect=collect, usage=Usage(1, 1, 0, 0), dropped=None)
    return (await ResponsesWriter("m", body, Options(), body.items, store).whole([generation])).id


async def test_a_conversation_in_use_is_held_once_and_outlasts_idle_ones():
    store, last = ResponseStore(12 * TURN), None
    idle = [await respond(store, "x" * TURN) for _ in range(5)]
    for turn in range(10):
        last = await respond(store, str(turn) * TURN, last)
        assert store.used <= store.capacity
    assert [item["content"][0] for item in store.conversation(last)[::2]] == [*"0123456789"]
    with pytest.raises(NotFound, match="--response-store-gb"):
        store.conversation(idle[0])


async def test_what_is_too_large_or_fails_displaces_nothing():
    store = ResponseStore(3 * TURN)
    kept, used = await respond(store, "x" * TURN), store.used
    huge = await respond(store, "x" * 4 * TURN)
    with pytest.raises(ValueError, match="unpack"):
        await respond(store, "x" * TURN, fails=True)
    assert (store.used, len(store.conversation(kept))) == (used, 2)
    with pytest.raises(NotFound):
        store.response(huge)
