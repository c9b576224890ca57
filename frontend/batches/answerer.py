"""Puts the lines of a batch to the engine: how many at once, and which refusals to outwait."""

import asyncio
import logging
import math
import time
from fractions import Fraction

from ..apis.openai.completions import Completions
from ..apis.openai.responses import Json
from ..async_engine import AsyncEngine
from ..errors import (
    EngineUnavailable,
    RequestError,
    RequestTimeout,
    ServerOverloaded,
    internal_error,
)
from ..http.body import MIB
from .errors import BatchError
from .lines import Request, as_list

MAX_HELD_BYTES = 128 * MIB  # of all open lines together
# An image's size is unknown until it is fetched, so each counts as a large one: 13 megapixels.
IMAGE_ALLOWANCE_BYTES = 40 * MIB
FIRST_RETRY_S, LAST_RETRY_S = 0.05, 5.0
MAX_TIMEOUTS = 3  # one may only mean that interactive requests took every step

logger = logging.getLogger("vergence")


class Answerer:
    """In the background, lines are untrusted and leave half of every budget to other requests."""

    def __init__(
        self, engine: AsyncEngine, model_names: list[str], checkpoint: str, *, background: bool
    ) -> None:
        self.checkpoint = checkpoint
        self._completions = Completions(engine, model_names)
        self._background = background
        config = engine.config
        admitted = max(config.max_queued_requests // (2 if background else 1), 1)
        # A second step's worth is prepared while the first runs.
        self._open_answers = min(2 * engine.limits.step_sequences, admitted)
        spare_pixel_bytes = int(config.media_memory_gb * 1024 * MIB) // 2
        self._open_images = max(spare_pixel_bytes // IMAGE_ALLOWANCE_BYTES, 1)
        self._patience_s = math.inf if background else config.request_timeout  # jobs expire

    def share(self, request: Request) -> Fraction:
        """The part that a line takes of what a batch may hold open; at 1 it runs alone."""
        shares = [
            Fraction(_answers_in(request), self._open_answers),
            Fraction(request.size, MAX_HELD_BYTES),
        ]
        if self._background:
            shares.append(Fraction(_images_in(request), self._open_images))
        return min(max(shares), Fraction(1))

    async def answer(self, request: Request, request_id: str) -> Json:
        """Raises a RequestError only if that is the line's answer, whenever it is asked."""
        timeouts, delay_s, give_up_at = 0, FIRST_RETRY_S, time.monotonic() + self._patience_s
        while True:
            try:
                return await self._ask(request, request_id)
            except RequestTimeout:
                if (timeouts := timeouts + 1) == MAX_TIMEOUTS or not self._background:
                    raise
            except (ServerOverloaded, EngineUnavailable) as error:
                if time.monotonic() > give_up_at:
                    raise BatchError(
                        f"A line was refused for {self._patience_s:g} s: {error}"
                    ) from None
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, LAST_RETRY_S)

    async def _ask(self, request: Request, request_id: str) -> Json:
        background = self._background
        try:
            return await self._completions.answer(
                request.url, request.body, request_id, background=background, trusted=not background
            )
        except RequestError:
            raise
        except Exception as error:  # one line's bad luck must not end the batch
            logger.exception("A line of a batch failed in the frontend")
            raise internal_error(error) from None


def _answers_in(request: Request) -> int:
    choices = request.body.get("n")
    prompts = sum(isinstance(prompt, str | list) for prompt in as_list(request.body.get("prompt")))
    return max(choices if isinstance(choices, int) else 1, 1) * max(prompts, 1)


def _images_in(request: Request) -> int:
    return len(as_list(request.body.get("images"))) + sum(1 for _ in request.media_parts())
