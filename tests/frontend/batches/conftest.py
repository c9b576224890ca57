"""Everything of batches but the engine, whose answers the tests control."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import openai
import pytest

from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.frontend.batches.jobs import Jobs
from vergence.frontend.http.app import create_app
from vergence.frontend.http.batch_routes import BatchRoutes
from vergence.frontend.http.config import ServerConfig
from vergence.frontend.http.file_routes import FileRoutes
from vergence.frontend.telemetry.monitor import Monitor

USAGE = {
    "prompt_tokens": 3,
    "completion_tokens": 2,
    "prompt_tokens_details": {"cached_tokens": 1},
    "completion_tokens_details": {"reasoning_tokens": 1},
}


class EchoEngine:
    """Stands in for both the engine and the API over it, and answers with the request's body.

    A request whose `user` is in `stalled` is never answered.
    """

    started, problem, model_names = True, None, ["echo"]
    limits = SimpleNamespace(step_sequences=8)

    def __init__(self, folder):
        self.weights = folder / "model.safetensors"
        self.weights.write_bytes(b"first")
        self.config = EngineConfig(model=str(folder), max_queued_requests=20)
        self.monitor = Monitor(self.config)
        self.checkpoint = Checkpoint.open(str(folder))
        self.stalled, self.refusals = set(), []
        self.asked, self.open_requests = [], 0

    def with_names(self, model_names):
        return self

    async def answer(self, path, body, request_id, caller):
        options = {"background": caller.background, "trusted": caller.trusted}
        self.asked.append(body.get("user"))
        self.open_requests += 1
        try:
            if self.refusals:
                raise self.refusals.pop(0)
            if body.get("user") in self.stalled:
                await asyncio.Future()
            return {"path": path, "echo": body, "options": options, "usage": USAGE}
        finally:
            self.open_requests -= 1


@pytest.fixture
def engine(tmp_path_factory):
    return EchoEngine(tmp_path_factory.mktemp("model"))


@pytest.fixture
def lines():
    """The lines of a batch file that has a request for each name."""

    def line(name, body):
        fields = {"custom_id": name, "method": "POST", "url": "/v1/chat/completions"}
        return json.dumps(fields | {"body": {"user": name} | body}).encode() + b"\n"

    return lambda names, **body: b"".join(line(name, body) for name in names)


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    """Also the default one."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return tmp_path / "vergence"


@pytest.fixture
def serving(engine, data_dir):
    @asynccontextmanager
    async def serve(folder=data_dir):
        jobs = Jobs(engine, engine, folder and str(folder))
        try:
            await jobs.open()
            await jobs.start()
            routes = FileRoutes(jobs).routes + BatchRoutes(jobs).routes
            transport = httpx2.ASGITransport(create_app(engine, ServerConfig(), routes))
            web = httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1")
            settings = {"base_url": "http://127.0.0.1/v1", "api_key": "none", "max_retries": 0}
            async with openai.AsyncOpenAI(http_client=web, **settings) as client:
                client.web = web
                yield client
        finally:
            await jobs.close()

    return serve


@pytest.fixture
async def client(serving):
    async with serving() as opened:
        yield opened
