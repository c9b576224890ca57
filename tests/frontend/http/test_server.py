"""Connections to a server whose model never loads, under a clock that the tests move."""

import asyncio
import resource
import socket
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import httpx2
import pytest

from support.serving import CHAT
from vergence.frontend import AsyncEngine
from vergence.frontend.http import server
from vergence.frontend.http.config import ServerConfig

LIVE = b"GET /live HTTP/1.1\r\n\r\n"
PATIENCE_S = 5


@pytest.fixture
async def pass_time(monkeypatch):
    loop, skipped = asyncio.get_running_loop(), SimpleNamespace(seconds=0)
    real_time = loop.time
    monkeypatch.setattr(loop, "time", lambda: real_time() + skipped.seconds)

    async def skip(seconds):
        await asyncio.sleep(0.1)  # for the server to read what was sent
        skipped.seconds += seconds
        await asyncio.sleep(0.01)

    return skip


@pytest.fixture
async def start(monkeypatch):
    async def stop(task):
        task.cancel()
        await asyncio.wait([task])

    async def start(**options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        engine = AsyncEngine("never-loaded")
        engine.start = asyncio.Event().wait
        task = asyncio.create_task(server.serve(engine, ServerConfig(port=port, **options)))
        stack.push_async_callback(stop, task)
        await asyncio.sleep(0)  # it listens before anything else

        async def connect(data=b"", host="127.0.0.1"):
            reader, writer = await asyncio.open_connection(host, port)
            stack.callback(lambda: writer.transport.abort())  # which also keeps the writer
            writer.write(data)
            return reader, writer

        web = httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False)
        return SimpleNamespace(connect=connect, web=await stack.enter_async_context(web))

    monkeypatch.setattr(server, "show_activity", lambda: None)
    async with AsyncExitStack() as stack:
        yield start


