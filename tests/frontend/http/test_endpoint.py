import asyncio
import gc
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2

from vergence.engine.config import EngineConfig
from vergence.frontend.apis.api import Api
from vergence.frontend.apis.routes import CHAT_PATH, TOKENIZE_PATH
from vergence.frontend.http import endpoint
from vergence.frontend.http.body import BodyBudget
from vergence.frontend.telemetry.monitor import Monitor


async def test_a_request_that_outlasts_the_deadline_gets_a_504(monkeypatch):
    monkeypatch.setattr(endpoint, "LAST_WRITE_S", 0.2)
    config = EngineConfig(request_timeout=0.001)
    stuck = SimpleNamespace(count=lambda *_: asyncio.sleep(600))
    engine = SimpleNamespace(config=config, monitor=Monitor(config), processor=stuck)
    app = endpoint.Endpoint(TOKENIZE_PATH, engine, Api(engine, []), BodyBudget())
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
        response = await client.post("http://test/", json={"prompt": "Hi"})
    assert (response.status_code, response.json()["error"]["code"]) == (504, "request_timeout")
    assert response.headers["x-should-retry"] == "false"


async def test_a_body_is_let_go_once_it_is_submitted():
    class Processor:
        @asynccontextmanager
        async def submit(self, request):
            self.messages = request.inputs[0].messages
            del request
            yield []

    async def whole(_):
        holders = gc.get_referrers(processor.messages)
        return {"held": budget.held, "holders": sum(x is not processor for x in holders)}

    def parse(*arguments):
        return api.parse(*arguments)[0], SimpleNamespace(streams=False, whole=whole)

    config, processor, budget = EngineConfig(), Processor(), BodyBudget()
    engine = SimpleNamespace(config=config, monitor=Monitor(config), processor=processor)
    api = Api(engine, [])
    app = endpoint.Endpoint(CHAT_PATH, engine, SimpleNamespace(parse=parse), budget)
    tools = [{"type": "function", "function": {"name": "f", "description": "y" * 10_000}}]
    body = {"messages": [{"role": "user", "content": "x" * 100_000}], "tools": tools}
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
        seen = (await client.post("http://test/", json=body)).json()
    assert 10_000 < seen["held"] < 20_000
    assert seen["holders"] == budget.held == 0
