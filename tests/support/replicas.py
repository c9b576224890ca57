"""Streams outlive their replica: shared by the tests of local replicas and of those on Ray.

As a script, it takes a model's folder, and runs a Ray cluster of two hosts, which are network
namespaces. It must be started in a new one itself, as tests/e2e/test_replicas.py does.
"""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import psutil

from vergence.bench.server import LocalServer

from .photos import ask, noise
from .serving import http, sdk, wait_for

FLAGS = ["--dtype", "float32", "-dp", "2", "--num-speculative-tokens", "0"]
STREAMS = 4
NEW_IMAGES = count(step=STREAMS)  # which no replica has cached, so that they are spread
HEAD = "10.77.0.1"


def answers(server, first_image, disturb=None):
    """Some streams' tokens. `disturb` is called once all are under way, some on each replica."""
    fields = {"model": "", "max_tokens": 24, "seed": 1, "stream": True}
    fields["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    with sdk(server) as client, ExitStack() as stack:
        create = client.chat.completions.create
        chats = (ask("What?", noise(first_image + n)) for n in range(STREAMS))
        streams = [stack.enter_context(create(messages=chat, **fields)) for chat in chats]
        assert {each.response.headers["x-vergence-replica"] for each in streams} == {"0", "1"}
        deltas = [(x.choices[0].to_dict().get("token_ids") for x in each) for each in streams]
        tokens = [next(filter(None, each)) for each in deltas]
        if disturb:
            disturb()
        began = time.monotonic()
        for found, rest in zip(tokens, deltas, strict=True):
            found += [token for delta in rest for token in delta or ()]
    print(f"The streams ended {time.monotonic() - began:.1f} s later")
    return tokens


def check_streams_move(server, fault):
    """They finish, unchanged, while their own replica cannot be restarted. Then it is."""
    faults, images = Path(os.environ["FAULTS_FOLDER"]), next(NEW_IMAGES)
    expected = answers(server, images)
    logged = len(server.log)

    def disturb():
        (faults / "broken").touch()
        fault()
        (faults / "step-delay").write_text("0")

    (faults / "step-delay").write_text("0.3")
    assert answers(server, images, disturb) == expected
    with http(server) as web:
        health = web.get("/health")
        assert (health.status_code, health.json()["ready_replicas"]) == (200, 1), server.log
        assert re.search(r"; [1-3] open request", server.log[logged:]), server.log
        (faults / "broken").unlink()
        wait_for(lambda: web.get("/health").raise_for_status().json()["ready_replicas"] == 2, 400)
    assert answers(server, next(NEW_IMAGES))
    print(*(line for line in server.log.splitlines() if " INFO " not in line), sep="\n")


def _run(command):
    subprocess.run(command.split(), check=True, timeout=180, stdout=subprocess.DEVNULL)


def _ray_start(address):
    ray = Path(sys.executable).with_name("ray")
    options = "--num-cpus=2 --object-store-memory=80000000 --disable-usage-stats"
    return f"{ray} start {options} --node-ip-address={address}"


@contextmanager
def _second_host(number):
    """Yields its first process, whose death ends all the others, and a way to run commands."""
    isolated = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sleep", "600"]
    with subprocess.Popen(isolated) as host:
        wait_for(psutil.Process(host.pid).children)
        (first,) = psutil.Process(host.pid).children()
        wait_for(lambda: first.name() == "sleep")

        def run(command):
            _run(f"nsenter --target {first.pid} --net --pid --mount {command}")

        _run(
            f"ip link add port{number} up master switch type veth peer name eth0 netns {first.pid}"
        )
        for command in ("link set lo up", "link set eth0 up"):
            run(f"ip {command}")
        run(f"ip address add 10.77.0.{number}/24 dev eth0")
        run(f"{_ray_start(f'10.77.0.{number}')} --address={HEAD}:6379")
        try:
            yield first, run
        finally:
            host.kill()


def _workers_on(first):
    network = Path(f"/proc/{first.pid}/ns/net").readlink()
    titles = {p: " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])}
    workers = (p for p, title in titles.items() if title.startswith("vergence: worker"))
    return sum(Path(f"/proc/{p.pid}/ns/net").readlink() == network for p in workers)


def _only_the_head_is_free():
    code = "import ray; ray.init(); exit(ray.available_resources().get('CPU') != 2)"
    return not subprocess.run(
        [sys.executable, "-c", code], capture_output=True, timeout=120
    ).returncode


def _check_on_two_hosts(folder, scratch):
    for command in ("link set lo up", "link add switch up type bridge"):
        _run(f"ip {command}")
    _run(f"ip address add {HEAD}/24 dev switch")
    os.environ.update(RAY_ADDRESS=f"{HEAD}:6379")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    # By default, Ray goes on choosing a lost host for a minute or more.
    os.environ.update(RAY_health_check_period_ms="1000", RAY_health_check_timeout_ms="3000")
    _run(f"{_ray_start(HEAD)} --head --include-dashboard=false --temp-dir={scratch}")
    # A stall timeout this long would fail the test, so that is not what notices the fault.
    flags = [*FLAGS, "--distributed-executor-backend", "ray", "--stall-timeout", "500"]
    with _second_host(2) as (first, _), LocalServer(folder, *flags) as server:
        assert _workers_on(first) == 1
        check_streams_move(server, first.kill)
    wait_for(_only_the_head_is_free)
    with _second_host(3) as (first, run), LocalServer(folder, *flags) as server:
        assert _workers_on(first) == 1
        check_streams_move(server, lambda: run("ip address flush dev eth0"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        _check_on_two_hosts(sys.argv[1], scratch)
