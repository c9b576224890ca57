"""What ordinary HTTP clients send, and how they read."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.photos import ask
from support.serving import CHAT, is_at_rest, wait_for

BODY = {"messages": ask("Hi"), "max_tokens": 2}


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def post(content, version="1.1", length=None):
    head = f"POST {CHAT} HTTP/{version}\r\ncontent-length: {length or len(content)}\r\n\r\n"
    return head.encode() + content


def has_read_everything(server):
    """Whether no byte waits in the kernel, at either end of a connection to the server."""
    sockets = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    port = f":{server.port:04X}"
    return all(x[4] == "00000000:00000000" for x in sockets if port in x[1] + x[2] and x[3] == "01")


@pytest.mark.regression
@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http_2_is_passed_over(web, chunked):
    offer = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAMAAABk",
    }
    connections = set()
    for padding in (0, 300_000, 0):
        content = json.dumps(BODY).encode() + b" " * padding
        response = web.post(CHAT, content=iter([content]) if chunked else content, headers=offer)
        assert response.status_code == 200
        connections.add(response.extensions["network_stream"])
    assert len(connections) == 1


@pytest.mark.regression
def test_a_stream_has_no_line_breaks_but_its_own(web):
    text = "a\u2028b\u2029c\x85d"
    body = BODY | {"guided_choice": [text], "max_tokens": 30, "stream": True}
    with web.stream("POST", CHAT, json=body) as response:
        events = [line[6:] for line in response.iter_lines() if line.startswith("data: {")]
    assert "".join(json.loads(x)["choices"][0]["delta"]["content"] for x in events) == text


@pytest.mark.regression
def test_a_stream_to_http_1_0_is_not_chunked(server):
    with connect(server) as connection, connection.makefile("rb") as incoming:
        connection.sendall(post(json.dumps(BODY | {"stream": True}).encode(), version="1.0"))
        head, _, events = incoming.read().partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert events.startswith(b"data: {") and events.endswith(b"data: [DONE]\n\n")


def test_a_client_that_leaves_cancels_all_its_pipelined_requests(server, web, set_fault):
    set_fault("step-delay", 0.1)
    content = json.dumps(BODY | {"max_tokens": 4000, "ignore_eos": True}).encode()
    with connect(server) as connection:
        connection.sendall(post(content) * 2)
        wait_for(lambda: not is_at_rest(web))
    wait_for(lambda: is_at_rest(web), timeout_s=20)


@pytest.mark.regression
def test_two_silent_huge_bodies_do_not_shut_out_a_chat(server, web):
    mib = b" " * (1 << 20)
    with ExitStack() as stack:
        for _ in range(2):
            connection = stack.enter_context(connect(server))
            connection.sendall(post(mib[1:], length=256 << 20))
            for _ in range(255):
                connection.sendall(mib)
        wait_for(lambda: has_read_everything(server))
        for padding in (b"", mib * 9):  # the second is too large for the reserve
            assert web.post(CHAT, content=json.dumps(BODY).encode() + padding).status_code == 200
