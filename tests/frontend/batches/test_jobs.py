import asyncio
import errno
import json
import sqlite3
from contextlib import closing

import openai
import pytest

from vergence.engine.errors import StartupError
from vergence.frontend.batches import job_runner
from vergence.frontend.batches.results import ResultFile

CHAT = "/v1/chat/completions"


async def submit(client, content, **options):
    file = await client.files.create(file=("in.jsonl", content), purpose="batch")
    options = {"endpoint": CHAT, "completion_window": "24h"} | options
    return await client.batches.create(input_file_id=file.id, **options)


async def until(client, batch_id, condition):
    async with asyncio.timeout(60):
        while not condition(batch := await client.batches.retrieve(batch_id)):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return batch


async def ended(client, batch_id):
    running = ("validating", "in_progress", "cancelling")
    return await until(client, batch_id, lambda batch: batch.status not in running)


async def results(client, file_id):
    lines = (await client.files.content(file_id)).content.splitlines()
    found = {result["custom_id"]: result for result in map(json.loads, lines)}
    assert len(found) == len(lines)
    return found


async def half_done(client, engine, lines, **options):
    engine.stalled = {"b"}
    batch = await submit(client, lines("ab"), **options)
    return await until(client, batch.id, lambda batch: batch.request_counts.completed)


async def test_a_batch_gives_an_output_and_an_error_file(client, lines):
    other_endpoint = lines("c").replace(b"/chat", b"")
    lifetime = {"anchor": "created_at", "seconds": 3600}
    content = lines("ab") + other_endpoint
    batch = await submit(client, content, metadata={"k": "值"}, output_expires_after=lifetime)
    assert (batch.status, batch.expires_at) == ("validating", batch.created_at + 86400)
    batch = await ended(client, batch.id)
    openai.types.Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.metadata, batch.errors) == ("completed", {"k": "值"}, None)
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 2, "failed": 1}
    assert (batch.usage.total_tokens, batch.usage.input_tokens_details.cached_tokens) == (10, 2)
    assert batch.usage.output_tokens_details.reasoning_tokens == 2
    answers = await results(client, batch.output_file_id)
    assert answers.keys() == {"a", "b"}
    assert answers["a"]["response"]["body"]["options"] == {"background": True, "trusted": False}
    assert (await results(client, batch.error_file_id))["c"]["error"]["param"] == "url"
    output = await client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at) == ("batch_output", batch.completed_at + 3600)
    with pytest.raises(openai.ConflictError, match="completed"):
        await client.batches.cancel(batch.id)
    with pytest.raises(openai.BadRequestError, match="batch_output"):
        await client.batches.create(input_file_id=output.id, endpoint=CHAT, completion_window="24h")


async def test_batches_are_listed_newest_first(client, lines):
    ids = [(await submit(client, lines("a"))).id for _ in range(5)]
    assert [batch.id async for batch in client.batches.list(limit=2)] == ids[::-1]
    assert (await ended(client, ids[-1])).error_file_id is None


@pytest.mark.parametrize(
    "options",
    [
        {"endpoint": "/v1/moderations"},
        {"completion_window": "soon"},
        {"metadata": {str(key): "" for key in range(17)}},
    ],
)
async def test_a_bad_field_is_named(client, lines, options):
    with pytest.raises(openai.BadRequestError) as refusal:
        await submit(client, lines("a"), **options)
    assert [refusal.value.param] == list(options)


async def test_an_empty_file_fails_the_batch(client):
    batch = await ended(client, (await submit(client, b"\n")).id)
    assert batch.status == "failed" and batch.failed_at
    assert "empty" in batch.errors.data[0].message


async def test_cancelling_keeps_the_answers(client, engine, lines):
    running, queued = await half_done(client, engine, lines), await submit(client, lines("xy"))
    with pytest.raises(openai.ConflictError, match=running.id):
        await client.files.delete(running.input_file_id)
    for batch, unanswered in ((queued, {"x", "y"}), (running, {"b"})):
        assert (await client.batches.cancel(batch.id)).status == "cancelling"
        batch = await ended(client, batch.id)
        assert batch.status == (await client.batches.cancel(batch.id)).status == "cancelled"
        failures = await results(client, batch.error_file_id)
        assert failures.keys() == unanswered
        assert {each["error"]["code"] for each in failures.values()} == {"batch_cancelled"}
    assert (await results(client, batch.output_file_id)).keys() == {"a"}
    assert engine.open_requests == 0


async def test_a_batch_expires(client, engine, lines):
    engine.stalled = {"a"}
    batch = await ended(client, (await submit(client, lines("a"), completion_window="1s")).id)
    assert batch.status == "expired" and batch.expired_at
    failure = (await results(client, batch.error_file_id))["a"]
    assert (failure["response"], failure["error"]["code"]) == (None, "batch_expired")


