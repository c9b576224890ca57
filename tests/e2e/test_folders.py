"""`vergence batch PATH... --prompt TEXT`."""

import json
import os
from pathlib import Path

import pytest

from support.clips import clip
from support.pdfs import pdf, scan
from support.photos import ask, encoded, noise
from support.rig import run_command
from support.serving import CHAT
from vergence.frontend.batches.corpus import Input
from vergence.frontend.batches.corpus_requests import Question, lines_for

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False


@pytest.fixture
def batch(tiny_vlm, tmp_path, monkeypatch, capsys):
    """Runs in a new folder. Returns the status, the results by custom_id, and the messages."""
    monkeypatch.chdir(tmp_path)

    def run(*words, prompt="Read."):
        flags = ["--model", tiny_vlm, "--dtype", "float32", "-o", "out.jsonl", "--max-tokens", 6]
        status = run_command("batch", *flags, *words, *["--prompt", prompt] * bool(prompt))
        lines = Path("out.jsonl").read_text().splitlines() if Path("out.jsonl").exists() else []
        results = {each["custom_id"]: each for each in map(json.loads, lines)}
        assert len(results) == len(lines)
        return status, results, capsys.readouterr().err

    return run


def save(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def text_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


def test_a_folder_as_people_have_it(batch, web, caplog):
    def answer(seed):
        body = {"messages": ask("Read.", noise(seed)), "temperature": 0, "max_tokens": 6}
        return web.post(CHAT, json=body).json()["choices"][0]["message"]["content"]

    tiff = encoded(noise(4), "TIFF", save_all=True, append_images=[noise(5)])
    save(
        {
            "in/Été 2024/IMG 1.PNG": encoded(noise(1)),
            "in/a/b/Report.Pdf": scan(noise(2), noise(3)),
            "in/fax.tif": tiff,
            "in/one.tiff": encoded(noise(6), "TIFF"),
            os.fsdecode(b"in/caf\xe9 100%.png"): encoded(noise(7)),
            "in/locked.pdf": pdf(lambda canvas: None, encrypt="secret"),
            "in/empty.jpg": b"",
            "in/clip.MP4": clip(),
        }
    )
    save(dict.fromkeys(["in/._a.png", "in/.git/a.png", "in/Thumbs.db", "in/a.docx"], b"x"))
    Path("in/a/loop").symlink_to("..")
    status, results, messages = batch("in", "in/fax.tif", "--text-dir", "in/text")

    expected = ["Été 2024/IMG 1.PNG", "a/b/Report.Pdf#page=1", "a/b/Report.Pdf#page=2"]
    expected += ["fax.tif#page=1", "fax.tif#page=2", "one.tiff", "caf\\xe9 100%.png"]
    for seed, name in enumerate(expected, start=1):
        assert text_of(results.pop(f"in/{name}")) == answer(seed)
    errors = {name: each["error"] and each["error"]["message"] for name, each in results.items()}
    assert errors.pop("in/locked.pdf").startswith("in/locked.pdf: The PDF is encrypted")
    assert errors.pop("in/empty.jpg").startswith("in/empty.jpg: The file (0 bytes) is empty")
    assert list(errors) == ["in/clip.MP4"]
    assert status == 3 and "reached the token limit" in messages
    assert "Passing over 1 file(s)" in caplog.text and "1 .docx" in caplog.text
    pages = Path("in/text/a/b/Report.Pdf.txt").read_bytes().decode().split("\f")
    assert pages == [answer(seed).strip().replace("\f", "\n") + "\n" for seed in (2, 3)]
    assert not Path("in/text/locked.pdf.txt").exists()


def test_resuming_answers_only_what_is_new_and_never_mixes_up(batch):
    save({"in/b.pdf": scan(noise(1), noise(2), noise(3)), "in/bad.png": b"?"})
    _, first, _ = batch("in/b.pdf#page=2-", "in/bad.png")
    assert sorted(first) == ["in/b.pdf#page=2", "in/b.pdf#page=3", "in/bad.png"]

    save({"in/a.png": encoded(noise(4)), "in/bad.png": encoded(noise(5))})
    assert "Pass --retry-failed" in batch("in")[2]
    status, results, messages = batch("in", "--retry-failed", "--text-dir", "text")
    assert (status, len(results)) == (0, 5) and "This run did 3 " in messages
    assert results["in/b.pdf#page=2"] == first["in/b.pdf#page=2"]
    assert Path("text/b.pdf.txt").read_text().count("\f") == 2

    assert "the prompt or a sampling flag is new" in batch("in", prompt="Other.")[2]
    save({"in/a.png": encoded(noise(6))})
    status, unchanged, messages = batch("in")
    assert (status, unchanged) == (1, results) and "'in/a.png'" in messages


def test_a_page_that_fails_leaves_a_note_in_its_place(batch):
    sizes = [(72, 36), (14400, 14400), (72, 36)]
    save({"a.pdf": pdf(*(lambda canvas, size=size: canvas.setPageSize(size) for size in sizes))})
    assert batch("a.pdf", "--text-dir", "text")[0] == 3
    pages = Path("text/a.pdf.txt").read_text().split("\f")
    assert len(pages) == 3 and pages[1].startswith("[Not read: a.pdf#page=2: Page 2 would have")


def test_a_schema_as_windows_saves_it_and_one_that_cannot_be_used(batch):
    save({"a.png": encoded(noise(1)), "schema.json": json.dumps(SCHEMA).encode("utf-16")})
    status, results, messages = batch("a.png", "--json-schema", '{"type": "text"}')
    assert (status, results) == (1, {}) and "text" in messages
    status, results, _ = batch("a.png", "--json-schema", "schema.json", "--max-tokens", 200)
    assert status == 0 and json.loads(text_of(results["a.png"])).keys() == {"ok"}


@pytest.mark.parametrize(
    ("words", "prompt", "says"),
    [
        (["."], "", "--prompt TEXT"),
        (["a.jsonl"], "", "need --prompt"),
        (["a.jsonl"], "Read.", "is a batch file"),
        (["missing"], "Read.", "neither a file nor a folder"),
        (["."], "Read.", "no image, PDF or video"),
        ([".", "--top-p", "7"], "Read.", "top_p"),
        ([".", "--json-schema", "none.json"], "Read.", "No such file"),
    ],
)
def test_mistakes_show_before_the_model_loads(batch, words, prompt, says):
    status, results, messages = batch(*words, "--model", "/no/model", prompt=prompt)
    assert status in (1, 2) and not results and says in messages


def test_the_line_that_stored_results_are_matched_by_never_changes():
    each = Input("in/é.pdf", digest="0f", pages=[2])
    (line,) = lines_for(each, Question("Read.", "Be brief.", {"temperature": 0.0, "seed": 1}))
    assert line.decode() == (
        '{"body":{"messages":[{"content":"Be brief.","role":"system"},{"content":[{"pages":2,'
        '"path":"in/é.pdf","type":"image","uuid":"0f"},{"text":"Read.","type":"text"}],'
        '"role":"user"}],"seed":1,"temperature":0.0},"custom_id":"in/é.pdf#page=2"}\n'
    )
