"""Looks up the hosts of media URLs."""

import socket

from aiohttp.abc import AbstractResolver, ResolveResult

from ..threads import Threads
from .addresses import HostGuard


class Resolver(AbstractResolver):
    """Has its own threads: a stalled lookup cannot be cancelled, and would fill the event loop's.

    The guard checks the same addresses that are then connected to, which defeats DNS rebinding.
    """

    def __init__(self, threads: Threads, guard: HostGuard | None) -> None:
        self._threads = threads
        self._guard = guard

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        results = await self._threads.run(_look_up, host, port, family)
        if self._guard:
            self._guard.check_addresses(host, [result["host"] for result in results])
        return results

    async def close(self) -> None:
        self._threads.close()


def _look_up(host: str, port: int, family: socket.AddressFamily) -> list[ResolveResult]:
    found = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)
    return [
        ResolveResult(
            hostname=host,
            # Unlike address[0], this keeps the interface of a link-local address.
            host=socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0],  # pyright: ignore[reportArgumentType]
            port=port,
            family=address_family,
            proto=protocol,
            flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
        )
        for address_family, _, protocol, _, address in found
    ]
