"""`vergence chat`, through pipes and a pseudo-terminal, on its own engine and on a server."""

import json
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time
from collections import namedtuple
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from support.pdfs import scan
from support.photos import ask, noise
from support.rig import run_command
from support.serving import CHAT, has_exited, is_at_rest, wait_for, with_faults
from vergence.frontend.cli.terminal import printable

COMMAND = [sys.executable, "-Pm", "vergence.frontend.cli", "chat"]
GREEDY = ["--temperature", "0", "--max-tokens", "12"]
ENVIRONMENT = {
    "no_proxy": "*",
    "PYTHONUTF8": "1",
    "TERM": "xterm",
    "INPUTRC": os.devnull,
    "NO_COLOR": "",
}
UP, CTRL_A, CTRL_C, CTRL_D = "\x1b[A", "\x01", "\x03", "\x04"
# Makes standard input the controlling terminal, which is what turns Ctrl-C into a signal.
EXEC_IN_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"

Output = namedtuple("Output", "out err")


class Terminal:
    """Drives a process through the master side of its pseudo-terminal."""

    def __init__(self, master, process):
        self.process = process
        self._master = master
        self._unread = b""

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, pattern):
        """Reads output until the pattern matches. Strips escape codes and carriage returns."""
        deadline = time.monotonic() + 180
        while not (found := re.search(pattern.encode(), self._unread)):
            assert time.monotonic() < deadline, self._unread
            if select.select([self._master], [], [], 1)[0]:
                self._unread += os.read(self._master, 1 << 16)
        seen, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return re.sub(r"\x1b\[[?\d;]*[a-zA-Z]|\r", "", seen.decode(errors="replace"))

    def prompt(self):
        return self.until(">>> ")

    def interrupt(self):
        """Sends Ctrl-C once the process sleeps: readline misses one that comes just before."""
        wait_for(lambda: self.process.status() == psutil.STATUS_SLEEPING)
        self.type(CTRL_C)
        return self.prompt()

    def enter(self, keys):
        self.type(f"{keys}\r")
        self.until("\n")
        return self.prompt()


@contextmanager
def terminal(*flags, env=os.environ):
    master, slave = os.openpty()
    command = [sys.executable, "-c", EXEC_IN_TERMINAL, *COMMAND, *flags]
    with psutil.Popen(command, stdin=slave, env=env | ENVIRONMENT) as process:
        os.close(slave)
        try:
            yield Terminal(master, process)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            os.close(master)


@pytest.fixture
def piped(capsys, monkeypatch, tmp_path):
    """Runs the command in this process with `text` as stdin. Returns status, stdout and stderr."""

    def run(*flags, text=b""):
        (tmp_path / "input").write_bytes(text)
        monkeypatch.setenv("no_proxy", "*")
        with (tmp_path / "input").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return run_command("chat", *flags), *capsys.readouterr()

    return run


