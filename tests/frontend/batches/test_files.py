import asyncio
import errno
import os
import shutil
from types import SimpleNamespace

import openai
import pytest

from support.serving import eventually
from vergence.frontend.batches import jobs
from vergence.frontend.http import upload

FORM = {"content-type": "multipart/form-data; boundary=B"}
PURPOSE = b'--B\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
FILE = b'--B\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\ncontent\r\n'
END = b"--B--\r\n"


async def add(client, content=b"{}", name="in.jsonl", **options):
    return await client.files.create(file=(name, content), purpose="batch", **options)


async def test_a_file_comes_back_as_it_was_sent(client, data_dir):
    content = os.urandom(3 << 20) + b"\r\n--"
    file = await add(client, content, "../请求 1.jsonl")
    assert (file.filename, file.bytes, file.purpose) == ("../请求 1.jsonl", len(content), "batch")
    assert await client.files.wait_for_processing(file.id) == file
    assert (await client.files.content(file.id)).content == content
    assert (await client.files.delete(file.id)).deleted
    assert not list((data_dir / "files").iterdir())
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError, match=file.id):
            await call(file.id)


async def test_a_form_may_be_split_anywhere_and_in_any_order(client, monkeypatch):
    monkeypatch.setattr(upload, "WRITE_BYTES", 1)

    async def bytewise():
        for byte in FILE + PURPOSE + END:
            yield bytes([byte])

    file = (await client.web.post("/v1/files", content=bytewise(), headers=FORM)).json()
    assert (await client.files.content(file["id"])).content == b"content"


async def test_paging_survives_deleting_as_one_goes(client):
    ids = [(await add(client)).id for _ in range(5)]
    assert [file.id async for file in client.files.list(limit=2, order="asc")] == ids
    assert not (await client.files.list(purpose="batch_output")).data
    deleted = [(await client.files.delete(f.id)).id async for f in client.files.list(limit=2)]
    assert deleted == ids[::-1]
    assert (await client.web.get("/v1/files?limit=many")).json()["error"]["param"] == "limit"


async def test_a_file_expires_only_if_asked(serving, monkeypatch, data_dir):
    monkeypatch.setattr(jobs, "UPKEEP_EVERY_S", 0.02)
    async with serving() as client:
        kept = await add(client)
        brief = await add(client, expires_after={"anchor": "created_at", "seconds": 1})
        assert (kept.expires_at, brief.expires_at) == (None, brief.created_at + 1)
        await eventually(lambda: not (data_dir / "files" / brief.id).exists())
        assert (await client.files.list()).data == [kept]


@pytest.mark.parametrize(
    ("form", "status", "says"),
    [
        (PURPOSE + FILE, 400, "cut off"),
        (PURPOSE + END, 400, "no field `file`"),
        (FILE + END, 400, "purpose"),
        (PURPOSE.replace(b"batch", b"fine-tune") + FILE + END, 400, "purpose"),
        (PURPOSE + FILE + FILE + END, 400, "two files"),
        (b"{}", 400, "multipart form"),
        (PURPOSE.replace(b"batch", b"x" * 70_000) + FILE + END, 413, "outside the field"),
        (PURPOSE + FILE.replace(b"content", b"x" * 100_001) + END, 413, "limit is 100000"),
    ],
    ids=lambda value: str(value)[-20:],
)
async def test_a_bad_upload_leaves_nothing(client, data_dir, monkeypatch, form, status, says):
    monkeypatch.setattr(upload, "MAX_FILE_BYTES", 100_000)
    response = await client.web.post("/v1/files", content=form, headers=FORM)
    assert response.status_code == status
    assert says in response.json()["error"]["message"]
    assert not list((data_dir / "files").iterdir())


async def test_a_stalled_upload_ends(client, data_dir, monkeypatch):
    async def stalling():
        yield PURPOSE + FILE
        await asyncio.Future()

    monkeypatch.setattr("vergence.frontend.http.transfer.BODY_TIMEOUT_S", 0.1)
    response = await client.web.post("/v1/files", content=stalling(), headers=FORM)
    assert response.json()["error"]["code"] == "request_timeout"
    assert not list((data_dir / "files").iterdir())


@pytest.mark.regression
async def test_silent_uploads_give_way_to_another(client, data_dir):
    async def silent():
        yield PURPOSE
        waiting.append(True)
        await asyncio.Future()

    waiting = []
    posts = [client.web.post("/v1/files", content=silent(), headers=FORM) for _ in range(16)]
    tasks = list(map(asyncio.create_task, posts))
    try:
        await eventually(lambda: len(waiting) == 16)
        assert (await add(client)).bytes == 2
        (dropped,), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert dropped.result().status_code == 429
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@pytest.mark.parametrize("foreseen", [True, False])
async def test_a_full_disk_is_named(client, data_dir, monkeypatch, foreseen):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if foreseen:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    else:
        monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(openai.APIStatusError, match="--data-dir") as refusal:
        await add(client)
    assert (refusal.value.status_code, refusal.value.code) == (507, "disk_full")
    assert not list((data_dir / "files").iterdir())
