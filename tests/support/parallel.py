"""Tensor-parallel checks, shared by the tests of local workers and of Ray workers.

As a script, it takes a model's folder, starts a two-node Ray cluster, and runs the checks there.
It must be started in a new network namespace, as tests/e2e/test_parallel.py does.
"""

import fcntl
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from vergence.bench.server import LocalServer

from .photos import ask, photo
from .rig import thread_server
from .serving import has_exited, sdk

FLAGS = ["--dtype", "float32"]


def answer(server, after_three_tokens=None):
    """Each token's bytes and logprob, for a question on two photos. The callback runs once."""
    messages = ask("Describe both.", photo("chelsea.png"), photo("coffee.png"))
    fields = {"temperature": 0, "max_tokens": 16, "logprobs": True, "stream": True}
    tokens = []
    with sdk(server) as client:
        for chunk in client.chat.completions.create(
            model="", messages=messages, extra_body={"ignore_eos": True}, **fields
        ):
            tokens += chunk.choices[0].logprobs.content if chunk.choices[0].logprobs else []
            if after_three_tokens and len(tokens) >= 3:
                after_three_tokens()
                after_three_tokens = None
    return [token.bytes for token in tokens], [token.logprob for token in tokens]


def one_rank_answer(folder, *flags):
    """What `answer` must equal under tensor parallelism."""
    with thread_server(folder, *FLAGS, *flags) as server:
        tokens, logprobs = answer(server)
    return tokens, pytest.approx(logprobs, abs=1e-3)


def check_against_one_rank(folder, find_last_worker, *flags):
    """Two and three ranks answer as one does, also when a rank is frozen or killed in mid-stream.

    Call it with `with_faults` in the environment of the server, and of any Ray nodes.
    """
    expected = one_rank_answer(folder)
    step_delay = Path(os.environ["FAULTS_FOLDER"], "step-delay")

    def check(ranks, fault):
        def inject():
            victim.send_signal(fault)
            step_delay.unlink()

        with LocalServer(folder, *FLAGS, "--stall-timeout=4", "-tp", str(ranks), *flags) as server:
            assert answer(server) == expected
            victim = find_last_worker(server, f"worker {ranks - 1}")
            step_delay.write_text("0.2")  # or a tiny model would finish before the signal came
            assert answer(server, inject) == expected
            assert server.log.count("The engine failed") == 1, server.log
            assert "1 open request(s) will resume" in server.log, server.log
            assert has_exited(victim)

    check(2, signal.SIGSTOP)
    check(3, signal.SIGKILL)


def _bring_loopback_up():
    """In a new network namespace, the loopback interface is down."""
    with socket.socket() as control:
        siocsifflags, iff_up = 0x8914, 1
        fcntl.ioctl(control, siocsifflags, struct.pack("16sH14x", b"lo", iff_up))


def _check_on_two_ray_nodes(folder, scratch):
    os.environ.update(RAY_ADDRESS="127.0.0.2:6379")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    start = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=2"]
    start += ["--object-store-memory=80000000", "--disable-usage-stats"]
    head = ["--head", "--include-dashboard=false", f"--temp-dir={scratch}"]
    head.append("--node-ip-address=127.0.0.2")
    for role in (head, ["--address=127.0.0.2:6379", "--node-ip-address=127.0.0.3"]):
        own = os.environ | {"NCCL_IB_HCA": "node"}
        subprocess.run([*start, *role], check=True, timeout=180, env=own)
    os.environ.update(NCCL_IB_HCA="server", NCCL_DEBUG="WARN")

    def find_worker(_, name):
        """Also checks that the workers are spread over both nodes, and have NCCL's variables."""
        workers = {
            " ".join(p.info["cmdline"] or ()).strip(): p for p in psutil.process_iter(["cmdline"])
        }
        workers = {title: p for title, p in workers.items() if title.startswith("vergence: worker")}
        assert len({worker.environ()["RAY_RAYLET_PID"] for worker in workers.values()}) == 2
        for variables in map(psutil.Process.environ, workers.values()):
            assert (variables["NCCL_IB_HCA"], variables["NCCL_DEBUG"]) == ("node", "WARN")
        return workers[f"vergence: {name}"]

    check_against_one_rank(folder, find_worker, "--distributed-executor-backend", "ray")


if __name__ == "__main__":
    _bring_loopback_up()
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        _check_on_two_ray_nodes(sys.argv[1], scratch)
