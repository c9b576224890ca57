"""A worker's start-up, driven by a stand-in for the core."""

import pytest
import torch

from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.protocol import Allocate, Join, Limits, Load, Loaded, Start, Vocabulary
from vergence.engine.specs import read_spec
from vergence.workers import main
from vergence.workers.hardware.devices import Cpu

LIMITS = Limits(max_model_len=32, kv_blocks=4, step_sequences=2, step_tokens=16)


class ScriptedCore:
    def __init__(self, *calls):
        self._calls, self.answers = iter(calls), []
        self.send = self.answers.append

    async def expect(self, kind):
        call = next(self._calls)
        assert isinstance(call, kind)
        return call

    def report_progress(self):
        pass


@pytest.mark.parametrize(("known_limits", "peak_bytes"), [(None, 123), (LIMITS, None)])
async def test_only_the_first_start_measures_peak_memory(
    tiny_llm, monkeypatch, known_limits, peak_bytes
):
    monkeypatch.setattr(Cpu, "measure", lambda self, worst_step: worst_step() and 123)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    checkpoint, config = Checkpoint.open(tiny_llm), EngineConfig(device="cpu")
    start = Start(config, checkpoint, read_spec(checkpoint), Vocabulary("", []), known_limits)
    core = ScriptedCore(Join(start, 0, "127.0.0.1", 1, 0), Load(LIMITS, ("", 0)), Allocate(LIMITS))
    await main._start(core)
    assert core.answers[1] == Loaded(peak_bytes)
