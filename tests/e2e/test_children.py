"""Child processes whose surroundings fail: a kill from outside, and a log that nobody reads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from PIL import Image

from support.photos import ask, noise
from support.serving import CHAT, wait_for

NOISY_CHILDREN = """
import os, sys
if any(word.startswith("vergence.") for word in sys.orig_argv):
    for descriptor in (1, 2):
        os.write(descriptor, b"a native library complains\\n" * 10_000)
"""
SCRIPT = """
import asyncio, sys
from PIL import Image
from vergence.frontend import AsyncEngine, SamplingParams

async def main():
    async with AsyncEngine(sys.argv[1]) as engine:
        item = "What?", [Image.new("RGB", (64, 48))]
        (answer,) = await engine.batch([item], SamplingParams(max_tokens=1))
        assert not isinstance(answer, Exception)

asyncio.run(main())
"""


@pytest.mark.regression
def test_a_valid_image_survives_the_kill_of_its_decoder(server, web):
    web.post(CHAT, json={"messages": ask("What?", noise(7001)), "max_tokens": 1})
    decoders = [each for name, each in server.processes().items() if name.startswith("decoder")]
    idle_bytes = {each: each.memory_info().rss for each in decoders}

    def busy():
        return [each for each in decoders if each.memory_info().rss > idle_bytes[each] + 150e6]

    body = {"messages": ask("What?", Image.new("1", (9001, 9000))), "max_tokens": 1}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(web.post, CHAT, json=body)
        wait_for(busy)
        busy()[0].kill()
        assert reply.result().status_code == 200, reply.result().text


@pytest.mark.slow
@pytest.mark.regression
def test_no_child_blocks_when_a_scripts_output_is_a_full_pipe(tiny_vlm, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NOISY_CHILDREN)
    source, sink = os.pipe()
    os.set_blocking(sink, False)
    with suppress(BlockingIOError):
        while True:
            os.write(sink, b"\n")
    os.set_blocking(sink, True)
    command, env = [sys.executable, "-Pc", SCRIPT, tiny_vlm], os.environ | {"PYTHONPATH": tmp_path}
    try:
        subprocess.run(command, stdout=sink, stderr=sink, env=env, timeout=120, check=True)
    finally:
        os.close(source)
        os.close(sink)
