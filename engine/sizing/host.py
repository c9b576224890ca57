"""The memory and cores that this process may really use, given containers and other programs."""

import math
import os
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
# PyTorch, MKL and OpenBLAS read the first; tokenizers and llguidance read the second.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")
# Left free on a GPU, for the allocator's fragmentation and for other programs that grow.
GPU_HEADROOM_BYTES = 512 << 20


def free_memory_bytes(root: Path = Path("/")) -> int:
    free = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        stat = _words(group / "memory.stat")
        counts = dict(zip(stat[::2], stat[1::2], strict=False))
        for limit_file, usage_file, page_cache in MEMORY_FILES:
            match _words(group / limit_file) + _words(group / usage_file):
                case [limit, usage] if limit != "max":
                    reclaimable = sum(int(counts.get(name, 0)) for name in page_cache)
                    free = min(free, int(limit) - int(usage) + reclaimable)
    return max(free, 0)


def usable_gpu_bytes(free: int, total: int, share: float) -> int:
    """A share of the card; or, if other programs hold much of it, what is free less headroom."""
    return max(min(free - GPU_HEADROOM_BYTES, int(total * share)), 0)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, within the affinity mask and the CPU quota, which is rounded up."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    for group in _cgroups("cpu", root):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [word for file in files for word in _words(group / file)]:
            case [quota, period] if quota not in ("max", "-1"):
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def limit_library_threads(root: Path = Path("/")) -> None:
    """Caps the thread pools of libraries that load later, here or in a child process.

    Most of them count the host's cores and ignore the container's CPU quota.
    """
    for variable in THREAD_VARIABLES:
        os.environ.setdefault(variable, str(usable_cores(root)))


def has_gpu(root: Path = Path("/")) -> bool:
    """Whether an NVIDIA GPU is present and not hidden.

    One with a broken driver counts, so that start-up reports it rather than running on the CPU.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    import pynvml  # here, since every child process imports this module

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        # A container may have a GPU, and so its device file, without a working NVML.
        return error.args[0] not in absent or any(root.glob("dev/nvidia[0-9]*"))
    return count > 0


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set the limit."""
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
