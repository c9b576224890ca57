"""Every connection here goes to a mock on loopback."""

import asyncio
import os
import socket

import pytest

from support.photos import encoded, noise
from vergence.frontend.errors import ImageFetchFailed, InvalidImage
from vergence.frontend.media.addresses import HostGuard
from vergence.frontend.media.budget import DownloadAllowance, FetchBudget
from vergence.frontend.media.fetch import Fetcher

FILE = encoded(noise(0))


class Mock:
    def __init__(self):
        self.requests = []
        self.together = asyncio.Barrier(8)
        self.stalled = asyncio.Event()

    async def serve(self, reader, writer):
        try:
            line = (await reader.readuntil(b"\r\n\r\n")).decode().partition("\r\n")[0]
            self.requests.append(line)
            await self.answer(line.split()[1].split("/", 2)[1:], reader, writer)
        except ConnectionError:
            pass
        finally:
            writer.close()

    async def answer(self, path, reader, writer):
        def send(status, header, body=b""):
            writer.write(f"HTTP/1.1 {status} X\r\nConnection: close\r\n{header}\r\n\r\n".encode())
            writer.write(body)

        match path:
            case ["status", status]:
                send(status, "Content-Length: 0")
            case ["redirect", target]:
                send(302, f"Location: {target}")
            case [_, "/b/moved"]:
                send(302, "Location: c//d.png")
            case ["loop"]:
                send(302, "Location: /loop")
            case ["claims", length]:
                send(200, f"Content-Length: {length}", FILE)
            case ["stall"]:
                send(200, "Content-Length: 1000", b"x")
                self.stalled.set()
                await reader.read()
            case ["endless", size]:
                send(200, "Content-Type: image/png")
                while not reader.at_eof():
                    writer.write(bytes(int(size)))
                    await writer.drain()
                    await asyncio.sleep(0.001)
            case []:  # CONNECT
                send(403, "Content-Length: 0")
            case _:
                if path[0] == "together":
                    await self.together.wait()
                send(200, "Content-Type: text/plain", FILE)


@pytest.fixture
async def mock(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    mock = Mock()
    async with await asyncio.start_server(mock.serve, "127.0.0.1", 0) as server:
        mock.port = server.sockets[0].getsockname()[1]
        mock.url = f"http://127.0.0.1:{mock.port}"
        yield mock
        await asyncio.sleep(0.01)  # for the handlers to see their clients disconnect


async def fetch(url, allowed=("127.0.0.1",), timeout_s=20):
    allowance = DownloadAllowance(FetchBudget(1 << 30, 1 << 30), object(), timeout_s)
    fetcher = Fetcher(HostGuard(allowed), timeout_s)
    try:
        return await fetcher.fetch(url, allowance)
    finally:
        await fetcher.close()


async def test_a_requests_images_are_fetched_concurrently(loader, mock):
    items = await loader.load(FILE, *(f"{mock.url}/together/{i}" for i in range(8)))
    assert len({item.digest for item in items}) == 1


async def test_five_redirects_are_followed(mock):
    assert await fetch(f"{mock.url}{'/redirect/' * 5}/cat") == FILE


async def test_a_relative_redirect_keeps_empty_segments(mock):
    assert await fetch(f"{mock.url}/a%3A//b/moved") == FILE
    assert mock.requests[-1] == "GET /a%3A//b/c//d.png HTTP/1.1"


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("status/403", "403"),
        ("status/404", "404"),
        ("loop", "more than 5 times"),
        ("claims/999999", "not completed"),
        ("redirect/file:cat.png", "not an http"),
    ],
)
async def test_a_failure_gives_its_reason(loader, mock, path, words):
    with pytest.raises(ImageFetchFailed, match=words) as refusal:
        await loader.load(f"{mock.url}/{path}")
    assert refusal.value.param == "images[0]"


@pytest.mark.parametrize("url", ["http://", "http://[", "http://127.0.0.1:port/", "http://\ud800/"])
async def test_a_malformed_url_is_refused(url):
    with pytest.raises(ImageFetchFailed) as refusal:
        await fetch(url, allowed=())
    assert refusal.value.message.encode()


