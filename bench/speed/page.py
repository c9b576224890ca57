"""`vergence bench page`: seconds to read a page, with and without its text layer."""

import secrets
from dataclasses import dataclass

import uvloop
from rich.console import Console
from rich.table import Table

from ...engine.checkpoint import Checkpoint
from ...engine.errors import VergenceError
from ..client import STREAMED, Client, Json, Reply, time_requests
from ..pages import PROMPT, PdfPage
from ..peers import lineup
from ..peers.lineup import NO_PEERS, PeerOptions
from ..peers.panel import Panel, Work
from ..peers.report import peer_table, print_notes
from ..photos import user_turn
from ..processor import describe_host, isa_environment
from ..server import LocalServer
from ..workloads import Inputs, greedy, image_warm_up
from .compare import REQUEST_TIMEOUT_S
from .targets import PAGE_FACTOR, verdict

FIELDS = {"temperature": 0, "max_tokens": 4096, "repetition_detection": True}
PDF, IMAGE, WRONG, BASELINE = "PDF", "Image alone", "Wrong text layer", "transformers"


@dataclass
class Times:
    total_s: float = 0.0
    decode_s: float = 0.0  # after the first token


def run(
    model: str,
    pages: list[PdfPage],
    with_baseline: bool,
    serve_flags: list[str],
    options: PeerOptions = NO_PEERS,
) -> bool:
    """Prints the tables. Raises if the text layer changes an answer."""
    env, serve_flags = isa_environment(options.isa), [*options.serve_flags, *serve_flags]
    warm_up = [image_warm_up(Inputs.new())]
    panel = Panel([], [warm_up])
    if with_baseline or options.places:
        checkpoint = Checkpoint.open(model)
        checkpoint.fetch_weights()
        panel = Panel.prepare(checkpoint, options, with_baseline, [warm_up])
    with LocalServer(model, *serve_flags, env=env) as server, panel.running():
        time_requests(server.base_url, warm_up, REQUEST_TIMEOUT_S)
        times, tokens = _measure(server, pages, panel)
    panel.finish()
    peers = {  # a mean over fewer pages would not be comparable
        name: sum(timing.seconds for _, timing in results) / len(pages)
        for name, results in panel.results.items()
        if len(results) == len(pages)
    }
    if with_baseline:
        times[BASELINE] = Times(peers[lineup.BASELINE] * len(pages))

    console = Console()
    console.print(_table(times, len(pages), tokens))
    if options.places:
        ours = {name: times[name].total_s / len(pages) for name in (PDF, IMAGE)}
        theirs = {name: dict.fromkeys(ours, seconds) for name, seconds in peers.items()}
        console.print(peer_table(dict.fromkeys(ours, "s"), ours, theirs))
    if with_baseline:
        gain = times[BASELINE].total_s / times[PDF].total_s
        met = verdict(gain >= PAGE_FACTOR)
        console.print(f"From a PDF: {gain:.2f}x the baseline. Target ≥ {PAGE_FACTOR}x, met: {met}")
    print_notes(panel, describe_host(options.isa), serve_flags)
    return True


def _table(times: dict[str, Times], pages: int, tokens: int) -> Table:
    title = f"The mean of {pages} page(s), of {tokens / pages:.0f} tokens"
    table = Table("", "Seconds", "Of them decoding", "Decoding speed", title=title)
    for name, each in times.items():
        decode = [f"{each.decode_s / pages:.2f}"] if each.decode_s else []
        speed = [f"{times[IMAGE].decode_s / each.decode_s:.2f}x"] if each.decode_s else []
        table.add_row(name, f"{each.total_s / pages:.2f}", *decode, *speed)
    return table


def _variants(page: PdfPage) -> dict[str, Json]:
    image = {"messages": user_turn(page.png(), PROMPT)}
    # The right words in the wrong order give the most drafts that fail.
    backwards = " ".join(reversed(page.text_layer.split()))
    return {
        PDF: {"messages": page.messages(PROMPT)},
        IMAGE: image,
        WRONG: image | {"prediction": backwards},
    }


def _measure(
    server: LocalServer, pages: list[PdfPage], panel: Panel
) -> tuple[dict[str, Times], int]:
    times, tokens = {name: Times() for name in (PDF, IMAGE, WRONG)}, 0
    for page in pages:
        bodies = _variants(page)
        replies = [
            uvloop.run(_read(server, page, body, times[name])) for name, body in bodies.items()
        ]
        if len({reply.text for reply in replies}) > 1:
            raise VergenceError(f"A text layer changed the answer for {page.name}.")
        usage = replies[0].usage
        tokens += usage.completion_tokens or 0
        as_many_tokens = greedy(bodies[IMAGE]["messages"], usage.completion_tokens or 0)
        panel.time(Work(page.name, [as_many_tokens], usage.prompt_tokens or 0))
    return times, tokens


async def _read(server: LocalServer, page: PdfPage, body: Json, times: Times) -> Reply:
    async with Client(server.base_url, REQUEST_TIMEOUT_S) as client:
        reply = await client.ask(body | FIELDS | STREAMED | {"cache_salt": secrets.token_hex(8)})
    if reply.failure:
        raise VergenceError(f"{page.name} failed: {reply.failure.message}")
    times.total_s += reply.ended_at - reply.sent_at
    times.decode_s += reply.ended_at - reply.first_token_at
    return reply
