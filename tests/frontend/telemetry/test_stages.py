import logging
import os
import subprocess
import sys
from pathlib import Path

from support.tiny import SMOLLM
from vergence.frontend.telemetry.stages import Stages

MIB = 1 << 20


def test_a_long_stage_says_that_it_goes_on(clock, caplog):
    caplog.set_level(logging.INFO, "vergence")
    stages = Stages()
    stages.downloaded(0, 80 * MIB)
    for second in (1, 2):
        clock.now += 1
        stages.downloaded(second * 10 * MIB, 80 * MIB)
        stages.remind()
    stages.advance("loading weights")
    stages.advance("loading weights")
    clock.now += 12
    stages.remind()
    assert caplog.messages == [
        "[  0.0 s] Downloading weights",
        "[  2.0 s] Still downloading weights: 25% of 80.0 MiB at 10.0 MiB/s, about 6 s left",
        "[  2.0 s] Loading weights",
        "[ 14.0 s] Still loading weights (no progress for 12 s)",
    ]


def test_an_hours_load_neither_falls_silent_nor_floods(clock, caplog):
    caplog.set_level(logging.INFO, "vergence")
    stages = Stages()
    for _ in range(3600):
        stages.advance("loading weights")
        clock.now += 1
        stages.remind()
    assert 3600 / 30 <= len(caplog.messages) <= 3600 / 25


def test_a_real_download_reports_its_bytes_and_draws_no_bar(tmp_path):
    script = f"""
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.hub import download
print(download({SMOLLM!r}, ["tokenizer.json"], print))
Checkpoint.open({SMOLLM!r})
"""
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    del env["HF_HUB_DISABLE_PROGRESS_BARS"]
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=env,
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )
    *reports, folder = result.stdout.splitlines()
    size = Path(folder, "tokenizer.json").stat().st_size
    assert reports[-1] == f"{size} {size}"
    assert "%|" not in result.stderr
