"""Holds a prompt's pixels only while one of its choices has yet to be prefilled."""

import asyncio
import logging
from collections.abc import Callable

from ...engine.protocol import EncoderItem, Shared
from ..errors import RequestError, internal_error
from ..media.decoded import DecodedMedia

OnRestored = Callable[[RequestError | None], None]

logger = logging.getLogger("vergence")


class PromptPixels:
    def __init__(self, media: DecodedMedia) -> None:
        self.items: Shared[list[EncoderItem]] | None = Shared(media.items)
        self.receiver: object = None  # the core that has `items`, which no other can then get
        self._media = media
        self._is_whole = all(item.has_pixels for item in media.items)
        self._holders: dict[object, OnRestored] = {}
        self._restoring: asyncio.Task[None] | None = None

    def hold(self, holder: object, on_restored: OnRestored) -> None:
        """If `items` is None, decodes them again, and then calls back with the error, if any."""
        self._holders[holder] = on_restored
        if not (self.items or self._restoring):
            self._restoring = asyncio.create_task(self._restore())

    def require_all(self) -> None:
        """The core has missed an item that came without its pixels. The next `hold` gets them."""
        if not self._is_whole:
            self.recall()

    def sent(self, receiver: object) -> None:
        """That core keeps its copy for as long as `items` lives, so this one can go."""
        assert self.items
        self.receiver, self.items.value, self._media.items = receiver, [], []

    def recall(self) -> None:
        """Drops the pixels, so that the next `hold` decodes them all again."""
        self.items, self.receiver, self._is_whole = None, None, True
        self._media.drop_pixels()

    def release(self, holder: object = None) -> None:
        """Drops the pixels unless another holds them. Safe to call again."""
        self._holders.pop(holder, None)
        if self._holders:
            return
        if self._restoring:
            self._restoring.cancel()
        self._restoring = None
        self.recall()

    async def _restore(self) -> None:
        failure = None
        try:
            await self._media.restore_pixels()
            self.items = Shared(self._media.items)
        except RequestError as error:
            failure = error.detached()
        except Exception as error:  # whatever it is, no choice may be left waiting
            logger.exception("Decoding a prompt's media again failed")
            failure = internal_error(error)
        self._restoring = None
        for on_restored in list(self._holders.values()):
            on_restored(failure)
