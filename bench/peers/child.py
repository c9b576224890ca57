"""A peer's process. It has a group of its own, so that stopping it also stops its workers."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...engine.errors import VergenceError

STOP_TIMEOUT_S = 15.0
LOG_TAIL_BYTES = 1 << 16
MAX_REASON_LENGTH = 400
ERROR_LINE = re.compile(r"\b\w*(Error|Exception): .+|^ERROR: .+")
ENVIRONMENT = {
    # The drivers, and not the packages that this process was given.
    "PYTHONPATH": str(Path(__file__).parent),
    "PYTHONSAFEPATH": "1",
    # By default, both OpenVINO and vLLM report their use to their makers.
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


class Child:
    def __init__(
        self, command: Sequence[str | Path], env: Mapping[str, str], pass_fds: Sequence[int] = ()
    ) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={**os.environ, **ENVIRONMENT, **env},
                pass_fds=pass_fds,
                process_group=0,
            )
        except OSError as error:
            self._log.close()
            raise VergenceError(f"Cannot run {command[0]}: {error.strerror}.") from None

    def wait(self, timeout_s: float) -> int | None:
        """Its exit status, or None if it is still running."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout_s)

    def failure(self) -> VergenceError:
        """Why it has ended, from its status and its log."""
        status = self.wait(STOP_TIMEOUT_S)
        if status is not None and status < 0:
            hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            return VergenceError(f"It was ended by signal {-status}{hint}.")
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        # The first error is the cause. Those after it come from the processes that waited for it.
        errors = [found[0] for line in lines if (found := ERROR_LINE.search(line))]
        said = " / ".join(dict.fromkeys(errors[:1] + errors[-1:] or lines[-1:]))
        said = "".join(char if char.isprintable() else " " for char in said[:MAX_REASON_LENGTH])
        return VergenceError(f"It exited with status {status}. {said}".strip())

    def stop(self) -> None:
        try:
            self._process.terminate()
            self.wait(STOP_TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the second
                os.killpg(self._process.pid, signal.SIGKILL)
            self.wait(STOP_TIMEOUT_S)
            self._log.close()


def run_to_end(task: str, command: Sequence[str | Path], timeout_s: float) -> None:
    child = Child(command, {})
    try:
        status = child.wait(timeout_s)
        if status is None:
            raise VergenceError(f"{task} did not end in {timeout_s:g} s.")
        if status:
            raise VergenceError(f"{task} failed. {child.failure()}")
    finally:
        child.stop()
