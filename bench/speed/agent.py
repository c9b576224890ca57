"""Times an agent's loop, in which every turn adds a screenshot to the conversation."""

from statistics import median
from typing import NamedTuple

import uvloop
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

from ..client import Client, Json
from ..photos import screenshot, user_turn
from ..server import LocalServer
from ..workloads import PHOTO_SIZE, Inputs, greedy
from .targets import verdict

EARLY, LATE, KEPT = 2, 20, 3
ALLOWED_FACTOR = 1.5
ROUNDS = 3
REQUEST_TIMEOUT_S = 600.0
LONGEST_EDGE = 1024  # so that twenty screenshots fit in SmolVLM's context
ANSWER = {"role": "assistant", "content": "I will scroll down."}


class Turn(NamedTuple):
    seconds: float  # to the first token
    prompt_tokens: int
    new_tokens: int
    encoded_items: float


def run(model: str, serve_flags: list[str]) -> bool:
    """Returns whether the late turn is quick enough, and nothing is encoded twice."""
    with LocalServer(model, *serve_flags) as server:
        rounds = [uvloop.run(_conversation(server)) for _ in range(ROUNDS)]
    turns = {
        name: Turn(*map(median, zip(*(each[name] for each in rounds), strict=True)))
        for name in rounds[0]
    }
    columns = "", "First token", "Prompt tokens", "Not cached", "Items encoded"
    table = Table(*columns, title=f"Median of {ROUNDS}")
    for name, (seconds, *counts) in turns.items():
        table.add_row(name, f"{seconds:.2f} s", *(f"{count:.0f}" for count in counts))
    early, early_text, late, late_text, dropped = turns.values()
    # The same number of text tokens differ only in their attention to the longer context.
    attention_s = max(late_text.seconds - early_text.seconds, 0)
    allowed_s = ALLOWED_FACTOR * early.seconds + attention_s
    encodes_once = max(late.encoded_items, dropped.encoded_items) <= early.encoded_items
    Console().print(
        table,
        f"Turn {LATE} may take {allowed_s:.2f} s, of which {attention_s:.2f} s for attention: "
        f"{verdict(late.seconds <= allowed_s)}",
        f"Only the new screenshot is encoded: {verdict(encodes_once)}",
        sep="\n",
    )
    return late.seconds <= allowed_s and encodes_once


async def _conversation(server: LocalServer) -> dict[str, Turn]:
    inputs, history, turns = Inputs.new(), list[Json](), dict[str, Turn]()
    async with Client(server.base_url, REQUEST_TIMEOUT_S) as client:

        async def ask(messages: list[Json]) -> Turn:
            before = await _encoded_items(client, server)
            seconds, (reply,) = await client.time_in_full([greedy(messages, 1, LONGEST_EDGE)])
            tokens, details = reply.usage.prompt_tokens or 0, reply.usage.prompt_tokens_details
            cached = (details and details.cached_tokens) or 0
            encoded = await _encoded_items(client, server) - before
            return Turn(seconds, tokens, tokens - cached, encoded)

        def new_screen(number: int) -> list[Json]:
            return user_turn(screenshot(inputs.seed(number), PHOTO_SIZE), f"Step {number}. Go on.")

        for number in range(1, LATE + 1):
            turn = await ask([*history, *(screen := new_screen(number))])
            if number in (EARLY, LATE):
                turns[f"turn {number}"] = turn
                text = user_turn(inputs.tag(number) + " go" * (turn.new_tokens - 32))
                turns[f"text in its place ({number})"] = await ask([*history, *text])
            history += [*screen, ANSWER]
        recent = history[-2 * (KEPT - 1) :]
        turns[f"only the last {KEPT} kept"] = await ask([*recent, *new_screen(LATE + 1)])
    return turns


async def _encoded_items(client: Client, server: LocalServer) -> float:
    async with client.session.get(f"{server.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    values = {family.name.partition(":")[2]: family.samples for family in families}
    return values["encoder_cache_queries"][0].value - values["encoder_cache_hits"][0].value
