"""One server under test, and which optional request fields it accepts."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ...engine.errors import VergenceError
from ..client import STREAMED, Client, Failure, Json
from ..workloads import Inputs, image_warm_up, text_warm_up

# The consequence, for the report's notes, if a server refuses the field.
OPTIONAL_FIELDS = {
    "ignore_eos": "answers end when the model ends them",
    "stream_options": "tokens may go uncounted",
    "mm_processor_kwargs": "images get the server's own tiling",
}
REFUSALS = ("HTTP 400", "HTTP 422")
HINTS = {
    "HTTP 401": "Give its key with --api-key.",
    "HTTP 404": "Check --url and --model.",
    "HTTP 400": "--extra-body sets fields, and removes those that it sets to null.",
}


def base_url(url: str) -> str:
    """A bare host gets /v1. Any other path is taken as OpenAI's client takes it."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        parts = valid = None
    if not parts or not valid or parts.query or parts.fragment:
        raise VergenceError(f"{url!r} is not a server's URL. Write one like http://127.0.0.1:8000.")
    if parts.username or parts.password:
        raise VergenceError("A URL goes into the report, so give the key with --api-key instead.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


@dataclass
class Target:
    label: str
    client: Client
    model: str | None
    extra_body: Json
    refused: dict[str, Failure] = field(default_factory=dict)
    image_failure: Failure | None = None

    def adapt(self, body: Json) -> Json:
        body = body | STREAMED | {"model": self.model} | self.extra_body
        return {
            name: value
            for name, value in body.items()
            if value is not None and name not in self.refused
        }

    async def prepare(self, with_images: bool) -> None:
        """Finds the model and the accepted fields, and warms the server up."""
        self.model = self.model or await self._first_model()
        inputs = Inputs.new()
        text, *others = text_warm_up(inputs)
        if failure := await self._probe(text):
            problem = f"{self.label} failed a plain request ({failure.kind}): {failure.message}"
            raise VergenceError(f"{problem}\n{HINTS.get(failure.kind, '')}".rstrip())
        await self.client.ask_at_once([self.adapt(body) for body in others])
        if with_images:
            self.image_failure = await self._probe(image_warm_up(inputs))

    async def _first_model(self) -> str:
        try:
            models = await self.client.models()
        except VergenceError as error:
            raise VergenceError(
                f"{error}\nCheck --url and --api-key, or name the model with --model."
            ) from None
        if not models or not isinstance(name := models[0].get("id"), str):
            raise VergenceError(f"{self.label} lists no model. Name one with --model.")
        return name

    async def _probe(self, body: Json) -> Failure | None:
        """If the body is refused, retries with no optional field, and then with each alone."""
        body = self.adapt(body)
        failure = (await self.client.ask(body)).failure
        optional = [name for name in OPTIONAL_FIELDS if name in body]
        if not failure or failure.kind not in REFUSALS:
            return failure
        bare = {name: value for name, value in body.items() if name not in optional}
        if failure := (await self.client.ask(bare)).failure:
            return failure
        for name in optional:
            failure = (await self.client.ask(bare | {name: body[name]})).failure
            if failure and failure.kind in REFUSALS:
                self.refused[name] = failure
        return None