def piped_in_a_subprocess(*flags, text):
    result = subprocess.run(
        [*COMMAND, *flags],
        input=text,
        capture_output=True,
        env=os.environ | ENVIRONMENT,
        timeout=300,
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()


@pytest.fixture
def image(tmp_path):
    noise(81).save(path := tmp_path / "my photo.png")
    return path


@pytest.fixture
def api_answer(web):
    """The HTTP API's answer to some messages, and its prompt length as the chat prints it."""

    def answer(messages):
        whole = web.post(CHAT, json={"messages": messages, "temperature": 0, "max_tokens": 12})
        text = whole.json()["choices"][0]["message"]["content"].lstrip()
        return text, f"{whole.json()['usage']['prompt_tokens']} tokens in"

    return answer


@contextmanager
def fake_server(*events):
    """Streams these events, which the tiny model could not produce. Its API key is "right"."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200 if self.headers["authorization"] == "Bearer right" else 401)
            self.end_headers()
            counts = json.dumps({"count": 0, "max_model_len": 1, "tokens": [], "images": []})
            stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
            self.wfile.write((stream if self.path == CHAT else counts).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_one_answer_from_piped_text_a_prompt_and_images(tiny_vlm, server, api_answer, image, piped):
    flags = ["--image", image, "--image", image, "--prompt", "What?", "--system", "Be brief."]
    question = ask("Notes é\n\nWhat?", noise(81), noise(81))
    text, length = api_answer([{"role": "system", "content": "Be brief."}, *question])
    for run, engine in [
        (piped, [tiny_vlm, "--dtype", "float32"]),
        (piped_in_a_subprocess, ["alias", "--url", f"{server.url}/v1/"]),
    ]:
        status, output, stderr = run(*engine, *flags, *GREEDY, text="Notes é\n".encode())
        assert (status, output) == (0, f"{printable(text)}\n"), stderr
        assert length in stderr
        assert "12 out | first token in" in stderr


@pytest.mark.slow
def test_a_chat_in_a_terminal(tiny_vlm, api_answer, image, tmp_path):
    flags = [tiny_vlm, "--dtype", "float32", "--max-model-len", "400", *GREEDY]
    (document := tmp_path / "notes.png").write_text("%PDF-1.4")
    with terminal(*flags, "--image", document, env=with_faults(tmp_path)) as chat:
        assert re.search("notes.png: The PDF is cut off or damaged", chat.prompt())
        assert "/image FILE" in chat.enter("/help")
        assert "The commands are" in chat.enter("/nonsense")
        assert "No such file" in chat.enter("/image missing.png")
        assert "my photo.png: 94 tokens" in chat.enter(f"/image {tmp_path}/my\t")
        image.unlink()  # /image has read it already

        messages = ask("What is this?", noise(81))
        text, length = api_answer(messages)
        assert f"{printable(text)}\n{length}" in chat.enter(f"is this?{CTRL_A}What ")

        # Neither an error nor a Ctrl-C before the first token changes the history or the images.
        noise(82).save(image)
        chat.enter(f"/image '{image}'")
        assert "/clear makes room" in chat.enter("z" * 400)
        chat.type("half a thought")
        chat.until("thought")
        chat.interrupt()
        (tmp_path / "step-delay").write_text("2")
        chat.type("Never mind\r")
        chat.until("\n")
        chat.interrupt()
        (tmp_path / "step-delay").write_text("0")
        messages += [{"role": "assistant", "content": text}, *ask("And\nthis?", noise(82))]
        text, length = api_answer(messages)
        assert f"{printable(text)}\n{length}" in chat.enter("\x1b[200~And\nthis?\x1b[201~")

        chat.enter(f"/image {image}")
        assert "Still attached" in chat.enter("/clear")
        chat.enter("/detach")
        text, length = api_answer(ask("Never mind"))
        assert f"{printable(text)}\n{length}" in chat.enter(UP * 5)

        children = chat.process.children(recursive=True)
        chat.type(CTRL_D)
        assert chat.process.wait(90) == 0
        assert len(children) >= 2
        wait_for(lambda: all(map(has_exited, children)))


def test_ctrl_c_cancels_the_answer_and_keeps_what_was_printed(server, web, set_fault):
    def tokens_written():
        return float(re.search(r"generation_tokens_total{.*} (.+)", web.get("/metrics").text)[1])

    before = tokens_written()
    set_fault("step-delay", 0.3)
    with terminal("--url", server.url, *GREEDY) as chat:
        chat.prompt()
        chat.type("What is this?\r")
        chat.until(r"\n(\x1b\[\?2004l\r)?[^\x1b]")
        set_fault("step-delay", 1)
        assert "tokens in" not in chat.interrupt()
        wait_for(lambda: is_at_rest(web))
        assert tokens_written() - before < 12
        set_fault("step-delay", 0)
        unanswered = [*ask("What is this?"), {"role": "assistant", "content": ""}, *ask("Go on")]
        length = int(re.search(r"(\d+) tokens in", chat.enter("Go on"))[1])
        assert length > web.post("/tokenize", json={"messages": unanswered}).json()["count"]
        chat.type("/exit\r")
        assert chat.process.wait(90) == 0


@pytest.mark.slow
def test_a_silent_stdin_times_out_and_a_closed_stdout_exits_quietly(server):
    command = [*COMMAND, "--url", server.url, "--prompt", "Hello", *GREEDY]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, **pipes) as process:
        process.stdout.close()
        assert process.wait(180) == 141
        (line,) = process.stderr.readlines()
    assert b"without standard input" in line


@pytest.fixture
def refusal(piped):
    """Like `piped`, but expects the command to fail, and returns its `out` and `err`."""

    def run(*flags, text=b""):
        status, out, err = piped(*flags, text=text)
        assert status in (1, 2)
        return Output(out, err)

    return run


@pytest.mark.parametrize(
    ("flags", "text", "phrase"),
    [
        (["--image", "missing.png"], b"Hi", "missing.png': No such file"),
        (["--image", "."], b"Hi", "not a regular file"),
        (["--temperature", "3"], b"Hi", "Invalid temperature"),
        ([], b" \n", "nothing to ask"),
        ([], b"\x89PNG", "Give images with --image"),
        (["--api-key", "key"], b"Hi", "--api-key needs --url"),
        (["--url", "http://127.0.0.1", "--dtype", "float32"], b"Hi", "--dtype is for the server"),
        (["--url", "127.0.0.1:8000"], b"Hi", "--url must be like"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(refusal, tmp_path, flags, text, phrase):
    output, stderr = refusal(tmp_path, *flags, text=text)
    assert (output, phrase in stderr, "Loading" in stderr) == ("", True, False), stderr


def test_an_image_or_a_question_in_place_of_the_model_is_named(refusal, image):
    assert "put --image before it" in refusal(image, text=b"Hi").err
    assert "put --prompt before it" in refusal("What is this?").err


def test_a_wrong_server_or_model_is_named(refusal, server):
    assert "Use 'tiny' or 'alias'" in refusal("other", "--url", server.url + CHAT, text=b"Hi").err
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "Connection refused" in refusal("--url", url, text=b"Hi").err


def test_api_keys_control_characters_reasoning_and_interrupted_streams(refusal, monkeypatch):
    raw, escaped = "a\x1b[2J\r\x9b\x07\tb\nc", "a\\x1b[2J\\x0d\\x9b\\x07\tb\nc"
    deltas = [{"content": "", "reasoning_content": f"[red]{raw}"}, {"content": f" {raw}"}]
    chunks = [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas]
    with fake_server(*chunks, {"error": {"message": raw, "code": None}}) as url:
        assert "Give --api-key" in refusal("--url", url, "--api-key", "wrong", text=b"Hi").err
        output, stderr = refusal("--url", url, "--api-key", "right", text=b"Hi")
    assert output == f"{escaped}\n"
    assert "[red]a\\x1b[2J\\x0d" in stderr
    assert f"vergence: {escaped}\n" in stderr

    monkeypatch.setenv("VERGENCE_API_KEY", "right")
    with fake_server(*chunks) as url:
        assert "was lost before the answer's end" in refusal("--url", url, text=b"Hi").err


def test_a_pdf_or_some_of_its_pages(server, api_answer, piped, tmp_path):
    (path := tmp_path / "report.pdf").write_bytes(scan(noise(1), noise(2), noise(3)))
    for name, pages, says in [(path, [1, 2, 3], "in 3 pages"), (f"{path}#page=2", [2], "at 64x")]:
        text, length = api_answer(ask("What?", *map(noise, pages)))
        flags = ["--url", server.url, "--file", name, "--prompt", "What?", *GREEDY]
        status, output, stderr = piped(*flags)
        assert (status, output) == (0, f"{printable(text)}\n"), stderr
        assert length in stderr and says in stderr
