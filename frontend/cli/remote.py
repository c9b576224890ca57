"""The client behind `vergence chat --url`: a running server, used like an `Engine`."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import msgspec

from ...engine.errors import VergenceError
from ..outputs import Delta, Tokenization, Usage
from ..params.sampling import SamplingParams
from ..requests.offline_batch import Messages
from .terminal import printable

# A stream gets a keep-alive comment every two seconds, but its images may queue before it starts.
READ_TIMEOUT_S = 300
# A missing CA file raises OSError, and a SOCKS proxy ImportError, as it needs another package.
HTTP_ERRORS = (httpx2.HTTPError, httpx2.InvalidURL, OSError, ImportError)
MAX_ERROR_BYTES = 1 << 16


class RemoteError(VergenceError):
    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(printable(message))
        self.code = code


class RemoteEngine:
    def __init__(self, url: str, key: str | None, model: str | None) -> None:
        """Sends one request, so that a wrong address, key or model name fails at once."""
        if not re.match("https?://.", url):
            raise RemoteError(f"--url must be like http://127.0.0.1:8000, not {url!r}.")
        if key and not key.isprintable():
            raise RemoteError("The API key holds a line break or the like. Copy it again.")
        self._url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._model = model
        # A proxy that compressed the stream would also buffer it.
        self._headers = {b"content-type": b"application/json", b"accept-encoding": b"identity"}
        if key:  # httpx2 refuses a trailing space, and would quote the key in its error
            self._headers[b"authorization"] = f"Bearer {key}".encode().rstrip()
        self.tokenize([{"role": "user", "content": "Hello"}])

    def tokenize(self, messages: Messages) -> Tokenization:
        with self._post("/tokenize", messages=messages) as response:
            return msgspec.json.decode(response.read(), type=Tokenization)

    def chat(self, messages: Messages, params: SamplingParams) -> Generator[Delta]:
        """Leaving the loop closes the connection, which cancels the request."""
        fields = {"stream": True, "stream_options": {"include_usage": True}}
        fields |= msgspec.structs.asdict(params)
        with self._post("/v1/chat/completions", messages=messages, **fields) as response:
            finish_reason = None
            for chunk in _chunks(response):
                if error := chunk.get("error"):
                    raise RemoteError(error["message"], error["code"])
                if usage := chunk.get("usage"):
                    usage |= usage.get("completion_tokens_details") or {}
                    counts = msgspec.convert(usage | usage["prompt_tokens_details"], Usage)
                    yield Delta(finish_reason=finish_reason, usage=counts)
                    return
                (choice,) = chunk["choices"]
                delta, finish_reason = choice["delta"], choice["finish_reason"]
                if "role" not in delta:  # the role arrives before the first token
                    yield Delta(text=delta["content"], reasoning=delta.get("reasoning_content", ""))
        raise RemoteError(f"The connection to {self._url} was lost before the answer's end.")

    @contextmanager
    def _post(self, path: str, **body: Any) -> Generator[httpx2.Response]:
        try:
            data = json.dumps({"model": self._model, **body}).encode()
            with (
                _client_for(self._url) as client,
                client.stream("POST", path, content=data, headers=self._headers) as response,
            ):
                if not response.is_success:
                    raise _error_in(response)
                yield response
        except (*HTTP_ERRORS, ValueError, LookupError) as error:
            raise RemoteError(
                f"Cannot talk to {self._url}: {str(error).rstrip('.')}. "
                "Check that `vergence serve` runs there."
            ) from None


def _client_for(url: str) -> httpx2.Client:
    """Follows HTTP_PROXY, HTTPS_PROXY and NO_PROXY. Left to itself, httpx2 adds ALL_PROXY."""
    scheme, host, *_ = urlsplit(url)
    proxy = None if proxy_bypass(host) else getproxies().get(scheme)
    transport = httpx2.HTTPTransport(
        proxy=proxy if not proxy or "://" in proxy else f"http://{proxy}",
        verify=scheme == "https",  # loading the CA certificates is slow, and http needs none
    )
    return httpx2.Client(base_url=url, transport=transport, timeout=READ_TIMEOUT_S)


def _chunks(response: httpx2.Response) -> Iterator[dict[str, Any]]:
    """A stream's JSON events, up to its end or to the point where the server dropped it."""
    response.headers["content-type"] = "text/event-stream"  # EventSource reads no other type
    with suppress(httpx2.RemoteProtocolError):
        # Not iter_lines(), which also splits at U+2028, U+2029 and U+0085 inside JSON strings.
        for event in httpx2.EventSource(response, max_event_size=None):
            if event.data.startswith("{"):
                yield json.loads(event.data)


def _error_in(response: httpx2.Response) -> RemoteError:
    status = response.status_code
    if status == 401:
        return RemoteError("The API key is missing or wrong. Give --api-key or VERGENCE_API_KEY.")
    try:
        error = json.loads(next(response.iter_bytes(MAX_ERROR_BYTES), b""))["error"]
        return RemoteError(error["message"], error["code"])
    except (httpx2.HTTPError, ValueError, LookupError, TypeError):  # such as a proxy's HTML page
        return RemoteError(f"{response.url} answered {status} {response.reason_phrase}.")
