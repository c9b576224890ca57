"""What a release stored opens whole, and its unfinished work is carried on."""

import json
import shutil
import subprocess
import sys

from support.interface import losses
from support.serving import http, sdk, wait_for


def outcomes(*outputs):
    """Each request's text or error code. It must have exactly one result."""
    results = [json.loads(line) for output in outputs for line in output.splitlines()]
    by_id = {each["custom_id"]: _outcome(each) for each in results}
    assert len(by_id) == len(results)
    return by_id


def _outcome(result):
    if result["error"]:
        return result["error"]["code"]
    return result["response"]["body"]["choices"][0]["message"]["content"]


def test_files_and_ended_jobs_read_as_they_did(recorded, upgraded):
    listed = json.loads((recorded / "listed.json").read_text())
    with http(upgraded) as web:
        for kind, page in listed.items():
            for record in page["data"]:
                assert list(losses(record, web.get(f"/v1/{kind}/{record['id']}").json())) == []
        for file in listed["files"]["data"]:
            stored = (recorded / "data/files" / file["id"]).read_bytes()
            assert web.get(f"/v1/files/{file['id']}/content").content == stored


def test_an_unfinished_job_is_resumed(recorded, upgraded):
    expected = outcomes((recorded / "whole.jsonl").read_bytes())
    with sdk(upgraded) as client:
        newest, _ = client.batches.list().data
        wait_for(lambda: client.batches.retrieve(newest.id).status == "completed")
        job = client.batches.retrieve(newest.id)
        output = client.files.content(job.output_file_id).content
        errors = client.files.content(job.error_file_id).content
    before = (recorded / "data/files" / job.output_file_id).read_bytes()
    assert before and output.startswith(before) and output != before
    assert outcomes(output, errors) == expected
    assert job.request_counts.to_dict() == {"total": 24, "completed": 23, "failed": 1}


def test_a_half_done_output_is_resumed(recorded, tmp_path):
    output = shutil.copy(recorded / "half.jsonl", tmp_path / "out.jsonl")
    before = output.read_bytes()
    command = [sys.executable, "-Pm", "vergence.frontend.cli", "batch", recorded / "requests.jsonl"]
    command += ["-o", output, "--model", recorded / "model", "--dtype", "float32"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 3 and "23 answered and 1 failed" in ended.stderr
    after = output.read_bytes()
    assert before and after.startswith(before) and after != before
    assert outcomes(after) == outcomes((recorded / "whole.jsonl").read_bytes())
