import asyncio
from types import SimpleNamespace

import httpx2

from vergence.engine.config import EngineConfig
from vergence.frontend.apis.openai.api import TOKENIZE_PATH, OpenAIApi
from vergence.frontend.http import endpoint
from vergence.frontend.http.body import BodyBudget
from vergence.frontend.telemetry.monitor import Monitor


async def test_a_request_that_outlasts_the_deadline_gets_a_504(monkeypatch):
    monkeypatch.setattr(endpoint, "LAST_WRITE_S", 0.2)
    config = EngineConfig(request_timeout=0.001)
    stuck = SimpleNamespace(count=lambda *_: asyncio.sleep(600))
    engine = SimpleNamespace(config=config, monitor=Monitor(config), processor=stuck)
    app = endpoint.Endpoint(TOKENIZE_PATH, engine, OpenAIApi(engine, []), BodyBudget())
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
        response = await client.post("http://test/", json={"prompt": "Hi"})
    assert (response.status_code, response.json()["error"]["code"]) == (504, "request_timeout")
