"""What crosses a channel, and how often."""

import weakref

import numpy as np
import pytest

from vergence.engine.ipc.transport import Channel, open_socket
from vergence.engine.protocol import EncoderItem, PromptTokens, Sampling, Shared, Submit
from vergence.frontend.params.resolver import pack_rules


@pytest.fixture
async def relay():
    """Sends a message, and returns it as received, with the bytes that it took."""
    left, middle_in, middle_out, right = sockets = [open_socket() for _ in range(4)]
    for name, near, far in [("first", left, middle_in), ("second", middle_out, right)]:
        near.bind(address := f"inproc://{name}-{id(near)}")
        far.connect(address)
    sender, receiver = Channel(left, None), Channel(right, Submit | None)

    async def relay(message):
        sender.send(message)
        middle_out.send_multipart(frames := middle_in.recv_multipart())
        return await receiver.receive(60), sum(map(len, frames))

    yield relay
    for end in (sender, receiver, *sockets):
        end.close()


async def test_a_shared_value_crosses_once_and_lives_as_long_as_the_sender_s(relay):
    pixels = np.random.default_rng(0).integers(256, size=(1, 99, 99, 3), dtype=np.uint8)
    items, prompt = Shared([EncoderItem(b"d", pixels, 1, 1)]), Shared(PromptTokens([300] * 9999))
    sampling = Sampling(max_tokens=1, token_rules=pack_rules(dict.fromkeys(range(999), -0.5)))
    first, first_size = await relay(Submit(0, prompt, sampling, items))
    second, second_size = await relay(Submit(1, prompt, sampling, items))
    assert second_size < 500 < 60_000 < first_size
    assert (second.prompt, second.items) == (first.prompt, first.items)
    assert np.array_equal(second.items.value[0].pixels, pixels)
    assert second.sampling.token_rules.value.biases.tolist() == [-0.5] * 999

    received = weakref.ref(first.items), weakref.ref(first.prompt)
    del first, second, items
    await relay(None)
    assert [each() is None for each in received] == [True, False]
