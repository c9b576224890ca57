"""Batch files in other shapes, and a disk that is full."""

import asyncio
import json
import socket
import sqlite3
from functools import partial

import httpx2
import openai
import pytest

from support.photos import ask
from support.serving import CHAT, eventually, wait_for
from vergence.frontend import AsyncEngine
from vergence.frontend.http.config import ServerConfig
from vergence.frontend.http.server import serve

pytestmark = pytest.mark.regression

JOB = {"endpoint": CHAT, "completion_window": "24h"}


def requests(names, **fields):
    return [{"custom_id": name, "body": {"messages": ask("Hi"), **fields}} for name in names]


def run_to_end(client, text):
    file = client.files.create(file=text.encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, **JOB)
    wait_for(lambda: client.batches.retrieve(batch.id).status in ("completed", "failed"))
    return client.batches.retrieve(batch.id)


@pytest.mark.parametrize(
    ("write", "says"),
    [
        (json.dumps, "is one JSON array"),
        (partial(json.dumps, indent=2), "is one JSON array"),
        (lambda items: "[\n" + ",\n".join(map(json.dumps, items)) + "\n]\n", "is one JSON array"),
        (lambda items: "".join(json.dumps(each, indent=2) for each in items), "several lines"),
    ],
    ids=["array", "indented array", "an item a line", "indented objects"],
)
def test_json_that_is_not_in_lines_is_named(client, write, says):
    batch = run_to_end(client, write(requests("ab", max_tokens=1)))
    assert batch.status == "failed"
    assert says in batch.errors.data[0].message and "jq -c" in batch.errors.data[0].message


def test_a_result_is_one_line_to_splitlines(client):
    name = "a\u2028b\u2029c\x85d"
    batch = run_to_end(client, json.dumps(*requests([name], max_tokens=1)))
    (line,) = client.files.content(batch.output_file_id).text.splitlines()
    assert json.loads(line)["custom_id"] == name


@pytest.fixture
def fill_disk(monkeypatch):
    """After `fill_disk(True)`, SQLite cannot write."""

    class Database(sqlite3.Connection):
        full = False

        def execute(self, statement, *values):
            if self.full and statement.startswith(("REPLACE", "DELETE")):
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                raise error
            return super().execute(statement, *values)

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Database))
    return lambda full: setattr(Database, "full", full)


@pytest.fixture
async def local(tiny_llm, tmp_path, fill_disk, in_process, monkeypatch):
    """A client of a server in this process, which takes every request and answers none."""
    monkeypatch.setattr("vergence.frontend.http.server.show_activity", lambda: None)
    monkeypatch.setattr(
        "vergence.frontend.batches.answerer.Answerer.answer", lambda *_: asyncio.Future()
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    engine = AsyncEngine(tiny_llm, dtype="float32")
    serving = asyncio.create_task(serve(engine, ServerConfig(port=port, data_dir=str(tmp_path))))
    await eventually(lambda: engine.started)
    settings = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "none", "max_retries": 0}
    async with openai.AsyncOpenAI(
        http_client=httpx2.AsyncClient(trust_env=False), **settings
    ) as client:
        yield client
    serving.cancel()
    await asyncio.wait([serving])


async def test_on_a_full_disk_each_answer_matches_what_happened(local, fill_disk, tmp_path):
    upload = partial(local.files.create, file=json.dumps(*requests("a")).encode(), purpose="batch")
    file, spare = await upload(), await upload()
    create = partial(local.batches.create, input_file_id=file.id, **JOB)
    batch = await create()

    fill_disk(True)
    for call in (upload, create, partial(local.batches.cancel, batch.id)):
        with pytest.raises(openai.APIStatusError, match="disk is full"):
            await call()
    assert [each.cancelling_at for each in (await local.batches.list()).data] == [None]
    assert (await local.files.delete(spare.id)).deleted
    assert (await local.files.list()).data == [file]
    assert not (tmp_path / "files" / spare.id).exists()
    with pytest.raises(openai.NotFoundError):
        await local.files.retrieve(spare.id)

    fill_disk(False)
    assert (await local.batches.cancel(batch.id)).cancelling_at
