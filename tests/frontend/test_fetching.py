"""Fetching, as an engine's users see it. Names resolve through a fake, and only to loopback."""

import asyncio
import os
import socket
import threading
from contextlib import asynccontextmanager, suppress

import pytest

from support.photos import encoded, noise
from support.serving import eventually
from vergence.frontend import AsyncEngine

pytestmark = pytest.mark.usefixtures("in_process_module")

FILE = encoded(noise(0))
SIGNED = "/a%3Ab%281%29.png?type=image%2Fpng&sig=1"
STALLED_NAMES = [f"stalled{number}.test" for number in range(64)]
REDIRECTS = {"/moved": SIGNED, "/x%3Ay%20z/moved": "a%2cb.png?s=%7e"}


class Host:
    def __init__(self):
        self.targets = []

    async def serve(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            self.targets.append(target := (await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
            if target in REDIRECTS:
                writer.write(f"HTTP/1.0 302 X\r\nLocation: {REDIRECTS[target]}\r\n\r\n".encode())
            elif target.startswith("/slow"):
                await reader.read()
            else:
                writer.write(b"HTTP/1.0 200 X\r\n\r\n" + FILE)
        writer.close()


@pytest.fixture(scope="module")
async def engine(tiny_vlm):
    hosts = ["127.0.0.1", "healthy.test", *STALLED_NAMES]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        async with AsyncEngine(
            tiny_vlm, allowed_media_domains=hosts, limit_mm_per_prompt={"image": 64}
        ) as engine:
            yield engine


@pytest.fixture
async def host():
    host = Host()
    async with await asyncio.start_server(host.serve, "127.0.0.1", 0, backlog=512) as server:
        host.port = server.sockets[0].getsockname()[1]
        host.url = f"http://127.0.0.1:{host.port}"
        yield host
        await asyncio.sleep(0.05)  # for the handlers to see their clients disconnect


async def count(engine, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return await engine.tokenize([{"role": "user", "content": parts}])


@asynccontextmanager
async def outlasting(*calls):
    """The block must end before any of these does."""
    neighbours = [asyncio.create_task(call) for call in calls]
    try:
        yield
        assert not any(each.done() for each in neighbours), "it waited for a neighbour"
    finally:
        for each in neighbours:
            each.cancel()
        await asyncio.gather(*neighbours, return_exceptions=True)


@pytest.mark.regression
async def test_a_slow_host_does_not_keep_a_healthy_one_waiting(engine, host):
    slow = ([f"{host.url}/slow/{request}/{i}" for i in range(64)] for request in range(4))
    async with outlasting(*(count(engine, *urls) for urls in slow)):
        await eventually(lambda: len(host.targets) == 256)
        assert len((await count(engine, f"{host.url}/a", f"{host.url}/b")).images) == 2


@pytest.mark.regression
async def test_stalled_lookups_do_not_keep_another_waiting(engine, host, monkeypatch):
    look_up, stalled, resume = socket.getaddrinfo, [], threading.Event()

    def fake(name, *arguments, **options):
        if name in STALLED_NAMES:
            stalled.append(name)
            resume.wait(5)
            raise socket.gaierror
        return look_up("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", fake)
    urls = [f"http://{name}:{host.port}/" for name in STALLED_NAMES]
    try:
        async with outlasting(count(engine, *urls)):
            while len(stalled) < 4:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await count(engine, f"http://healthy.test:{host.port}/")
    finally:
        resume.set()
        await eventually(lambda: len(stalled) == 64)  # so that none reaches the real resolver


@pytest.mark.regression
async def test_a_repeated_url_is_fetched_once(engine, host):
    assert len((await count(engine, *[f"{host.url}/a"] * 3)).images) == 3
    assert host.targets == ["/a"]


@pytest.mark.regression
@pytest.mark.parametrize(
    "targets",
    [[SIGNED], ["/moved", SIGNED], ["/x%3Ay%20z/moved", "/x%3Ay%20z/a%2cb.png?s=%7e"]],
    ids=["direct", "redirected", "relative"],
)
async def test_a_url_is_sent_as_spelled(engine, host, targets):
    await count(engine, host.url + targets[0])
    assert host.targets == targets