async def test_a_full_disk_holds_a_batch_up(client, lines, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(job_runner, "STORAGE_RETRY_S", 0.02)
    with monkeypatch.context() as disk:
        disk.setattr(ResultFile, "_write", no_space)
        batch = await until(client, (await submit(client, lines("ab"))).id, lambda b: b.errors)
        assert (batch.status, batch.errors.data[0].code) == ("in_progress", "disk_full")
    batch = await ended(client, batch.id)
    assert (batch.status, batch.errors, batch.request_counts.completed) == ("completed", None, 2)


async def test_a_batch_waits_for_its_own_model(serving, engine, lines):
    async with serving(None) as client:
        batch = await half_done(client, engine, lines)
    engine.stalled, engine.asked = set(), []
    engine.weights.write_bytes(b"tuned")
    async with serving(None) as client:
        batch = await until(client, batch.id, lambda batch: batch.errors)
        assert (batch.status, batch.errors.data[0].code) == ("in_progress", "model_changed")
    engine.weights.write_bytes(b"first")
    async with serving(None) as client:
        batch = await ended(client, batch.id)
        assert (await results(client, batch.output_file_id)).keys() == {"a", "b"}
    assert engine.asked == ["b"]


async def test_a_named_folder_has_one_server(client, serving):
    with pytest.raises(StartupError, match="Another server holds"):
        async with serving():
            pass


async def test_the_default_folder_goes_to_whoever_uses_it_first(serving, data_dir):
    async with serving(None) as second:
        async with serving(None) as first:
            assert not data_dir.exists()
            file = await first.files.create(file=b"{}", purpose="batch")
            with pytest.raises(openai.ConflictError, match="its own --data-dir"):
                await second.batches.list()
        async with serving(None):  # with no work to resume, it leaves the folder free
            assert (await second.files.list()).data == [file]


async def test_a_newer_folder_is_refused_and_left_alone(serving, data_dir):
    data_dir.mkdir()
    with closing(sqlite3.connect(database := data_dir / "batches.sqlite3")) as connection:
        connection.execute("PRAGMA user_version = 999")
    before = database.read_bytes()
    with pytest.raises(StartupError, match=r"version 999.*Upgrade"):
        async with serving():
            pass
    async with serving(None) as client:
        with pytest.raises(openai.InternalServerError, match="version 999"):
            await client.files.list()
    assert database.read_bytes() == before


# A folder as the first release left it when it was killed. Never edit these three.
VERSION_1_SQL = """
CREATE TABLE files (
    id TEXT PRIMARY KEY, filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL, expires_at INTEGER
);
CREATE TABLE batches (
    id TEXT PRIMARY KEY, endpoint TEXT NOT NULL, input_file_id TEXT NOT NULL,
    model_names TEXT NOT NULL, checkpoint TEXT NOT NULL, completion_window TEXT NOT NULL,
    output_lifetime_s INTEGER, metadata TEXT, created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL, started_at INTEGER, cancelling_at INTEGER, ended_at INTEGER,
    outcome TEXT, output_file_id TEXT, error_file_id TEXT, tally TEXT NOT NULL, problem TEXT
);
CREATE INDEX unfinished_batches ON batches (input_file_id) WHERE outcome IS NULL;
INSERT INTO files VALUES ('file-01', 'in.jsonl', 'batch', 76, 1700000000, NULL);
INSERT INTO batches VALUES (
    'batch_02', '/v1/chat/completions', 'file-00', '["echo"]', 'd475da3f4783bd58', '24h', NULL,
    NULL, 1700000000, 1700086400, NULL, NULL, 1700000001, 'failed', NULL, NULL,
    '{"total":0,"completed":0,"failed":0,"input_tokens":0,"cached_tokens":0,"output_tokens":0}',
    '{"code":"invalid_file","message":"Empty.","param":null,"line":null}'
), (
    'batch_03', '/v1/chat/completions', 'file-01', '["echo"]', 'd475da3f4783bd58', '24h', 3600,
    '{"k":"v"}', 1700000000, 99999999999, 1700000001, NULL, NULL, NULL, NULL, NULL,
    '{"total":2,"completed":0,"failed":0,"input_tokens":0,"cached_tokens":0,"output_tokens":0}',
    NULL
);
PRAGMA user_version = 1;
"""
VERSION_1_INPUT = '{"custom_id":"a","body":{"user":"a"}}\n{"custom_id":"b","body":{"user":"b"}}\n'
VERSION_1_OUTPUT = (
    '{"id":"batch_req_b403fbdf101ad09aeceb2189c58dc679","custom_id":"a","response":'
    '{"status_code":200,"request_id":"batch_req_b403fbdf101ad09aeceb2189c58dc679","body":'
    '{"usage":{"prompt_tokens":100,"completion_tokens":10,"total_tokens":110,'
    '"prompt_tokens_details":{"cached_tokens":0,"image_tokens":0}}}},'
    '"error":null,"line":1,"checkpoint":"d475da3f4783bd58"}\n{"id":"batch_req_7'
)


async def test_a_folder_of_version_1_opens_and_resumes(serving, engine, data_dir):
    (files := data_dir / "files").mkdir(parents=True)
    with closing(sqlite3.connect(data_dir / "batches.sqlite3")) as connection:
        connection.executescript(VERSION_1_SQL)
    (files / "file-01").write_text(VERSION_1_INPUT)
    (files / "file-03-output").write_text(VERSION_1_OUTPUT)
    (files / "file-04.partial").write_text("an upload that was cut off")
    async with serving() as client:
        assert (await client.batches.retrieve("batch_02")).errors.data[0].message == "Empty."
        batch = await until(client, "batch_03", lambda batch: batch.completed_at or batch.errors)
        assert (batch.errors, batch.metadata, batch.usage.total_tokens) == (None, {"k": "v"}, 115)
        assert (await results(client, batch.output_file_id)).keys() == {"a", "b"}
    assert engine.asked == ["b"]
    assert sorted(path.name for path in files.iterdir()) == ["file-01", "file-03-output"]
