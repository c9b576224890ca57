"""The memory and cores that this process may really use, container limits included."""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

# The files of cgroup v2 and v1: limit, usage, and the entries of memory.stat that are reclaimable.
MEMORY_FILES = [
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
]
# OpenMP's also sizes PyTorch, MKL and OpenBLAS, and rayon's the tokenizers and llguidance.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")


def free_memory_bytes(root: Path = Path("/")) -> int:
    free = psutil.virtual_memory().available
    for group in _control_groups("memory", root):
        stat = _words(group / "memory.stat")
        counts = dict(zip(stat[::2], stat[1::2], strict=False))
        for limit_file, usage_file, page_cache in MEMORY_FILES:
            match _words(group / limit_file) + _words(group / usage_file):
                case [limit, usage] if limit != "max":
                    reclaimable = sum(int(counts.get(name, 0)) for name in page_cache)
                    free = min(free, int(limit) - int(usage) + reclaimable)
    return max(free, 0)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, within the affinity mask and the CPU quota, which is rounded up."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    for group in _control_groups("cpu", root):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [word for file in files for word in _words(group / file)]:
            case [quota, period] if quota not in ("max", "-1"):
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def limit_library_threads(root: Path = Path("/")) -> None:
    """For libraries that load later, here or in a child. Most count cores, and miss the quota."""
    for variable in THREAD_VARIABLES:
        os.environ.setdefault(variable, str(usable_cores(root)))


def has_gpu() -> bool:
    """Whether an NVIDIA card is there to be used, whatever the state of its driver."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    under_wsl = Path("/dev/dxg").exists() and shutil.which("nvidia-smi") is not None
    return not hidden and (under_wsl or any(Path("/dev").glob("nvidia[0-9]*")))


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and its ancestors, any of which may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            # In v1 a mount may list its controllers in another order, but each has a link to it.
            for mount in {controllers, controllers and controller}:
                for ancestor in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / mount / ancestor


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
