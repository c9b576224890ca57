"""Downloads images and videos over HTTP."""

import asyncio
import socket
import urllib.request
from collections.abc import Generator
from contextlib import contextmanager, suppress

import aiohttp
from yarl import URL

from ...engine.fair_queue import FairQueue
from ..errors import ImageFetchFailed, ServerOverloaded
from ..threads import Threads
from . import limits
from .addresses import HostGuard
from .budget import DownloadAllowance
from .limits import FETCH_TIMEOUT_S, MAX_REDIRECTS, Kind
from .resolver import Resolver
from .sources import MAX_LOCATION_LENGTH, check_length
from .urls import parse_url

REDIRECTS = (301, 302, 303, 307, 308)
# Some image hosts refuse a library's default User-Agent.
HEADERS = {"User-Agent": "Vergence", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}


class Fetcher:
    def __init__(self, guard: HostGuard, timeout_s: float = FETCH_TIMEOUT_S) -> None:
        self._guard = guard
        self._timeout_s = timeout_s
        self._connections = FairQueue(limits.MAX_CONNECTIONS, limits.SPARE_CONNECTIONS)
        lookups = Threads("lookups", limits.MAX_LOOKUPS, limits.SPARE_LOOKUPS)
        self._resolver = Resolver(lookups, guard)
        self._direct = _session(self._resolver)
        self._proxied = _session(Resolver(lookups, guard=None))  # the proxy itself may be private
        # Not aiohttp's trust_env, which would also send out the passwords in ~/.netrc.
        self._proxies = urllib.request.getproxies_environment()

    async def close(self) -> None:
        await self._direct.close()
        await self._proxied.close()
        await self._resolver.close()

    async def fetch(self, url: str, allowance: DownloadAllowance, kind: Kind = "image") -> bytes:
        """Returns the body. Each chunk is charged to `allowance` before it is kept."""
        try:
            # By prompt, so that the one which may exceed the fetch budget can always connect.
            connection = await self._connections.acquire(
                limits.MAX_QUEUE_WAIT_S, owner=allowance.holder
            )
        except TimeoutError:
            raise ServerOverloaded(
                "Other requests hold all the connections for fetching. Try again later."
            ) from None
        try:
            return await self._fetch(url, allowance, kind)
        finally:
            connection.release()

    async def _fetch(self, url: str, allowance: DownloadAllowance, kind: Kind) -> bytes:
        try:
            if len(url) > MAX_LOCATION_LENGTH:
                raise ValueError(f"the URL is longer than {MAX_LOCATION_LENGTH} characters")
            async with asyncio.timeout(self._timeout_s) as deadline:
                async with await self._follow(parse_url(url.strip())) as response:
                    return await _read_body(response, allowance, kind, deadline)
        except TimeoutError:
            reason = f"it did not finish within {self._timeout_s:g} s"
        except (aiohttp.ClientHttpProxyError, aiohttp.ClientProxyConnectionError):
            reason = "the server's proxy did not connect to it"  # the error may quote its password
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The message may quote a host name that is not valid Unicode.
            reason = str(error).encode(errors="replace").decode().rstrip(".") or repr(error)
        raise ImageFetchFailed(
            f"Cannot fetch {url[:200]!r}: {reason:.300}. Check the URL, or send a data URL."
        )

    async def _follow(self, url: URL) -> aiohttp.ClientResponse:
        for _ in range(MAX_REDIRECTS + 1):
            response = await self._get(url)
            if response.status == 200:
                return response
            response.release()
            if response.status not in REDIRECTS or "Location" not in response.headers:
                raise ValueError(f"the host answered {response.status} {response.reason}")
            url = _redirected(url, response.headers["Location"])
        raise ValueError(f"it redirects more than {MAX_REDIRECTS} times")

    async def _get(self, url: URL) -> aiohttp.ClientResponse:
        host = url.raw_host
        if url.scheme not in ("http", "https") or not host:
            raise ValueError(f"{str(url)!r:.100} is not an http or https URL with a host")
        self._guard.check_host(host)
        proxy = self._proxies.get(url.scheme)
        if not proxy or urllib.request.proxy_bypass_environment(host, self._proxies):  # pyright: ignore[reportAttributeAccessIssue]
            return await self._direct.get(url, allow_redirects=False)
        with suppress(socket.gaierror):  # behind a proxy, external names may not resolve here
            await self._resolver.resolve(host)
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        return await self._proxied.get(url, allow_redirects=False, proxy=proxy)


def _redirected(url: URL, location: str) -> URL:
    target = URL(location, encoded=True)
    if target.raw_path:  # URL.join keeps the escapes of a base only if it ends in a slash
        url = url.with_path(url.raw_path.rpartition("/")[0] + "/", encoded=True)
    return parse_url(str(url.join(target)))


def _session(resolver: Resolver) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=resolver, limit=0),  # Fetcher limits them
        cookie_jar=aiohttp.DummyCookieJar(),  # cookies must not leak between clients
        headers=HEADERS,
    )


async def _read_body(
    response: aiohttp.ClientResponse,
    allowance: DownloadAllowance,
    kind: Kind,
    deadline: asyncio.Timeout,
) -> bytes:
    check_length(response.content_length or 0, kind)
    body = bytearray()
    async for chunk in response.content.iter_any():
        check_length(len(body) + len(chunk), kind)
        with _paused(deadline):  # our own wait is not the host's fault
            await allowance.take(len(chunk))
        body += chunk
    return bytes(body)


@contextmanager
def _paused(deadline: asyncio.Timeout) -> Generator[None]:
    now = asyncio.get_running_loop().time
    left_s = (deadline.when() or 0) - now()
    if left_s <= 0:
        raise TimeoutError
    deadline.reschedule(None)
    yield
    deadline.reschedule(now() + left_s)
