"""Measures how much of the decoding speed is kept under a JSON schema."""

import statistics

import uvloop
from rich.console import Console
from rich.table import Table

from ..client import Client, Json
from ..photos import user_turn
from ..server import NO_SPECULATION, LocalServer
from ..workloads import Inputs, greedy

REQUIRED_SHARE = 0.85
CONCURRENCIES = (1, 16)
ROUNDS = 11
ANSWER_TOKENS = 128
REQUEST_TIMEOUT_S = 600.0

_LINE = {
    "item": {"type": "string", "maxLength": 40},
    "quantity": {"type": "integer", "minimum": 1, "maximum": 999},
    "unit": {"enum": ["kg", "box", "piece"]},
    "delivered": {"type": "string", "format": "date"},
    "paid": {"type": "boolean"},
}
# More lines than the answer has room for, so that both kinds of request write as many tokens.
INVOICE = {
    "type": "array",
    "minItems": ANSWER_TOKENS,
    "items": {
        "type": "object",
        "properties": _LINE,
        "required": list(_LINE),
        "additionalProperties": False,
    },
}
FREE: Json = {}
CONSTRAINED: Json = {
    "ignore_eos": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "lines", "schema": INVOICE}},
}


def run(model: str, serve_flags: list[str]) -> bool:
    """Interleaves free and constrained runs. Returns whether REQUIRED_SHARE is always kept."""
    table = Table("Requests", "Free", "Constrained", "Kept", title=f"Tokens/s, median of {ROUNDS}")
    shares = []
    # Speculation would favour whichever kind of answer repeats itself more.
    with LocalServer(model, *NO_SPECULATION, *serve_flags) as server:
        for concurrency in CONCURRENCIES:
            _warm_up, *rounds = (
                [
                    uvloop.run(_tokens_per_s(server, fields, concurrency))
                    for fields in (FREE, CONSTRAINED)
                ]
                for _ in range(1 + ROUNDS)
            )
            free, constrained = map(statistics.median, zip(*rounds, strict=True))
            shares.append(constrained / free)
            table.add_row(
                str(concurrency), f"{free:.1f}", f"{constrained:.1f}", f"{shares[-1]:.0%}"
            )
    passed = min(shares) >= REQUIRED_SHARE
    verdict = "keeps" if passed else "does not keep"
    Console().print(table, f"Constrained decoding {verdict} {REQUIRED_SHARE:.0%} of the speed.")
    return passed


async def _tokens_per_s(server: LocalServer, fields: Json, concurrency: int) -> float:
    inputs = Inputs.new()
    prompts = [f"{inputs.tag(n)}. List an invoice's lines as JSON." for n in range(concurrency)]
    bodies = [greedy(user_turn(prompt), ANSWER_TOKENS) | fields for prompt in prompts]
    async with Client(server.base_url, REQUEST_TIMEOUT_S) as client:
        seconds, _ = await client.time_in_full(bodies)
    return concurrency * ANSWER_TOKENS / seconds
