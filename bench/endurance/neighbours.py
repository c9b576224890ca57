"""Requests that cost as much as they can, each in one way, aimed at the soak's own server."""

import asyncio
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from ..client import STREAMED, Client, Json, Reply
from ..photos import new_photo, user_turn
from ..server import HOST
from .image_host import ImageHost

MIB = 1 << 20
LINGER_S = 5.0  # how long a neighbour that does nothing keeps its connections
BRIEF: Json = {"max_tokens": 2, "ignore_eos": True}

Neighbour = Callable[[], Awaitable[list[Reply]]]


class Neighbours:
    """Each returns the replies that must be answers. What the server may refuse returns none."""

    def __init__(
        self, client: Client, port: int, context: int, vocab_size: int, images: ImageHost | None
    ) -> None:
        self._client = client
        self._port = port
        self._context = context
        self._vocab_size = vocab_size
        self._images = images
        self._rng = random.Random(0)
        self.by_name: dict[str, Neighbour] = {
            "a whole logit_bias, 3 prompts, n=128": self._logit_bias,
            "32 streams with top_logprobs=20": self._logprobs,
            "a new schema of 3,000 fields": self._schema,
            "a regex with slow masks, n=64": self._slow_masks,
            "64 stop strings of 1,024 characters": self._stop_strings,
            "a prompt that fills the context": self._long_prompt,
            "32 MiB of text": self._huge_text,
            "two silent uploads of 256 MiB": self._silent_uploads,
            "a 16 MiB header, and 200 half headers": self._headers,
        }
        if images:
            self.by_name["12 images, n=128"] = self._images_for_many
            self.by_name["4 requests of 64 URLs on a slow host"] = self._slow_urls

    def _tag(self) -> str:
        return f"{self._rng.getrandbits(32):x}"

    async def _logit_bias(self) -> list[Reply]:
        bias = dict.fromkeys(range(self._vocab_size), 0.5)
        body = {"prompt": [self._tag() for _ in range(3)], "n": 128, "logit_bias": bias}
        return [await self._client.ask(BRIEF | body)]

    async def _logprobs(self) -> list[Reply]:
        body = BRIEF | STREAMED | {"max_tokens": 64, "logprobs": True, "top_logprobs": 20}
        bodies = [body | {"messages": user_turn(self._tag())} for _ in range(32)]
        return await self._client.ask_at_once(bodies)

    async def _schema(self) -> list[Reply]:
        fields = {f"{self._tag()}_{number}": {"type": "string"} for number in range(3000)}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        body = {"messages": user_turn("Hello"), "max_tokens": 16, "guided_json": schema}
        return [await self._client.ask(body)]

    async def _slow_masks(self) -> list[Reply]:
        body = {"prompt": self._tag(), "guided_regex": "[a-z ]*[aeiou][a-z ]{40}", "n": 64}
        await self._client.ask(body | {"max_tokens": 16})
        return []

    async def _stop_strings(self) -> list[Reply]:
        """The answer is one letter over and over, which begins every one of them."""
        stops = ["a" * 1020 + f"{number:04}" for number in range(64)]
        body = {"prompt": self._tag(), "guided_regex": "a{1500}", "stop": stops, "n": 8}
        return [await self._client.ask(body | {"max_tokens": 256})]

    async def _long_prompt(self) -> list[Reply]:
        tokens = self._rng.choices(range(50, 250), k=self._context - 2)
        return [await self._client.ask(BRIEF | {"prompt": tokens})]

    async def _huge_text(self) -> list[Reply]:
        await self._client.ask(BRIEF | {"messages": user_turn("the word " * (32 * MIB // 9))})
        return []

    async def _silent_uploads(self) -> list[Reply]:
        head = self._head(f"Content-Length: {256 * MIB}\r\n\r\n")
        chunks = [head, *[b" " * MIB] * 255, b" " * (MIB - 1)]
        async with self._having_sent(chunks), self._having_sent(chunks):
            await asyncio.sleep(LINGER_S)
        return []

    async def _headers(self) -> list[Reply]:
        async with AsyncExitStack() as held:
            huge = [self._head("X-Padding: "), *[b"a" * MIB] * 16]
            for chunks in [huge, *[[self._head("X-Half")]] * 200]:
                await held.enter_async_context(self._having_sent(chunks))
            await asyncio.sleep(LINGER_S)
        return []

    async def _images_for_many(self) -> list[Reply]:
        photos = [new_photo(self._rng.getrandbits(40), (640, 480)) for _ in range(12)]
        body = {"messages": user_turn(*photos, "Compare them.", detail="low"), "n": 128}
        return [await self._client.ask(BRIEF | body)]

    async def _slow_urls(self) -> list[Reply]:
        assert self._images
        urls = [[self._images.stalling_url(self._tag()) for _ in range(64)] for _ in range(4)]
        bodies = [BRIEF | {"messages": with_urls(*each)} for each in urls]
        with suppress(TimeoutError):
            await asyncio.wait_for(self._client.ask_at_once(bodies), LINGER_S)
        return []

    def _head(self, rest: str) -> bytes:
        return f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\n{rest}".encode()

    @asynccontextmanager
    async def _having_sent(self, chunks: list[bytes]) -> AsyncGenerator[None]:
        """Keeps a connection open after sending as much of these as the server will take."""
        _, writer = await asyncio.open_connection(HOST, self._port)
        try:
            with suppress(OSError, RuntimeError):  # a timeout, or the server has hung up
                async with asyncio.timeout(LINGER_S):
                    for chunk in chunks:
                        writer.write(chunk)
                        await writer.drain()
            yield
        finally:
            writer.transport.abort()


def with_urls(*urls: str) -> list[Json]:
    images = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": "Describe this."}]}]
