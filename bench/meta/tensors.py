"""Makes meta tensors pass for CUDA tensors, and queues their ops and copies on a FakeCuda."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .cuda import CudaMisuse, FakeCuda

CUDA, META = torch.device("cuda", 0), torch.device("meta")
aten = torch.ops.aten

PROPERTIES = {
    getattr(Tensor, name).__get__: value
    for name, value in {"device": CUDA, "is_cuda": True, "is_meta": False}.items()
}
HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.item}
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


class DeviceOps(TorchDispatchMode):
    """Counts launches, tracks memory, and defers copies.

    There are no values to read back. A sync gives 0 or True, so that checks against the reference
    pass, and an asynchronous copy gives ones, which are valid tokens and say "finite".
    """

    def __init__(self, cuda: FakeCuda) -> None:
        super().__init__()
        self.seconds = 0.0  # spent here, in place of CUDA's kernels and allocator
        self.pinned: weakref.WeakSet[Any] = weakref.WeakSet()  # storages, like the next two
        self._in_flight: weakref.WeakSet[Any] = weakref.WeakSet()
        self._tracked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._cuda = cuda

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves importing it

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        began, kwargs = time.thread_time(), kwargs or {}
        inputs = _tensors([*args, *kwargs.values()])
        if not (kwargs.get("device") == META or any(each.is_meta for each in inputs)):
            if not func.is_view:
                self.require_arrived(*inputs)
            return func(*args, **kwargs)
        try:
            return self._on_device(func, args, kwargs, inputs)
        finally:
            self.seconds += time.thread_time() - began

    def require_arrived(self, *tensors: Tensor) -> None:
        if any(each.untyped_storage() in self._in_flight for each in tensors):
            raise CudaMisuse("The host used a tensor before its copy from the device had finished")

    def _on_device(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        op = func.overloadpacket
        if op is aten._to_copy and (to := kwargs.get("device", args[0].device)) != args[0].device:
            target = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device=to)
            if not target.is_meta and kwargs.get("non_blocking"):
                self.pinned.add(target.untyped_storage())
            return self._copy(self._track(target), args[0], kwargs.get("non_blocking", False))
        if op is aten.copy_ and args[0].device != args[1].device:
            return self._copy(*args, **kwargs)
        if op in (aten._local_scalar_dense, aten.equal, aten.allclose):
            self._cuda.synchronize()
            return 0 if op is aten._local_scalar_dense and args[0].dtype != torch.bool else True
        if any(each.ndim and not each.is_meta for each in inputs):
            self._cuda.synchronize()  # such as for indices, which are copied from pageable memory
        result = func(*args, **kwargs)
        if not func.is_view:
            for each in _tensors([result]):
                self._track(each)
            if op not in ALLOCATIONS:
                self._cuda.launch(op.__name__)
        return result

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        storage = (source if target.is_meta else target).untyped_storage()
        if not (non_blocking and storage in self.pinned):
            self._cuda.synchronize()  # a copy of pageable memory may wait for the stream
            return target if target.is_meta else target.fill_(target.dtype == torch.bool)
        if target.is_meta:
            host = source.flatten().view(torch.uint8).numpy()
            queued = host.tobytes()

            def finish() -> None:
                if host.tobytes() != queued:
                    raise CudaMisuse("A pinned buffer changed before the device had copied it")

            self._cuda.launch("upload", finish)
        else:
            self._in_flight.add(target.fill_(1).untyped_storage())
            self._cuda.launch("download", lambda: self._in_flight.discard(storage))
        return target

    def _track(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if tensor.is_meta and storage.nbytes() and storage not in self._tracked:
            self._tracked.add(storage)
            allocator = self._cuda.allocator
            block = allocator.allocate(storage.nbytes(), self._cuda.pool)
            weakref.finalize(storage, allocator.free, *block)
        return tensor


class CudaDisguise(TorchFunctionMode):
    """Turns "cuda" into "meta" on the way into PyTorch, and back on the way out."""

    def __init__(self, cuda: FakeCuda, ops: DeviceOps) -> None:
        super().__init__()
        self._cuda = cuda
        self._ops = ops

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in PROPERTIES and args[0].is_meta:
            return PROPERTIES[func]
        if func in HOST_READS:
            if args[0].is_meta:
                return func(args[0].cpu())
            self._ops.require_arrived(args[0])
        elif func is Tensor.to:
            args = [META if _is_cuda(each) else each for each in args]
        elif func is Tensor.pin_memory:
            return self._pin(args[0].clone())
        elif func is F.scaled_dot_product_attention and args[0].is_meta:
            # On meta tensors it would make the matrix of scores, which CUDA's kernels never hold.
            self._cuda.launch(func.__name__)
            return torch.empty_like(args[0])
        if not kwargs:
            return func(*args)
        if _is_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": META}
            if func in (torch.tensor, torch.as_tensor):  # they would drop their data, uncopied
                return func(*args, **kwargs | {"device": None}).to(META)
        if kwargs.get("pin_memory"):
            return self._pin(func(*args, **kwargs | {"pin_memory": False}))
        return func(*args, **kwargs)

    def _pin(self, tensor: Tensor) -> Tensor:
        self._cuda.refuse_in_capture("Pinning memory")
        self._ops.pinned.add(tensor.untyped_storage())
        return tensor


def _is_cuda(value: object) -> bool:
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


def _tensors(values: list[Any]) -> list[Tensor]:
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [each for group in nested for each in group if isinstance(each, Tensor)]
