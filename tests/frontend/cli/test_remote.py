"""The HTTP client of `vergence chat --url`, against a scripted server on loopback."""

import json
import os
import socket
import threading
from contextlib import closing
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vergence.frontend import SamplingParams
from vergence.frontend.cli import remote
from vergence.frontend.cli.remote import RemoteEngine, RemoteError

TOKENIZED = b'{"count": 0, "max_model_len": 1, "tokens": [], "images": []}'
DETAILS = {"cached_tokens": 0, "image_tokens": 0}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": DETAILS}


def event(content):
    return f"data: {json.dumps(content, ensure_ascii=False)}\n\n".encode()


def text_event(text):
    return event({"choices": [{"delta": {"content": text}, "finish_reason": None}]})


@dataclass
class Script:
    """How the server answers a chat, and what it has seen."""

    url: str = ""
    status: int = 200
    body: bytes = b""
    ending: str = "complete"  # or "drop" the connection, or "wait" for the client to close it
    paths: list = field(default_factory=list)
    keys: list = field(default_factory=list)
    client_left: threading.Event = field(default_factory=threading.Event)


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    script = Script()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            script.paths.append(self.path)
            script.keys.append(self.headers["authorization"])
            reply = Script(body=TOKENIZED) if self.path.endswith("/tokenize") else script
            self.close_connection = True
            self.send_response(reply.status)
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            # One byte a chunk, so that lines and UTF-8 characters arrive in pieces.
            self.wfile.write(b"".join(b"1\r\n%c\r\n" % byte for byte in reply.body))
            if reply.ending == "complete":
                self.wfile.write(b"0\r\n\r\n")
            elif reply.ending == "wait":
                self.rfile.read()
                script.client_left.set()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        script.url = f"http://127.0.0.1:{listening.server_port}"
        yield script
        listening.shutdown()


@pytest.fixture
def dead_url():
    """A port of our own, on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def chat(server):
    messages = [{"role": "user", "content": "Hi"}]
    return RemoteEngine(server.url, None, None).chat(messages, SamplingParams())


def test_unicode_line_separators_inside_json_do_not_break_a_stream(server):
    text = "a\u2028b\u2029c\x85d"
    server.body = text_event(text) + b": keep-alive\n\n" + event({"usage": USAGE})
    assert [delta.text for delta in chat(server)] == [text, ""]


@pytest.mark.parametrize("ending", ["complete", "drop"])
def test_a_stream_that_stops_early_is_reported_as_lost(server, ending):
    server.body, server.ending = text_event("a"), ending
    deltas = chat(server)
    assert next(deltas).text == "a"
    with pytest.raises(RemoteError, match="was lost before the answer's end"):
        next(deltas)


def test_leaving_the_loop_closes_the_connection(server):
    server.body, server.ending = text_event("a"), "wait"
    with closing(chat(server)) as deltas:
        next(deltas)
    assert server.client_left.wait(60)


def test_a_silent_server_times_out(server, monkeypatch):
    server.ending = "wait"
    deltas = chat(server)
    monkeypatch.setattr(remote, "READ_TIMEOUT_S", 0.05)
    with pytest.raises(RemoteError, match=f"Cannot talk to {server.url}: timed out. Check"):
        next(deltas)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (400, b'{"error": {"message": "Too long", "code": "c"}}', "^Too long$"),
        (502, b"<html>", "/v1/chat/completions answered 502 Bad Gateway.$"),
        (307, b"", "/v1/chat/completions answered 307 Temporary Redirect.$"),
    ],
)
def test_an_error_gives_the_servers_message_or_else_the_status(server, status, body, message):
    server.status, server.body = status, body
    with pytest.raises(RemoteError, match=message):
        next(chat(server))


def test_a_key_is_sent_as_utf_8_and_may_end_in_a_space(server):
    RemoteEngine(server.url, "ключ ", None)
    assert server.keys[0].encode("latin-1").decode().rstrip() == "Bearer ключ"


def test_a_path_prefix_is_kept(server):
    RemoteEngine(f"{server.url}/vlm/v1/", None, None)
    assert server.paths == ["/vlm/tokenize"]


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_http_proxy_is_used(server, dead_url, monkeypatch, scheme):
    monkeypatch.setenv("http_proxy", server.url.replace("http://", scheme))
    RemoteEngine(dead_url, None, None)
    assert server.paths == [f"{dead_url}/tokenize"]


def test_no_proxy_is_honoured_and_all_proxy_is_not_read(server, dead_url, monkeypatch):
    monkeypatch.setenv("all_proxy", dead_url)
    RemoteEngine(server.url, None, None)
    monkeypatch.setenv("http_proxy", dead_url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    RemoteEngine(server.url, None, None)
    assert server.paths == ["/tokenize"] * 2
