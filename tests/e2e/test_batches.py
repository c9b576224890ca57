"""The Batch API and `vergence batch`, end to end, with kills in mid-run."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from PIL import Image

from support.rig import run_command
from support.serving import CHAT, sdk, wait_for
from vergence.bench.server import LocalServer

LINES = 2000
FLAGS = ["--dtype", "float32", "--served-model-name", "tiny"]


def body(content, **fields):
    messages = [{"role": "user", "content": content}]
    return {"model": "tiny", "messages": messages, "max_tokens": 3, "temperature": 0} | fields


def batch_file(bodies):
    lines = (
        {"custom_id": f"request-{index}", "method": "POST", "url": CHAT, "body": body}
        for index, body in enumerate(bodies)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def texts(output):
    """Each request's answer, in the batch file's order. Each must have exactly one."""
    results = sorted(map(json.loads, output.splitlines()), key=lambda result: result["line"])
    assert [each["custom_id"] for each in results] == [f"request-{i}" for i in range(len(results))]
    return [each["response"]["body"]["choices"][0]["message"]["content"] for each in results]


def command(*words):
    return [sys.executable, "-Pm", "vergence.frontend.cli", "batch", *map(str, words), *FLAGS]


@contextmanager
def started(*words):
    with subprocess.Popen(command(*words), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def questions():
    return [body(f"What is {index}?") for index in range(LINES)]


@pytest.mark.slow
def test_a_job_killed_twice_answers_every_line_once(tiny_llm, tmp_path, questions):
    flags = [tiny_llm, *FLAGS, "--data-dir", str(tmp_path), "--max-queued-requests", "16"]

    def kill_at(count):
        wait_for(lambda: client.batches.retrieve(job.id).request_counts.completed >= count)
        server.process.kill()
        assert sum(len(f.read_bytes().splitlines()) for f in tmp_path.glob("*/*-output")) < LINES

    with LocalServer(*flags) as server, sdk(server) as client:
        file = client.files.create(file=("in.jsonl", batch_file(questions)), purpose="batch")
        job = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        kill_at(300)
    with LocalServer(*flags) as server, sdk(server) as client:
        kill_at(900)
    with LocalServer(*flags) as server, sdk(server) as client:
        # The job must leave room in the queue, or these direct requests would get a 429.
        direct = [client.chat.completions.create(**question) for question in questions[::200]]
        wait_for(lambda: client.batches.retrieve(job.id).status == "completed", timeout_s=300)
        job = client.batches.retrieve(job.id)
        assert job.request_counts.to_dict() == {"total": LINES, "completed": LINES, "failed": 0}
        answers = texts(client.files.content(job.output_file_id).content)
        assert len(answers) == LINES
        assert answers[::200] == [each.choices[0].message.content for each in direct]

        endless = batch_file([body("Go on", max_tokens=4000, ignore_eos=True)] * 100)
        file = client.files.create(file=("in.jsonl", endless), purpose="batch")
        job = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        wait_for(lambda: client.batches.retrieve(job.id).status == "in_progress")
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Waiting for" not in server.log and "Traceback" not in server.log
    assert [file.read_bytes() for file in tmp_path.glob("*/*-error")] == [b""]


@pytest.mark.slow
def test_an_interrupted_command_resumes_and_answers_every_line_once(tiny_llm, tmp_path, questions):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(batch_file(questions))
    words = [source, "-o", output, "--model", tiny_llm, "--max-num-seqs", 4]

    def written():
        return output.read_bytes().count(b"\n") if output.exists() else 0

    for count, ending in [(200, signal.SIGKILL), (600, signal.SIGKILL), (1000, signal.SIGTERM)]:
        with started(*words) as process:
            wait_for(lambda count=count: written() >= count)
            process.send_signal(ending)
            log = process.communicate(timeout=60)[1]
        assert written() < LINES
        with output.open("ab") as file:
            file.write(b'{"id":"batch_req_torn')
    assert process.returncode == 128 + signal.SIGTERM and "again to resume" in log

    kept = output.read_bytes().removesuffix(b'{"id":"batch_req_torn')
    ended = subprocess.run(command(*words), capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0 and f"{LINES} answered and 0 failed" in ended.stderr
    assert output.read_bytes().startswith(kept)
    assert len(texts(output.read_bytes())) == LINES


def test_the_command_reads_local_images_and_retries_failures(
    tiny_vlm, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "work").mkdir()
    Image.new("RGB", (40, 40), "red").save(folder / "red.png")
    paths = ["red.png", "work/red.png", str(folder / "red.png"), "late.png"]
    pictures = [[{"type": "image_url", "image_url": {"url": path}}] for path in paths]
    (folder / "in.jsonl").write_bytes(batch_file(body(each, max_tokens=8) for each in pictures))
    words = ["work/in.jsonl", "-o", "out.jsonl", "--model", tiny_vlm, *FLAGS]

    assert run_command("batch", *words) == 3
    stderr = capfd.readouterr().err
    assert "3 answered and 1 failed" in stderr and "Line 4: " in stderr

    Image.new("RGB", (40, 40), "blue").save(folder / "late.png")
    assert run_command("batch", *words, "--retry-failed") == 0
    *red, blue = texts((tmp_path / "out.jsonl").read_bytes())
    assert red == [red[0]] * 3 and blue != red[0]

    assert run_command("batch", "out.jsonl", "-o", "work/in.jsonl", *FLAGS) == 1  # swapped
    assert "left as it is" in capfd.readouterr().err