@pytest.mark.parametrize("path", ["stall", "endless/1"])
async def test_a_slow_host_times_out(mock, path):
    with pytest.raises(ImageFetchFailed, match=r"within 0\.2 s"):
        await fetch(f"{mock.url}/{path}", timeout_s=0.2)


@pytest.mark.parametrize("path", ["claims/99999999999", "endless/4000000"])
async def test_a_huge_body_is_refused(loader, mock, path):
    with pytest.raises(InvalidImage, match="64 MiB"):
        await loader.load(f"{mock.url}/{path}")


async def test_cancelling_a_download_releases_its_budget(loader, mock):
    loading = asyncio.create_task(loader.load(f"{mock.url}/stall"))
    await mock.stalled.wait()
    loading.cancel()
    await asyncio.wait([loading])
    assert loader.fetched.used == 0


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_private_host_is_never_connected_to(mock, host):
    with pytest.raises(ImageFetchFailed, match="--allowed-media-domains"):
        await fetch(f"http://{host}:{mock.port}/cat", allowed=None)
    assert mock.requests == []


@pytest.fixture
def lookups(monkeypatch):
    """Every name resolves to loopback. Gives the names that were looked up."""
    look_up, names = socket.getaddrinfo, []

    def fake(name, *arguments, **options):
        names.append(name)
        return look_up("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", fake)
    return names


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("/my cat.png?q=a b#top", "/my%20cat.png?q=a%20b"),
        ("/猫%2F.png?é", "/%E7%8C%AB%2F.png?%C3%A9"),
        ("/100%.png?5%=%2x", "/100%25.png?5%25=%252x"),
        ("/a/../b//c.png", "/b//c.png"),
        ("//other.test/c.png", "//other.test/c.png"),
    ],
)
async def test_a_url_may_be_written_as_people_type_it(mock, lookups, typed, sent):
    url = f"HTTP://me:p%40ss@Bücher.test:{mock.port}{typed}"
    assert await fetch(url, allowed=["xn--bcher-kva.test"]) == FILE
    assert (lookups, mock.requests) == (["xn--bcher-kva.test"], [f"GET {sent} HTTP/1.1"])


@pytest.mark.parametrize(
    "host", ["images.test", "public.test@127.0.0.1", "\uff11\uff12\uff17.0.0.1"]
)
async def test_the_guard_checks_the_address_that_would_be_connected_to(mock, lookups, host):
    with pytest.raises(ImageFetchFailed, match="not a public address"):
        await fetch(f"http://{host}:{mock.port}/a%3Ab", allowed=None)
    assert mock.requests == []


async def test_a_wait_for_the_budget_is_not_blamed_on_the_host(mock):
    budget, fetcher = FetchBudget(1 << 20, 1 << 20), Fetcher(HostGuard(["127.0.0.1"]), 0.5)
    with budget.holder() as waiter:
        with budget.holder() as first:
            await budget.take(first, 1 << 20, 60)
            allowance = DownloadAllowance(budget, waiter, 60)
            fetching = asyncio.create_task(fetcher.fetch(f"{mock.url}/cat", allowance))
            await asyncio.sleep(0.6)
        assert await fetching == FILE
    await fetcher.close()


async def test_a_redirect_is_checked_again(mock):
    with pytest.raises(ImageFetchFailed, match="may not fetch from localhost"):
        await fetch(f"{mock.url}/redirect/http://localhost:{mock.port}/cat")
    assert len(mock.requests) == 1


async def test_a_proxy_is_used_unless_excluded(mock, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setenv("HTTPS_PROXY", f"http://user:secret@127.0.0.1:{mock.port}")
    with pytest.raises(ImageFetchFailed, match="proxy") as refusal:
        await fetch("https://images.test/cat", allowed=None)
    assert "secret" not in refusal.value.message
    monkeypatch.setenv("NO_PROXY", "images.test")
    with pytest.raises(ImageFetchFailed):
        await fetch("https://images.test/cat", allowed=None)
    assert mock.requests == ["CONNECT images.test:443 HTTP/1.1"]
