"""`vergence bench page`: seconds to read a page, with and without its text layer."""

import secrets
from dataclasses import dataclass

import uvloop
from rich.console import Console
from rich.table import Table

from ...engine.errors import VergenceError
from ..client import STREAMED, Client, Json, Reply
from ..pages import PROMPT, PdfPage
from ..photos import user_turn
from ..server import LocalServer
from ..workloads import Inputs, image_warm_up
from .compare import REQUEST_TIMEOUT_S, RunBaseline

FIELDS = {"temperature": 0, "max_tokens": 4096, "repetition_detection": True}
PDF, IMAGE, WRONG, BASELINE = "PDF", "Image alone", "Wrong text layer", "transformers"


@dataclass
class Times:
    total_s: float = 0.0
    decode_s: float = 0.0  # after the first token


def run(model: str, pages: list[PdfPage], with_baseline: bool, serve_flags: list[str]) -> bool:
    """Prints the table. Raises if the text layer changes an answer."""
    with LocalServer(model, *serve_flags) as server:
        baseline = None
        if with_baseline:
            from .baseline import Baseline  # imports torch

            baseline = Baseline(model).run
        times, tokens = uvloop.run(_measure(server, pages, baseline))
    title = f"The mean of {len(pages)} page(s), of {tokens / len(pages):.0f} tokens"
    table = Table("", "Seconds", "Of them decoding", "Decoding speed", title=title)
    for name, each in times.items():
        decode = [f"{each.decode_s / len(pages):.2f}"] if each.decode_s else []
        speed = [f"{times[IMAGE].decode_s / each.decode_s:.2f}x"] if each.decode_s else []
        table.add_row(name, f"{each.total_s / len(pages):.2f}", *decode, *speed)
    Console().print(table)
    return True


def _variants(page: PdfPage) -> dict[str, Json]:
    image = {"messages": user_turn(page.png(), PROMPT)}
    # The right words in the wrong order give the most drafts that fail.
    backwards = " ".join(reversed(page.text_layer.split()))
    return {
        PDF: {"messages": page.messages(PROMPT)},
        IMAGE: image,
        WRONG: image | {"prediction": backwards},
    }


async def _measure(
    server: LocalServer, pages: list[PdfPage], baseline: RunBaseline | None
) -> tuple[dict[str, Times], int]:
    times = {name: Times() for name in [PDF, IMAGE, WRONG] + [BASELINE] * bool(baseline)}
    tokens, warm_up = 0, [image_warm_up(Inputs.new())]
    async with Client(server.base_url, REQUEST_TIMEOUT_S) as client:
        await client.time_in_full(warm_up)
        if baseline:
            baseline(warm_up)
        for page in pages:
            bodies = _variants(page)
            replies = [
                await _read(client, page, body, times[name]) for name, body in bodies.items()
            ]
            if len({reply.text for reply in replies}) > 1:
                raise VergenceError(f"A text layer changed the answer for {page.name}.")
            usage = replies[0].usage
            tokens += usage.completion_tokens or 0
            if baseline:
                seconds, count = baseline([bodies[IMAGE] | {"max_tokens": usage.completion_tokens}])
                if count != usage.prompt_tokens:
                    raise VergenceError(
                        f"Unequal work for {page.name}: {usage.prompt_tokens} prompt tokens, "
                        f"against the baseline's {count}."
                    )
                times[BASELINE].total_s += seconds
    return times, tokens


async def _read(client: Client, page: PdfPage, body: Json, times: Times) -> Reply:
    reply = await client.ask(body | FIELDS | STREAMED | {"cache_salt": secrets.token_hex(8)})
    if reply.failure:
        raise VergenceError(f"{page.name} failed: {reply.failure.message}")
    times.total_s += reply.ended_at - reply.sent_at
    times.decode_s += reply.ended_at - reply.first_token_at
    return reply
