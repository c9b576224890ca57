"""A prompt's media from its decoding until its answers end."""

from collections.abc import Awaitable, Callable

from ...engine.protocol import EncoderItem
from .budget import Reservation

Decoding = Callable[[], Awaitable[tuple[list[EncoderItem], Reservation]]]


class DecodedMedia:
    """Pixels are needed only to prefill, which a restart or a preemption makes happen again.

    In between it keeps the files, which are usually ten times smaller, or else the pixels.
    """

    def __init__(
        self,
        items: list[EncoderItem],
        pixels: Reservation,
        kept: Reservation,
        decode: Decoding,
        text_layer: str = "",
    ) -> None:
        self.text_layer = text_layer  # of the pages that came from PDFs
        self.items = items  # unique by digest; empty while the pixels are dropped
        self._pixels = pixels
        self._kept = kept
        self._decode: Decoding | None = decode  # holds what is kept

    def drop_pixels(self) -> None:
        self.items = []
        self._pixels.release()

    async def restore_pixels(self) -> None:
        assert self._decode
        self.items, self._pixels = await self._decode()

    def release(self) -> None:
        """Returns everything to the budgets. Safe to call again."""
        self.drop_pixels()
        self._decode = None
        self._kept.release()
