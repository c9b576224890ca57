"""Sends requests to an OpenAI-compatible server, and times what comes back."""

import asyncio
import io
import time
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec
import uvloop
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from ..engine.errors import VergenceError

Json = dict[str, Any]

STREAMED: Json = {"stream": True, "stream_options": {"include_usage": True}}
HUNG = "hung"
MAX_MESSAGE_LENGTH = 400
MAX_LINE_BYTES = 1 << 24


class Failure(Struct, frozen=True):
    kind: str  # such as "hung", "connection" or "HTTP 429"
    message: str
    code: str | None = None  # the `code` in the server's error body


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class _Output(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(Struct):
    index: int = 0
    text: str | None = None
    delta: _Output | None = None
    message: _Output | None = None
    logprobs: Any = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class Reply:
    """Updated as the answer streams. A chunk may hold several tokens: only `usage` counts them."""

    sent_at: float = 0.0
    output_times: list[float] = field(default_factory=list)  # of each chunk that showed output
    finished_at: float | None = None  # of the chunk with the finish reason
    ended_at: float = 0.0
    text: str = ""
    choices: int = 1
    usage: Usage = field(default_factory=Usage)
    failure: Failure | None = None

    @property
    def first_token_at(self) -> float:
        """Falls back to the end, since an answer of only special tokens has no output chunk."""
        return self.output_times[0] if self.output_times else self.finished_at or self.ended_at

    def take(self, data: bytes, now: float) -> None:
        """Adds one chunk of a stream, or a whole response."""
        chunk = _decode_chunk(data)
        if chunk.error:
            self.failure = _failure("error event", data)
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            output = choice.delta or choice.message or _Output(choice.text)
            self.text += output.content or ""
            self.choices = max(self.choices, choice.index + 1)
            if choice.logprobs or any(msgspec.structs.astuple(output)):
                self.output_times.append(now)
            if choice.finish_reason:
                self.finished_at = now


class Client:
    """Uses aiohttp for its low overhead. `base_url` is like http://127.0.0.1:8000/v1."""

    def __init__(self, base_url: str, timeout_s: float, api_key: str | None = None) -> None:
        self.base_url = base_url
        self._timeout_s = timeout_s
        self.session = aiohttp.ClientSession(
            # A connection limit would queue requests here, and hide a slow server's own queue.
            # No keep-alive, since llama.cpp closes a connection after a stream without warning.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def models(self) -> list[Json]:
        url = f"{self.base_url}/models"
        try:
            async with asyncio.timeout(min(self._timeout_s, 30)):
                async with self.session.get(url, allow_redirects=False) as response:
                    data = await response.read()
        except (TimeoutError, aiohttp.ClientError) as error:
            raise VergenceError(f"{url} does not answer: {str(error) or 'timed out'}.") from None
        if response.status != 200:
            failure = _failure(f"HTTP {response.status}", data)
            raise VergenceError(f"{url} answered {failure.kind}: {failure.message}")
        try:
            return msgspec.convert(msgspec.json.decode(data)["data"], list[Json])
        except (ValueError, msgspec.DecodeError, LookupError, TypeError):
            raise VergenceError(f"{url} is not a list of models.") from None

    async def send(self, route: str, data: bytes, reply: Reply | None = None) -> Reply:
        """Never raises. Any error, a timeout included, becomes the reply's `failure`."""
        reply = reply or Reply()
        reply.sent_at = time.perf_counter()
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._exchange(route, data, reply)
        except TimeoutError:
            chunks = len(reply.output_times)
            reply.failure = Failure(HUNG, f"No end in {self._timeout_s:g} s ({chunks} chunks).")
        except aiohttp.ClientError as error:
            reply.failure = Failure("connection", _printable(str(error) or repr(error)))
        except (ValueError, msgspec.DecodeError, HttpProcessingError) as error:
            reply.failure = Failure("malformed", _printable(str(error)))
        reply.ended_at = time.perf_counter()
        if not reply.failure and reply.finished_at is None:
            reply.failure = Failure("cut off", "The answer ended without a finish reason.")
        return reply

    async def ask(self, body: Json, reply: Reply | None = None) -> Reply:
        return await self.send(route_of(body), msgspec.json.encode(body), reply)

    async def ask_at_once(self, bodies: list[Json]) -> list[Reply]:
        encoded = [(route_of(body), msgspec.json.encode(body)) for body in bodies]
        return await asyncio.gather(*(self.send(*each) for each in encoded))

    async def time_in_full(self, bodies: list[Json]) -> tuple[float, list[Reply]]:
        """Times concurrent requests, to their last token. Raises unless each reaches max_tokens."""
        replies = await self.ask_at_once([body | STREAMED for body in bodies])
        for body, reply in zip(bodies, replies, strict=True):
            if reply.failure or reply.usage.completion_tokens != body["max_tokens"]:
                raise VergenceError(f"A request fell short: {reply.failure or reply.usage}")
        began = min(reply.sent_at for reply in replies)
        return max(reply.finished_at or began for reply in replies) - began, replies

    async def _exchange(self, route: str, data: bytes, reply: Reply) -> None:
        payload = aiohttp.BytesIOPayload(io.BytesIO(data), content_type="application/json")
        url = self.base_url + route
        async with self.session.post(url, data=payload, allow_redirects=False) as response:
            if response.status != 200:
                reply.failure = _failure(f"HTTP {response.status}", await response.read())
            elif response.content_type != "text/event-stream":
                reply.take(await response.read(), time.perf_counter())
            else:
                await _take_events(response.content, reply)


def time_requests(base_url: str, bodies: list[Json], timeout_s: float) -> tuple[float, list[Reply]]:
    """`Client.time_in_full`, for code that has no event loop."""

    async def send() -> tuple[float, list[Reply]]:
        async with Client(base_url, timeout_s) as client:
            return await client.time_in_full(bodies)

    return uvloop.run(send())


async def _take_events(stream: aiohttp.StreamReader, reply: Reply) -> None:
    """Reads whole blocks, since this process may share its cores with the server."""
    unfinished = b""
    while True:
        block = await stream.readany()
        *lines, unfinished = (unfinished + (block or b"\n")).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                reply.take(line[5:], time.perf_counter())
        if len(unfinished) > MAX_LINE_BYTES:
            raise ValueError(f"A line of the stream has over {MAX_LINE_BYTES} bytes.")
        if not block:
            return


def route_of(body: Json) -> str:
    return "/chat/completions" if "messages" in body else "/completions"


def _failure(kind: str, data: bytes) -> Failure:
    """Reads an error body. Servers differ in its shape, and a proxy's may not be JSON."""
    try:
        content = msgspec.json.decode(data)
    except (ValueError, msgspec.DecodeError):
        content = None
    match content:
        case {"error": {"message": str(message)} as error} | ({"message": str(message)} as error):
            code = error.get("code")
            code = _printable(code) if isinstance(code, str) else None
            return Failure(kind, _printable(message), code)
    return Failure(kind, _printable(data.decode(errors="replace")))


def _printable(text: str) -> str:
    """Shortens a server's message, and replaces control characters so that it is safe to print."""
    return "".join(char if char.isprintable() else " " for char in text[:MAX_MESSAGE_LENGTH])