async def rest_of(reader):
    """All that the server sends before it closes the connection."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(reader.read(), PATIENCE_S)
    pytest.fail("The connection is still open")


async def head_of(reader):
    return await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), PATIENCE_S)


def post(length, *headers):
    lines = [f"POST {CHAT} HTTP/1.1", f"content-length: {length}", *headers, "", ""]
    return "\r\n".join(lines).encode()


@pytest.mark.regression
@pytest.mark.parametrize(
    "head",
    [
        b"GET /v1/models HTTP/1.1\r\nx: %s\r\n\r\n" % (b"a" * (16 << 20)),
        b"GET /v1/models HTTP/1.1\r\n%s\r\n" % (b"x: a\r\n" * 20_000),
        b"GET /v1/models?%s HTTP/1.1\r\n\r\n" % (b"a" * 100_000),
    ],
    ids=["one header", "many", "the url"],
)
async def test_a_huge_head_is_refused_before_the_key_is_checked(start, head):
    reader, _ = await (await start(api_key=["key"])).connect(head)
    assert (await head_of(reader)).startswith(b"HTTP/1.1 431 ")
    assert b"headers_too_large" in await rest_of(reader)


async def test_large_heads_do_not_add_up(start):
    web = (await start()).web
    for _ in range(3):
        assert (await web.get("/live", headers={"cookie": "a" * 60_000})).status_code == 200


@pytest.mark.regression
async def test_trailers_are_bounded(start):
    request = b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nx: %s"
    running = await start()
    reader, _ = await running.connect(request % b"a\r\n\r\n")
    assert (await head_of(reader)).startswith(b"HTTP/1.1 400 ")  # it has no prompt
    reader, _ = await running.connect(request % (b"a" * 200_000 + b"\r\n\r\n"))
    assert (await head_of(reader)).startswith(b"HTTP/1.1 431 ")


@pytest.mark.regression
@pytest.mark.parametrize(
    ("first", "drip"),
    [(b"", b""), (LIVE[:-2], b""), (LIVE[:-2] + b"x: ", b"a"), (LIVE, b"\r\n")],
    ids=["nothing", "half a head", "a trickle", "blank lines after a request"],
)
async def test_a_connection_with_no_request_is_closed_within_75_s(start, pass_time, first, drip):
    reader, writer = await (await start()).connect(first)
    for _ in range(3):
        assert not reader.at_eof()
        await pass_time(20)
        writer.write(drip)
    await pass_time(15 - PATIENCE_S)
    await rest_of(reader)


async def test_a_slow_body_may_outlast_the_idle_timeout(start, pass_time):
    reader, writer = await (await start()).connect(post(4 << 20))
    for _ in range(4):
        await pass_time(25)
        writer.write(b" " * (1 << 20))
    assert (await head_of(reader)).startswith(b"HTTP/1.1 400 ")


@pytest.mark.regression
async def test_a_silent_body_is_dropped_after_30_s_however_much_has_arrived(start, pass_time):
    reader, writer = await (await start()).connect(post(2 << 20) + b" " * ((2 << 20) - 1))
    await writer.drain()
    await pass_time(0)
    await pass_time(30)
    response = await rest_of(reader)
    assert response.startswith(b"HTTP/1.1 504 ") and b"x-should-retry" not in response


@pytest.mark.regression
async def test_a_refusal_reaches_a_client_that_is_still_sending(start):
    request = post(16 << 20, "connection: close") + b" " * (16 << 20)
    reader, writer = await (await start(api_key=["key"])).connect(request)
    await writer.drain()
    assert b"invalid_api_key" in await rest_of(reader)


@pytest.mark.regression
async def test_a_body_that_was_never_asked_for_ends_the_connection(start):
    running = await start()
    reader, _ = await running.connect(post(2, "expect: 100-continue"))
    assert (await head_of(reader)).startswith(b"HTTP/1.1 100 ")
    reader, _ = await running.connect(post(1 << 30, "expect: 100-continue"))
    head = await head_of(reader)
    assert head.startswith(b"HTTP/1.1 413 ") and b"connection: close" in head


@pytest.mark.regression
async def test_pipelined_requests_are_answered_up_to_a_bound(start):
    last = b"HEAD /live HTTP/1.1\r\nconnection: close\r\n\r\n"
    running = await start()
    answers = await rest_of((await running.connect(LIVE * 2 + last + LIVE))[0])
    assert (answers.count(b" 200 OK"), answers.count(b'"ok"')) == (3, 2)
    answers = await rest_of((await running.connect(LIVE * 1000 + last))[0])
    assert answers.count(b" 200 OK") == 128


@pytest.mark.regression
async def test_idle_connections_give_way_when_descriptors_run_short(start, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4, 4))
    running = await start()
    idle, _ = await running.connect()
    for _ in range(3):
        busy, _ = await running.connect(post(2, "expect: 100-continue"))
        assert (await head_of(busy)).startswith(b"HTTP/1.1 100 ")
    assert await rest_of(idle) == b""
    assert b"server_overloaded" in await rest_of((await running.connect(LIVE))[0])


@pytest.mark.parametrize("data", [b"\x16\x03\x01\x02\x00", b"CONNECT / HTTP/1.1\r\n\r\n"])
async def test_what_is_not_a_request_gets_400(start, data):
    reader, _ = await (await start()).connect(data)
    assert (await rest_of(reader)).startswith(b"HTTP/1.1 400 ")


@pytest.mark.regression
async def test_a_compressed_body_is_named(start):
    web = (await start()).web
    response = await web.post(CHAT, content=b"\x1f\x8b", headers={"content-encoding": "gzip"})
    assert "Content-Encoding: gzip" in response.json()["error"]["message"]


@pytest.mark.regression
async def test_an_unknown_route_gets_a_true_message(start):
    web = (await start()).web
    for path, status, says in [
        ("/v1/audio/speech", 404, "no route PUT /v1/audio/speech. GET /openapi.json lists"),
        ("/chat/completions", 404, f"Use {CHAT}."),
        (f"/v1{CHAT}", 404, f"Use {CHAT}."),
        ("/v1/files", 405, "Use GET or HEAD or POST."),
    ]:
        response = await web.put(path)
        assert says in response.json()["error"]["message"]
        assert response.status_code == status
    assert response.headers["allow"] == "GET, HEAD, POST"


async def test_a_models_name_may_be_escaped(start):
    names = {"a%2Fb": "a/b", "a/b": "a/b", "%2Fm%2F%E6%A8%A1%20x": "/m/模 x", "%252F%3F": "%2F?"}
    web = (await start(served_model_name=list(names.values()))).web
    for escaped, name in names.items():
        assert (await web.get(f"/v1/models/{escaped}")).json()["id"] == name


@pytest.mark.regression
@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
async def test_the_ipv6_wildcard_takes_ipv4_too(start):
    running = await start(host="::")
    for host in ("::1", "127.0.0.1"):
        reader, _ = await running.connect(LIVE, host)
        assert (await head_of(reader)).startswith(b"HTTP/1.1 200 ")
