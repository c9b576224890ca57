"""Checks the kernels and the engine's answers on a GPU, then measures their speed.

It needs no network, no weights and no install: only a checkout, torch and transformers, and the
wheels from bench/gpu/wheels.py. The kernel parts need only torch, triton and NumPy.
"""

# This file runs before the package can be imported, so it uses none of it.
import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

NO_GPU = (
    "PyTorch sees no NVIDIA GPU here, so nothing was checked. With --interpret this script runs "
    "small sizes on Triton's interpreter, which shows that it works but says nothing of speed."
)
PACKAGES = ("bench", "engine", "frontend", "kernels", "workers")
MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl fp8", "internvl")
# Checks run side by side, since they mostly compile. Timed parts then run alone, in this order.
CHECKS = {"kernels": "kernels", **{f"answers {model}": "engine" for model in MODELS}}
TIMED = {"speed": "kernels", "baseline": "engine", "traffic": "engine", "traffic fp8": "engine"}
FALLBACK = "FAILED ITS CHECK"
LOG_LINES = 30
INTERPRETER_HOOK = "from vergence.bench.gpu.interpreter import install; install()"


def main() -> int:
    arguments = _parse()
    import torch

    if not (arguments.interpret or torch.cuda.is_available()):
        print(NO_GPU, file=sys.stderr)
        return 2
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        run = _Run(Path(folder), arguments, began + arguments.deadline)
        checks, timed = (
            [part for part, group in parts.items() if arguments.only in (None, group, part)]
            for parts in (CHECKS, TIMED)
        )
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            parts = list(pool.map(run.part, checks))
        parts += map(run.part, timed)
    failures = [f"{part['name']}: {failure}" for part in parts for failure in part["failures"]]
    summary = {
        "passed": not failures,
        "seconds": round(time.monotonic() - began),
        "device": "interpreter" if arguments.interpret else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "parts": parts,
    }
    arguments.json.write_text(json.dumps(summary, indent=1))
    verdict = "SOME CHECKS FAILED:" if failures else "Every check has passed."
    print(f"\nWrote {arguments.json} after {summary['seconds']} s.", verdict, *failures, sep="\n")
    return int(bool(failures))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--interpret", action="store_true", help="Small sizes, without a GPU")
    choices = list(dict.fromkeys(["kernels", "engine", *CHECKS, *TIMED]))
    parser.add_argument("--only", choices=choices, metavar="PART", help=", ".join(choices))
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="Of packages that are missing")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), metavar="FILE")
    parser.add_argument("--deadline", type=float, default=570, metavar="S", help="For all parts")
    arguments = parser.parse_args()
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"{arguments.wheels} has no wheels. Fill it with bench/gpu/wheels.py.")
    return arguments


class _Run:
    """Gives each part a process, since one illegal address spoils all that follows it."""

    def __init__(self, folder: Path, arguments: argparse.Namespace, deadline: float) -> None:
        self._folder, self._deadline = folder, deadline
        site = folder / "site"
        (site / "vergence").mkdir(parents=True)
        for name in PACKAGES:
            (site / "vergence" / name).symlink_to(Path(__file__).resolve().parents[1] / name)
        for wheel in arguments.wheels.glob("*.whl") if arguments.wheels else ():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        self._environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        if arguments.interpret:
            (site / "sitecustomize.py").write_text(INTERPRETER_HOOK)
            self._environment |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}

    def part(self, name: str) -> dict[str, Any]:
        results, log = (self._folder / f"{name}.{suffix}" for suffix in ("jsonl", "log"))
        results.touch()
        command = [sys.executable, "-Pum", "vergence.bench.gpu.parts", name, results]
        began, failures = time.monotonic(), []
        with log.open("w") as file:
            try:
                timeout = max(self._deadline - began, 0)
                options = {"env": self._environment, "stderr": file, "timeout": timeout}
                if status := subprocess.run(command, **options).returncode:
                    failures.append(f"exited with status {status}")
            except subprocess.TimeoutExpired:
                failures.append("did not finish before --deadline")
        lines = log.read_text(errors="replace").splitlines()
        rows = [json.loads(line) for line in results.read_text().splitlines()]
        failures += [line for line in lines if FALLBACK in line]
        failures += [row["name"] for row in rows if row.get("passed") is False]
        if failures:
            print(f"--- The log of {name} ends:", *lines[-LOG_LINES:], sep="\n", flush=True)
        seconds = round(time.monotonic() - began)
        return {"name": name, "seconds": seconds, "failures": failures, "rows": rows, "log": lines}


if __name__ == "__main__":
    sys.exit(main())
