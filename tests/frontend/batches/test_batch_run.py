import asyncio
import codecs
import gc
import json
from contextlib import asynccontextmanager

import pytest

from support.serving import eventually
from vergence.frontend import errors
from vergence.frontend.batches import lines as lines_module
from vergence.frontend.batches.answerer import Answerer
from vergence.frontend.batches.batch_run import Batch
from vergence.frontend.batches.errors import BatchError
from vergence.frontend.batches.local import LocalAnswerer


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(engine, source, output):
    async def run(content=None, answerer=None, **options):
        if content is not None:
            source.write_bytes(content)
        async with Batch.open(source, output, **options) as batch:
            await batch.run(answerer or Answerer(engine, engine, "first", background=True))
        results = [json.loads(line) for line in output.read_bytes().splitlines()]
        assert batch.tally.settled == batch.tally.total == len(results)
        return sorted(results, key=lambda result: result["line"])

    return run


@asynccontextmanager
async def under_way(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def picture(url):
    return {"messages": [{"content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \t\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(b"\n", b"\n" + codecs.BOM_UTF8),
    ],
    ids=["bom", "crlf", "blank lines", "no last newline", "concatenated boms"],
)
async def test_a_resaved_file_is_the_same_as_the_clean_one(run, lines, output, resave):
    clean = await run(lines("abc"))
    output.unlink()
    resaved = await run(resave(lines("abc")))
    assert [each | {"line": 0} for each in resaved] == [each | {"line": 0} for each in clean]


@pytest.mark.parametrize(
    ("bad", "custom_id", "says"),
    [
        (b'{"custom_id": "x", ', None, "not valid JSON"),
        (b'{"custom_id": "\xe9"}', None, "UTF-8"),
        (b"[1]", None, "not a JSON object"),
        (b'{"body": {}}', None, "custom_id"),
        (b'{"custom_id": "a", "body": {}}', None, "'a' is already used by line 1"),
        (b'{"custom_id": "x", "url": "/v1/moderations", "body": {}}', "x", "/v1/moderations"),
        (b'{"custom_id": "x", "method": "GET", "body": {}}', "x", "method"),
        (b'{"custom_id": "x"}', "x", "body"),
        (b'{"custom_id": "x", "body": {"stream": true}}', "x", "cannot stream"),
        (b"[" * 5000, None, "nested"),
        (b"x" * 3_000_000, None, "longer than"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_line_fails_alone(run, lines, monkeypatch, engine, bad, custom_id, says):
    monkeypatch.setattr(lines_module, "MAX_LINE_BYTES", 10_000)
    first, failed, last = results = await run(lines("a") + b"\n" + bad + b"\n" + lines("b"))
    assert (first["error"], last["error"], last["line"]) == (None, None, 4)
    assert (failed["custom_id"], failed["error"]["line"]) == (custom_id, 3)
    assert failed["error"]["message"].startswith("Line 3: ") and says in failed["error"]["message"]
    assert await run() == results
    assert engine.asked == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "says"), [(b"\n\n", "is empty"), ("{}\n".encode("utf-16"), "as UTF-8")]
)
async def test_an_unreadable_file_makes_no_output(run, output, content, says):
    with pytest.raises(BatchError, match=says):
        await run(content)
    assert not output.exists()


@pytest.mark.parametrize("first", [b"[1]", b"{"])
async def test_a_bad_first_line_does_not_condemn_the_file(run, lines, first):
    results = await run(first + b"\n" + lines("a"))
    assert [bool(result["error"]) for result in results] == [True, False]


async def test_only_the_api_holds_an_open_lines_body(run, lines, engine):
    async def answer(path, body, *_):
        holders = [each for each in gc.get_referrers(body["messages"]) if isinstance(each, dict)]
        assert holders == [body]
        return await echo(path, body, *_)

    echo, engine.answer = engine.answer, answer
    engine.refusals = [errors.ServerOverloaded("Not yet.")]
    (result,) = await run(lines("a", **picture("x")))
    assert result["response"]["body"]["echo"]["messages"] == picture("x")["messages"]


async def test_it_resumes_from_an_output_torn_anywhere(run, lines, output, engine):
    whole, text = await run(lines("ab")), output.read_bytes()
    middle = text.index(b"\n")
    for size in [*range(20), *range(middle - 2, middle + 20), len(text) - 2, len(text) - 1]:
        output.write_bytes(text[:size])
        engine.asked.clear()
        assert await run() == whole
        assert len(engine.asked) == (size < middle) + (size < len(text) - 1)


async def test_lines_may_be_added_and_moved(run, lines, engine):
    await run(lines("ab"))
    assert len(await run(lines("cba"))) == 3
    assert engine.asked == ["a", "b", "c"]


@pytest.mark.parametrize(
    "foreign",
    [
        b"notes",
        b"{}",
        b'{"id":"batch_req_1","custom_id":"a","response":null,"error":null}',
        b'{"id": "batch_req_1", "custom_id": "a", "resp',
        b'{"id":"batch_req_1\nmore\n',
    ],
)
async def test_another_file_is_left_alone(run, lines, output, foreign):
    output.write_bytes(foreign)
    with pytest.raises(BatchError, match=r"Line 1 .* is not a result"):
        await run(lines("a"), retry_failed=True)
    assert output.read_bytes() == foreign


async def test_the_input_cannot_be_the_output(run, lines, source, output):
    output.symlink_to(source)
    with pytest.raises(BatchError, match="is not a result"):
        await run(lines("a"))
    assert source.read_bytes() == lines("a")


async def test_answers_to_other_requests_or_by_another_model_are_refused(
    run, lines, output, engine
):
    await run(lines("a") + b"bad\n")
    before = output.read_bytes()
    with pytest.raises(BatchError, match="result for 'a' that matches no line"):
        await run(lines("a", seed=1), retry_failed=True)
    with pytest.raises(BatchError, match="another model"):
        await run(
            lines("ab"), Answerer(engine, engine, "other", background=False), retry_failed=True
        )
    assert output.read_bytes() == before


async def test_an_input_that_changes_while_it_runs_stops_the_run(engine, lines, source, output):
    source.write_bytes(lines("a", padding="x" * 100_000))
    async with Batch.open(source, output) as batch:
        source.write_bytes(lines("b"))
        with pytest.raises(BatchError, match="changed at line 1"):
            await batch.run(Answerer(engine, engine, "first", background=True))
    assert not engine.asked


async def test_failed_lines_run_again_only_when_asked(run, lines, engine, output, tmp_path):
    engine.refusals = [errors.ImageFetchFailed("Gone.")]
    failed, _, _ = await run(lines("ab") + b"typo\n")
    assert failed["response"]["status_code"] == 400
    assert failed["response"]["body"]["error"]["code"] == failed["error"]["code"]
    with pytest.raises(BatchError, match="--retry-failed"):
        await run(lines("abc"))
    output.chmod(0o640)
    assert [result["error"] for result in await run(retry_failed=True)] == [None] * 3
    assert engine.asked == ["a", "b", "a", "c"]
    assert output.stat().st_mode & 0o777 == 0o640
    assert len(list(tmp_path.iterdir())) == 2


async def test_an_output_has_one_writer_even_after_it_is_rewritten(run, lines, engine):
    await run(b"typo\n")
    engine.stalled = {"a"}
    async with under_way(run(lines("a"), retry_failed=True)):
        await eventually(lambda: engine.asked)
        with pytest.raises(BatchError, match="Another run is writing"):
            await run()


@pytest.mark.parametrize(
    ("refusals", "code"),
    [
        ([errors.ServerOverloaded, errors.EngineUnavailable, errors.RequestTimeout], None),
        ([errors.RequestTimeout] * 3, "request_timeout"),
        ([errors.EngineCrashed], "engine_crashed"),
        ([KeyError], "engine_crashed"),
    ],
)
async def test_only_a_lasting_refusal_is_an_answer(run, lines, engine, refusals, code):
    engine.refusals = [refusal("No.") for refusal in refusals]
    (result,) = await run(lines("a"))
    assert (result["error"] or {}).get("code") == code


@pytest.mark.parametrize(
    ("body", "at_once"),
    [({}, 10), ({"n": 4}, 2), ({"images": ["x"] * 4}, 3), (picture("x") | {"n": 99}, 1)],
)
async def test_half_of_each_budget_is_left_to_others(run, lines, engine, body, at_once):
    engine.stalled = names = list("abcdefghijklmnopqrstuvwxyz")
    async with under_way(run(lines(names, **body))):
        await eventually(lambda: engine.open_requests >= at_once)
        await asyncio.sleep(0.1)  # room for one too many to show
        assert engine.open_requests == at_once
    assert engine.open_requests == 0


async def test_relative_paths_start_at_the_file_or_else_here(
    run, lines, engine, tmp_path, monkeypatch
):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    for path in (tmp_path / "a.png", here / "b.png", tmp_path / "c.png", here / "c.png"):
        path.touch()
    content = b"".join(lines(name, **picture(f"{name}.png")) for name in "abc")
    content += lines("d", images=["a.png", "A" * 1000])
    a, b, c, d = await run(content, LocalAnswerer(engine, engine, "first", tmp_path))
    a, b, d = (result["response"]["body"] for result in (a, b, d))
    assert a["echo"]["messages"] == picture(str(tmp_path / "a.png"))["messages"]
    assert b["echo"]["messages"] == picture("b.png")["messages"]
    assert "could be" in c["error"]["message"]
    assert d["echo"]["images"] == [str(tmp_path / "a.png"), "A" * 1000]
    assert a["options"] == {"background": False, "trusted": True}
