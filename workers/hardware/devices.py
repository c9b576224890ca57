"""Sets up a worker's device, CPU cores or a GPU, and reports what it has to the core."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.protocol import Device, Join
from ...engine.sizing.host import free_memory_bytes, usable_cores, usable_gpu_bytes
from ...engine.sizing.precision import choose_precision, describe_cpu, describe_gpu
from ...engine.specs import ModelSpec
from ...kernels.ops import Ops
from ...kernels.select import select_ops

MAX_GRAPH_SEQUENCES = 512


class Hardware(ABC):
    ops: Ops[Any, Any]
    description: Device
    records_at_start: bool

    @abstractmethod
    def recorded_sizes(self, max_batch: int) -> list[int]:
        """The batch sizes at which decode steps are recorded (graph capture), ascending."""

    @abstractmethod
    def measure(self, worst_step: Callable[[], object]) -> int | None:
        """Peak memory while the step runs, weights included. None means: use the estimate."""


def open_hardware(join: Join, report_progress: Callable[[], None]) -> Hardware:
    config, spec = join.start.config, join.start.spec
    return (
        Gpu(config, spec, join, report_progress) if config.device == "cuda" else Cpu(config, join)
    )


class Cpu(Hardware):
    records_at_start = False  # a recording takes milliseconds, so it waits until first needed

    def __init__(self, config: EngineConfig, join: Join) -> None:
        precision = choose_precision(config, join.start.spec)
        cores = max(usable_cores() // join.local_ranks, 1)
        self.ops = select_ops(precision.numerics, cores)
        precision = precision._replace(numerics=self.ops.numerics)  # it may have fallen back
        free_bytes = free_memory_bytes() // join.local_ranks
        self.description = describe_cpu(precision, cores, free_bytes, self.ops.description)
        # A recording holds only kernel calls, and Gloo's collectives are not among them.
        self._records = config.tensor_parallel_size == 1 and not config.enforce_eager

    def recorded_sizes(self, max_batch: int) -> list[int]:
        return list(range(1, max_batch + 1)) if self._records else []

    def measure(self, worst_step: Callable[[], object]) -> None:
        return None


class Gpu(Hardware):
    records_at_start = True  # so that the graphs' memory is taken before any request is admitted

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, join: Join, report_progress: Callable[[], None]
    ) -> None:
        require_gpus(join.local_gpu + 1)
        from ...kernels.cuda import select_cuda_ops  # imports Triton

        torch.cuda.set_device(device := torch.device("cuda", join.local_gpu))
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        precision = choose_precision(config, spec, has_bfloat16)
        self.ops = select_cuda_ops(precision.numerics, device, report_progress)
        torch.cuda.empty_cache()
        self._free_at_start, total = torch.cuda.mem_get_info()
        allowed = usable_gpu_bytes(self._free_at_start, total, config.gpu_memory_utilization)
        name = torch.cuda.get_device_name()
        self.description = describe_gpu(precision, name, allowed, self.ops.description)
        self._records = not config.enforce_eager

    def recorded_sizes(self, max_batch: int) -> list[int]:
        return graph_buckets(min(max_batch, MAX_GRAPH_SEQUENCES)) if self._records else []

    def measure(self, worst_step: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        runner = worst_step()
        torch.cuda.synchronize()
        # NCCL's buffers, the graphs and the loaded kernels are not counted by PyTorch's allocator.
        outside = self._free_at_start - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
        peak = torch.cuda.max_memory_reserved()
        del runner  # held until here, so that its graphs' memory is counted
        torch.cuda.empty_cache()
        return peak + max(outside, 0)


def graph_buckets(max_batch: int) -> list[int]:
    """CUDA graph batch sizes: four for each doubling, so that padding adds at most 25%."""
    sizes = [1]
    while sizes[-1] < max_batch:
        sizes.append(min(max_batch, sizes[-1] + 2 ** max(int(math.log2(sizes[-1])) - 2, 0)))
    return sizes


def require_gpus(count: int) -> None:
    if torch.version.cuda is None:
        problem, fix = "this PyTorch was built without CUDA", "Install a CUDA build of torch"
    elif not torch.cuda.is_available():
        problem = f"PyTorch cannot start CUDA {torch.version.cuda}"
        fix = "Install an NVIDIA driver that supports it, or a torch built for yours (nvidia-smi)"
    elif torch.cuda.device_count() < count:
        problem = f"only {torch.cuda.device_count()} GPU(s) are visible"
        fix = "Lower --tensor-parallel-size, or check CUDA_VISIBLE_DEVICES"
    else:
        return
    raise StartupError(f"Cannot use the GPU: {problem}. {fix}; or pass --device cpu.")
