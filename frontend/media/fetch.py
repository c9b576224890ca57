"""Downloads images and videos over HTTP."""

import asyncio
import socket
import urllib.request
from contextlib import suppress

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from ..errors import ImageFetchFailed
from .addresses import HostGuard
from .budget import DownloadAllowance
from .limits import FETCH_TIMEOUT_S, MAX_CONNECTIONS, MAX_REDIRECTS, Kind
from .sources import MAX_LOCATION_LENGTH, check_length

REDIRECTS = (301, 302, 303, 307, 308)
# Some image hosts refuse a library's default User-Agent.
HEADERS = {"User-Agent": "Vergence", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}


class GuardedResolver(aiohttp.ThreadedResolver):
    """Checks the same addresses that are then connected to, which defeats DNS rebinding."""

    def __init__(self, guard: HostGuard) -> None:
        super().__init__()
        self._guard = guard

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        self._guard.check_addresses(host, [result["host"] for result in results])
        return results


class Fetcher:
    def __init__(self, guard: HostGuard, timeout_s: float = FETCH_TIMEOUT_S) -> None:
        self._guard = guard
        self._timeout_s = timeout_s
        self._resolver = GuardedResolver(guard)
        self._direct = _session(self._resolver)
        self._proxied = _session(aiohttp.ThreadedResolver())  # the proxy itself may be private
        # Not aiohttp's trust_env, which would also send out the passwords in ~/.netrc.
        self._proxies = urllib.request.getproxies_environment()

    async def close(self) -> None:
        await self._direct.close()
        await self._proxied.close()

    async def fetch(self, url: str, allowance: DownloadAllowance, kind: Kind = "image") -> bytes:
        """Returns the body. Each chunk is charged to `allowance` before it is kept."""
        try:
            if len(url) > MAX_LOCATION_LENGTH:
                raise ValueError(f"the URL is longer than {MAX_LOCATION_LENGTH} characters")
            async with asyncio.timeout(self._timeout_s):
                return await self._follow(URL(url.strip()), allowance, kind)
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

    async def _follow(self, url: URL, allowance: DownloadAllowance, kind: Kind) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with await self._get(url) as response:
                if response.status in REDIRECTS and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                elif response.status == 200:
                    return await _read_body(response, allowance, kind)
                else:
                    raise ValueError(f"the host answered {response.status} {response.reason}")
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


def _session(resolver: AbstractResolver) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=resolver, limit=MAX_CONNECTIONS),
        cookie_jar=aiohttp.DummyCookieJar(),  # cookies must not leak between clients
        headers=HEADERS,
    )


async def _read_body(
    response: aiohttp.ClientResponse, allowance: DownloadAllowance, kind: Kind
) -> bytes:
    check_length(response.content_length or 0, kind)
    body = bytearray()
    async for chunk in response.content.iter_any():
        check_length(len(body) + len(chunk), kind)
        await allowance.take(len(chunk))
        body += chunk
    return bytes(body)
