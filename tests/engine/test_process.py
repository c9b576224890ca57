import signal

import pytest

from vergence.engine.ipc.process import Child, ProcessFailed

CRASHES = """
import os, resource
async def main(socket):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in range(30_000):
        os.write(2, b"line %d\\n" % number)
    print("unfinished", end="")
    os.abort()
"""
HAS_A_CHILD = """
from vergence.engine.ipc.process import Child
async def main(socket):
    child = await Child.start("crashes", "grandchild", int, own_group=False)
    await child.receive(60)
"""


@pytest.mark.parametrize("module", ["crashes", pytest.param("has_a_child", marks=pytest.mark.slow)])
async def test_all_that_a_crashing_child_wrote_is_logged(tmp_path, monkeypatch, capfd, module):
    (tmp_path / "crashes.py").write_text(CRASHES)
    (tmp_path / "has_a_child.py").write_text(HAS_A_CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("vergence.engine.ipc.process.OUTPUT_TIMEOUT_S", 60)
    with pytest.raises(ProcessFailed, match=signal.strsignal(signal.SIGABRT)):
        child = await Child.start(module, "child", int)
        await child.receive(60)
    lines = "".join(f"line {number}\n" for number in range(30_000))
    assert f"{lines}unfinishedFatal Python error: Aborted" in capfd.readouterr().err
