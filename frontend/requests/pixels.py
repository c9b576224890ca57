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
            self.items, self._is_whole = None, True
            self._media.drop_pixels()

    def sent(self) -> None:
        """The core keeps its copy for as long as `items` lives, so this one can go."""
        assert self.items
        self.items.value = self._media.items = []

    def release(self, holder: object = None) -> None:
        """Drops the pixels unless another holds them. Safe to call again."""
        self._holders.pop(holder, None)
        if self._holders:
            return
        if self._restoring:
            self._restoring.cancel()
        self.items = self._restoring = None
        self._is_whole = True  # as they will be, if they are restored
        self._media.drop_pixels()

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
