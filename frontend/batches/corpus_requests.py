"""Asks one question of every image, video and page, as the lines of a temporary batch file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..apis.api import Api
from ..apis.routes import EMBEDDINGS_PATH
from ..async_engine import AsyncEngine
from ..errors import RequestError
from .answerer import Answerer
from .corpus import Corpus, Input
from .lines import Request


@dataclass(frozen=True)
class Question:
    prompt: str
    system: str | None
    fields: dict[str, Any]  # of each request's body
    embeds: bool = False


def lines_for(each: Input, question: Question) -> Iterator[bytes]:
    """A result's id is a digest of its line, so stored results depend on this never changing.

    The file's own digest is in it, so that a changed file is never taken for an answered one.
    """
    system = [{"role": "system", "content": question.system}] if question.system else []
    for page in each.pages:
        part = {"type": each.kind, "path": each.custom_id(None), "pages": page, "uuid": each.digest}
        user = {"role": "user", "content": [part, {"type": "text", "text": question.prompt}]}
        body = {"messages": [*system, user], **question.fields}
        line = {"custom_id": each.custom_id(page), "body": body}
        line |= {"url": EMBEDDINGS_PATH} if question.embeds else {}
        yield msgspec.json.encode(line, order="sorted") + b"\n"


class CorpusAnswerer(Answerer):
    def __init__(self, engine: AsyncEngine, api: Api, checkpoint: str, corpus: Corpus) -> None:
        super().__init__(engine, api, checkpoint, background=False)
        self._inputs = {each.custom_id(None): each for each in corpus}

    async def _ask(self, request: Request, request_id: str) -> dict[str, Any]:
        (part,) = request.media_parts()
        each = self._inputs[part["path"]]
        if each.refusal:
            raise each.refusal.detached()
        part["path"] = Path.cwd() / each.path  # a name need not be UTF-8, as JSON must
        try:
            return await super()._ask(request, request_id)
        except RequestError as error:  # the user wrote no messages to be pointed at
            raise type(error)(error.message.removeprefix(f"{error.param}: ")) from None
