import asyncio
import json
import threading
from dataclasses import dataclass, field

import pytest
from aiohttp import web

from vergence.frontend.cli import main


@dataclass
class Mock:
    """A server with OpenAI's API, and with whichever faults a test gives it."""

    url: str = ""
    bodies: list = field(default_factory=list)
    key: str | None = None
    refuses: tuple = ()
    takes_images: bool = True
    sends_usage: bool = True
    prompt_tokens: int = 100
    cached_tokens: int = 25
    max_output_tokens: int = 1000
    tokens_per_chunk: int = 1
    wait_for_essays: int = 0  # essays that must be open before any is answered
    faults: dict = field(default_factory=dict)  # by the topic of an essay

    def __post_init__(self):
        self.all_arrived = asyncio.Event()
        self.used_connections = set()

    @property
    def measured(self):
        """The request bodies, without the warm-up's."""
        return [body for body in self.bodies if body.get("max_tokens") != 8]

    async def models(self, request):
        return self.unauthorized(request) or web.json_response({"data": [{"id": "a"}, {"id": "b"}]})

    def unauthorized(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized(text="Who are you?")

    async def complete(self, request):
        self.unauthorized(request)
        if request.transport in self.used_connections:  # as llama.cpp does after a stream
            request.transport.abort()
        self.used_connections.add(request.transport)
        text = await request.text()
        body = json.loads(text)
        refused = [name for name in self.refuses if name in body]
        if refused or ("image_url" in text and not self.takes_images):
            return web.json_response({"error": {"message": f"No {refused}"}}, status=400)
        assert ("messages" in body) == ("chat" in request.path)
        self.bodies.append(body)
        if self.wait_for_essays and "essay" in text:
            if len(self.measured) >= self.wait_for_essays:
                self.all_arrived.set()
            await self.all_arrived.wait()
        fault = next((fault for topic, fault in self.faults.items() if topic in text), None)
        if fault == "busy":
            error = {"message": "Full <b>[/x]\x1b[2J", "code": "server_overloaded"}
            return web.json_response({"error": error}, status=429)
        if fault == "proxy":
            return web.Response(status=502, text="<html>Bad gateway</html>")
        return await self.stream(request, body, fault)

    async def stream(self, request, body, fault):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        async def send(content):
            await response.write(f": alive\n\ndata:{json.dumps(content)}\r\n\r\n".encode())

        tokens = min(
            body.get("max_tokens") or body["max_completion_tokens"], self.max_output_tokens
        )
        await send({"choices": [{"delta": {"role": "assistant", "content": None}}]})
        for _ in range(0, tokens, self.tokens_per_chunk):
            await send({"choices": [{"delta": {"content": "x" * self.tokens_per_chunk}}]})
            if fault == "pause":
                await asyncio.sleep(0.02)
        if fault == "stall":
            await asyncio.Event().wait()
        elif fault == "reset":
            request.transport.close()
        elif fault == "garbage":
            await response.write(b"data: {not json\n\n")
        elif fault == "event":
            await send({"error": {"message": "It died", "code": "engine_crashed"}})
        elif fault != "cut":
            await send({"choices": [{"delta": {}, "finish_reason": "length"}]})
            if self.sends_usage and "stream_options" in body:
                usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": tokens}
                details = {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}}
                await send({"choices": [], "usage": usage | details})
            await response.write(b"data: [DONE]\n\n")
        return response


@pytest.fixture
def mock():
    """Starts mocks on a thread, since the command runs its own loop."""
    loop, runners = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def start(server):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_get("/v1/models", server.models)
        app.router.add_post("/v1/chat/completions", server.complete)
        app.router.add_post("/v1/completions", server.complete)
        runners.append(web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", 0, backlog=512).start()
        server.url = f"http://127.0.0.1:{runners[-1].addresses[0][1]}"
        return server

    def on_thread(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(30)

    yield lambda **settings: on_thread(start(Mock(**settings)))
    for runner in runners:
        on_thread(runner.cleanup())
    loop.call_soon_threadsafe(loop.stop)
    thread.join(30)
    loop.close()


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    report: dict | None

    @property
    def summary(self):
        (run,) = self.report["runs"]
        return run["summary"]


@pytest.fixture
def bench(tmp_path, capsys):
    """Runs `vergence bench`, saving its JSON."""

    def run(*words, save="report.json"):
        words, path = list(map(str, words)), tmp_path / str(save)
        at = words.index("--") if "--" in words else len(words)
        words[at:at] = ["--json", str(path)] if save else []
        path.unlink(missing_ok=True)
        try:
            status = main(["bench", *words])
        except SystemExit as exit_:
            status = exit_.code
        report = json.loads(path.read_text()) if path.exists() else None
        return Outcome(status, *capsys.readouterr(), report)

    return run
