import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from vergence.engine.log_writer import MAX_WAITING_LINES
from vergence.frontend.telemetry.log_handler import BackgroundLogHandler


@pytest.mark.parametrize("blocking", [True, False])
def test_an_unread_pipe_blocks_nobody_and_every_line_is_written_or_counted(blocking):
    source, sink = os.pipe()
    os.set_blocking(sink, blocking)
    handler, count = BackgroundLogHandler(sink), 3 * MAX_WAITING_LINES

    def log(text):
        handler.handle(logging.makeLogRecord({"msg": text}))

    for number in range(count):
        log(f"line {number:040}")
    with os.fdopen(source) as pipe, ThreadPoolExecutor() as threads:
        reading = threads.submit(pipe.read)
        handler.flush()
        log("the last")
        handler.flush()
        os.close(sink)
        text = reading.result()

    numbers = [int(number) for number in re.findall(r"^line (\d{40})$", text, re.MULTILINE)]
    dropped = sum(map(int, re.findall(r"\((\d+) lines were dropped", text)))
    assert numbers == sorted(numbers)
    assert dropped > 0
    assert len(numbers) + dropped == count
    assert text.endswith("the last\n")


def test_a_finalizer_may_log_at_any_point():
    """asyncio's do, from whichever thread sets off the collector."""
    script = """
import gc, logging
from vergence.frontend.telemetry.log_handler import BackgroundLogHandler

class Litter:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        logging.error("collected")

logging.basicConfig(handlers=[handler := BackgroundLogHandler(1)])
left = iter(range(3000))
gc.callbacks.append(lambda phase, _: phase == "stop" and next(left, 0) and Litter())
gc.set_threshold(1)
for _ in range(300):
    logging.error("a line")
    handler.flush()
gc.callbacks.clear()
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=30)
    assert output.count("a line") == 300 and "collected" in output
