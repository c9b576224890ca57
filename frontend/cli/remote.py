"""A running server, behind the two methods of Engine that the terminal chat calls."""

import json
import re
from collections.abc import Generator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import msgspec

from ...engine.errors import VergenceError
from ..outputs import Delta, Tokenization, Usage
from ..params.sampling import SamplingParams
from ..requests.offline_batch import Messages
from .terminal import printable

SILENCE_S = 300  # a stream that pauses has a comment every two seconds, but images may queue first
MAX_ERROR_BYTES = 1 << 16


class RemoteError(VergenceError):
    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(printable(message))
        self.code = code


class RemoteEngine:
    def __init__(self, url: str, key: str | None, model: str | None) -> None:
        """Tries the address, the key and the model's name at once."""
        if not re.match("https?://.", url):
            raise RemoteError(f"--url must be like http://127.0.0.1:8000, not {url!r}.")
        if key and not key.isprintable():
            raise RemoteError("The API key holds a line break or the like. Copy it again.")
        self._url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._key, self._model = key, model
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
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if error := chunk.get("error"):
                    raise RemoteError(error["message"], error["code"])
                if usage := chunk.get("usage"):
                    counts = msgspec.convert(usage | usage["prompt_tokens_details"], Usage)
                    yield Delta(finish_reason=finish_reason, usage=counts)
                    return
                (choice,) = chunk["choices"]
                piece, finish_reason = choice["delta"], choice["finish_reason"]
                if "role" not in piece:  # that one comes before the first token
                    yield Delta(text=piece["content"], reasoning=piece.get("reasoning_content", ""))
        raise RemoteError(f"The connection to {self._url} was lost before the answer's end.")

    @contextmanager
    def _post(self, path: str, **body: Any) -> Generator[HTTPResponse]:
        try:
            data = json.dumps({"model": self._model, **body}).encode()
            request = Request(self._url + path, data, {"content-type": "application/json"})
            if self._key:  # a header is Latin-1, and the server compares its bytes with UTF-8
                bearer = f"Bearer {self._key}".encode().decode("latin-1")
                request.add_unredirected_header("authorization", bearer)
            with urlopen(request, timeout=SILENCE_S) as response:
                yield response
        except HTTPError as error:
            with error:
                raise _refusal(error) from None
        except (OSError, HTTPException, ValueError, LookupError) as error:
            raise RemoteError(
                f"Cannot talk to {self._url}: {getattr(error, 'reason', error)}. "
                "Check that `vergence serve` runs there."
            ) from None


def _refusal(response: HTTPError) -> RemoteError:
    if response.code == 401:
        return RemoteError("The API key is missing or wrong. Give --api-key or VERGENCE_API_KEY.")
    try:
        error = json.loads(response.read(MAX_ERROR_BYTES))["error"]
        return RemoteError(error["message"], error["code"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):  # as from a proxy
        return RemoteError(f"{response.url} answered {response.code} {response.reason}.")
