import weakref

from support.fake_worker import item
from vergence.engine.config import EngineConfig
from vergence.engine.core import Core
from vergence.engine.protocol import (
    Cancel,
    Limits,
    MediaSpan,
    PromptTokens,
    Sampling,
    Shared,
    Submit,
)


def test_requests_share_one_copy_of_equal_pixels_until_the_last_ends():
    limits = Limits(max_model_len=64, kv_blocks=4, step_sequences=1, step_tokens=8)
    core, copies = Core(EngineConfig(), limits, print, print), []
    for number in range(5):
        tile = item(0)
        copies.append(weakref.ref(tile.pixels))
        spans = [MediaSpan(tile.digest, 0, 8)]
        core.handle(
            Submit(
                number, Shared(PromptTokens([0] * 9, spans)), Sampling(max_tokens=1), Shared([tile])
            )
        )
    del tile
    for number in range(5):
        assert sum(copy() is not None for copy in copies) == 1
        core.handle(Cancel(number))
    assert all(copy() is None for copy in copies)
