"""Measures what one frontend can carry for 1, 2 and 8 replicas whose workers compute nothing.

The frontend is one thread, so its limit is the work divided by its own CPU time. That holds on any
host with cores to spare, while the measured rate also counts the cores, decoders and client here.
"""

import asyncio
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

import psutil
import uvloop
from rich.console import Console
from rich.table import Table

from ..client import Client, Json, Reply
from ..photos import new_photo, user_turn
from ..server import LocalServer
from ..workloads import PHOTO_SIZE, Inputs, greedy
from .idle_server import idle_server

REPLICAS = 1, 2, 8
STREAMS, IMAGE_CLIENTS = 256, 16
STEP_S = 0.015  # a GPU's pace, at which nearly every token is a chunk
ROUNDS = 3
REQUEST_TIMEOUT_S = 120.0


class Row(NamedTuple):
    bodies: Callable[[Inputs], list[Json]]
    clients: int
    units: Callable[[Reply], int] = lambda _: 1


def _texts(count: int, tokens: int) -> Callable[[Inputs], list[Json]]:
    return lambda inputs: [greedy(user_turn(inputs.tag(n)), tokens) for n in range(count)]


def _photos(count: int, distinct: int) -> Callable[[Inputs], list[Json]]:
    def bodies(inputs: Inputs) -> list[Json]:
        photos = [new_photo(inputs.seed(n), PHOTO_SIZE) for n in range(distinct)]
        return [greedy(user_turn(photos[n % distinct], "What?"), 1, 1024) for n in range(count)]

    return bodies


ROWS = {
    "Chunks of long streams": Row(_texts(STREAMS, 128), STREAMS, lambda x: len(x.output_times)),
    "Streams of one token": Row(_texts(1024, 1), STREAMS),
    "New photos": Row(_photos(64, 64), IMAGE_CLIENTS),
    "Repeated photos": Row(_photos(512, 2), IMAGE_CLIENTS),
}


def run() -> None:
    table = Table("A second", *(f"-dp {n}" for n in REPLICAS), title=f"Median of {ROUNDS}")
    table.caption = "Measured on this host / the frontend's limit, from its CPU time"
    for name, *cells in zip(ROWS, *(list(_column(n)) for n in REPLICAS), strict=True):
        table.add_row(name, *cells)
    Console().print(table)


def _column(replicas: int) -> Iterator[str]:
    with idle_server(STREAMS, STEP_S, replicas) as server:
        for row in ROWS.values():
            rounds = [uvloop.run(_rates(server, row)) for _ in range(ROUNDS)]
            yield " / ".join(f"{median(each):,.0f}" for each in zip(*rounds, strict=True))


async def _rates(server: LocalServer, row: Row) -> tuple[float, float]:
    bodies, frontend = iter(row.bodies(Inputs.new())), psutil.Process(server.process.pid)
    clock, done = asyncio.get_running_loop().time, list[int]()

    async def send(client: Client) -> None:
        for body in bodies:
            _, (reply,) = await client.time_in_full([body])
            done.append(row.units(reply))

    async with Client(server.base_url, REQUEST_TIMEOUT_S) as client:
        began, cpu_s = clock(), sum(frontend.cpu_times()[:2])
        await asyncio.gather(*(send(client) for _ in range(row.clients)))
        return sum(done) / (clock() - began), sum(done) / (sum(frontend.cpu_times()[:2]) - cpu_s)
