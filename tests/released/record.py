"""Records what the installed release offers and stores, for later code to be tested against.

With that release installed: PYTHONPATH=tests python tests/released/record.py tests/released/COMMIT
"""

import json
import subprocess
import sys
from pathlib import Path

from support import interface
from support.serving import CHAT, http, sdk, wait_for
from support.tiny import save_tiny_text_model
from vergence.bench.server import LocalServer

LINES = 24
BAD_LINE = 1  # so that a failure is among the stored results
FLAGS = ["--dtype", "float32", "--served-model-name", "tiny"]
SLOWLY = ["--max-num-seqs", "1", "--max-queued-requests", "2", "--num-speculative-tokens", "0"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}


def main(folder):
    model = save_tiny_text_model(folder / "model", **SIZES | HEADS)
    source = folder / "requests.jsonl"
    source.write_text("".join(json.dumps(_request(index)) + "\n" for index in range(LINES)))
    _record_jobs(folder, model, source)

    command = [sys.executable, "-Pm", "vergence.frontend.cli", "batch", source, "--model", model]
    subprocess.run([*command, *FLAGS, "-o", folder / "whole.jsonl"], timeout=120)
    half = folder / "half.jsonl"
    with subprocess.Popen([*command, *FLAGS, *SLOWLY, "-o", half]) as process:
        wait_for(lambda: half.exists() and _lines(half) >= LINES // 4)
        process.kill()
    assert _lines(half) < LINES


def _record_jobs(folder, model, source):
    """Leaves a data folder with a completed job and a half-done one, as after a power cut."""
    flags = [model, *FLAGS, *SLOWLY, "--data-dir", str(folder / "data")]
    with LocalServer(*flags) as server, sdk(server) as client, http(server) as web:
        described = {
            "python": interface.python_names(),
            "flags": interface.flags(),
            "routes": interface.routes(web),
            "metrics": interface.metrics(web),
            "modules": interface.modules(),
            "entry_points": interface.ENTRY_POINTS,
        }
        _save(folder / "interface.json", described)

        file = client.files.create(file=source, purpose="batch")
        job = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "9999d"}
        done = client.batches.create(**job, metadata={"état": "fini"})
        wait_for(lambda: client.batches.retrieve(done.id).status == "completed")
        listed = {"files": web.get("/v1/files").json(), "batches": web.get("/v1/batches").json()}
        _save(folder / "listed.json", listed)

        unfinished = client.batches.create(**job)
        output = folder / "data/files" / f"{unfinished.id.replace('batch_', 'file-')}-output"
        wait_for(lambda: output.exists() and _lines(output) >= LINES // 4)
        server.process.kill()
    assert _lines(output) < LINES - 1


def _request(index):
    messages = [{"role": "user", "content": f"What is {index}?"}]
    body = {"messages": messages, "max_tokens": 24, "ignore_eos": True, "temperature": 0}
    body |= {"temperature": 9} if index == BAD_LINE else {}
    return {"custom_id": f"request-{index}", "method": "POST", "url": CHAT, "body": body}


def _lines(path):
    return path.read_bytes().count(b"\n")


def _save(path, content):
    """One line for each entry of a section, so that the file can be searched."""
    sections = []
    for name, section in content.items():
        text = json.dumps(section)
        if isinstance(section, dict):
            entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
            text = "{\n" + ",\n".join(entries) + "\n}"
        sections.append(f'"{name}": {text}')
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
