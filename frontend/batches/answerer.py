"""Submits a batch's lines to the engine: how many at once, and which errors to retry."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from fractions import Fraction
from typing import Any

from ..apis.api import Api
from ..apis.json_limits import MIB
from ..async_engine import AsyncEngine
from ..errors import (
    EngineUnavailable,
    RequestError,
    RequestTimeout,
    ServerOverloaded,
    internal_error,
)
from ..params.options import Options
from .errors import BatchError
from .lines import Request, as_list

MAX_HELD_BYTES = 128 * MIB  # of all open lines together
# An image's size is unknown until it is fetched, so each counts as a large one: 13 megapixels.
IMAGE_ALLOWANCE_BYTES = 40 * MIB
FIRST_RETRY_S, LAST_RETRY_S = 0.05, 5.0
MAX_TIMEOUTS = 3  # a timeout may only mean that interactive requests took every step

logger = logging.getLogger("vergence")


class Answerer:
    """Background lines are untrusted, and leave half of every budget to other requests."""

    def __init__(self, engine: AsyncEngine, api: Api, checkpoint: str, *, background: bool) -> None:
        self.checkpoint = checkpoint
        self._api = api
        self._options = Options(trusted=not background, background=background)
        self._background = background
        config = engine.config
        admitted = max(config.max_queued_requests // (2 if background else 1), 1)
        sequences = engine.limits.step_sequences * config.data_parallel_size
        # A second step's worth is prepared while the first runs.
        self._open_answers = min(2 * sequences, admitted)
        spare_pixel_bytes = int(config.media_memory_gb * 1024 * MIB) // 2
        self._open_images = max(spare_pixel_bytes // IMAGE_ALLOWANCE_BYTES, 1)
        # A CPU takes so long over images that more would only wait, hold memory and time out.
        self._limits_images = background or config.device == "cpu"
        self._retry_for_s = math.inf if background else config.request_timeout  # jobs expire

    def share(self, request: Request) -> Fraction:
        """The fraction of the batch's concurrency limits that a line takes. At 1 it runs alone."""
        shares = [
            Fraction(_answers_in(request), self._open_answers),
            Fraction(request.size, MAX_HELD_BYTES),
        ]
        if self._limits_images:
            shares.append(Fraction(_images_in(request), self._open_images))
        return min(max(shares), Fraction(1))

    async def answer(
        self, request: Request, request_id: str, reread: Callable[[], Awaitable[Request]]
    ) -> dict[str, Any]:
        """Retries transient errors. A RequestError that it raises is the line's final result."""
        timeouts, delay_s, give_up_at = 0, FIRST_RETRY_S, time.monotonic() + self._retry_for_s
        while True:
            try:
                return await self._ask(request, request_id)
            except RequestTimeout:
                if (timeouts := timeouts + 1) == MAX_TIMEOUTS or not self._background:
                    raise
            except (ServerOverloaded, EngineUnavailable) as error:
                if time.monotonic() > give_up_at:
                    raise BatchError(
                        f"A line was refused for {self._retry_for_s:g} s: {error}"
                    ) from None
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, LAST_RETRY_S)
            request = await reread()  # an attempt uses up the body

    async def _ask(self, request: Request, request_id: str) -> dict[str, Any]:
        try:
            return await self._api.answer(
                request.url, request.take_body(), request_id, self._options
            )
        except RequestError:
            raise
        except Exception as error:  # a bug that one line hits must not end the batch
            logger.exception("A line of a batch failed in the frontend")
            raise internal_error(error) from None


def _answers_in(request: Request) -> int:
    choices = request.body.get("n")
    listed = as_list(request.body.get("prompt") or request.body.get("input"))
    prompts = sum(isinstance(prompt, str | list) for prompt in listed)
    return max(choices if isinstance(choices, int) else 1, 1) * max(prompts, 1)


def _images_in(request: Request) -> int:
    return len(as_list(request.body.get("images"))) + sum(1 for _ in request.media_parts())
