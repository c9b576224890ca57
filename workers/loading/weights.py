"""Gives layers their tensors from a checkpoint, and checks that every tensor is used."""

import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.errors import StartupError
from ...engine.specs import ModelSpec
from ...kernels.ops import Ops
from ..ranks import Ranks
from .adapters import Adapters
from .damage import find_damage
from .files import map_file

# Older checkpoints store this buffer, which is derived from the config.
DERIVED_SUFFIX = "rotary_emb.inv_freq"
FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_NAMES_SHOWN = 5

logger = logging.getLogger("vergence")


@dataclass(frozen=True)
class Weights:
    """The tensors under a name prefix, and the ops and ranks that layers need to run them.

    `weights / "mlp"` appends to the prefix.
    """

    checkpoint: Checkpoint
    spec: ModelSpec
    ops: Ops[Any, Any]
    ranks: Ranks
    report_progress: Callable[[], None]
    adapters: Adapters = field(default_factory=Adapters)
    prepacked: bool = False  # the back end has every linear layer already, and reads no values
    _readers: dict[str, Callable[[], Tensor]] = field(default_factory=dict)  # by tensor name
    _unread: set[str] = field(default_factory=set)
    _prefix: str = ""

    @contextmanager
    def open(self) -> Iterator[Self]:
        """On exit, an unread tensor is an error: the config does not describe this checkpoint."""
        with ExitStack() as stack:
            paths = map(self.checkpoint.path, self.checkpoint.weight_files())
            files = [(path, map_file(path, stack)) for path in paths]
            for _, readers in files:
                self._readers.update(readers)
            if self.spec.pooling and not any("model" in name.split(".") for name in self._readers):
                # It was saved without its head, and so without the prefix for the rest.
                for name in [*self._readers]:
                    self._readers[f"model.{name}"] = self._readers.pop(name)
            self._unread.update(name for name in self._readers if not name.endswith(DERIVED_SUFFIX))
            try:
                yield self
            finally:  # after loading, when the pages are cached; damage may also be why it failed
                for path, readers in files[self.ranks.rank :: self.ranks.size]:
                    tensors = {name: read() for name, read in readers.items()}
                    if damage := find_damage(tensors, self.report_progress):
                        logger.warning("%s looks damaged: %s. Download it again.", path, damage)
        if self._unread and not self.prepacked:  # then these files passed when they were packed
            raise StartupError(
                f"{self.checkpoint.name} has {len(self._unread)} tensor(s) that its config.json "
                f"does not account for: {', '.join(sorted(self._unread)[:MAX_NAMES_SHOWN])}."
            )

    def __truediv__(self, name: str | int) -> Self:
        return self if name == "" else replace(self, _prefix=f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._readers

    @property
    def module(self) -> str:
        return self._prefix.removesuffix(".")

    def describe(self, name: str = "") -> str:
        """For error messages: the full name of a tensor, or with no `name` of this module."""
        return f"{(self._prefix + name).removesuffix('.')} of {self.checkpoint.name}"

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._readers[self._prefix + name]().shape) if name in self else None

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self._readers[self._prefix + name]().dtype if name in self else None

    def skip(self, name: str) -> None:
        """Marks a redundant tensor as read, if the checkpoint has it."""
        self._unread.discard(self._prefix + name)

    def skip_all(self) -> None:
        """Marks every tensor of a module that is not served as read."""
        self._unread.difference_update(
            name for name in self._readers if name.startswith(self._prefix)
        )

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A memory-mapped tensor, so copy it to keep it. With no `dtype`, any float will do."""
        name = self._prefix + name
        if name not in self._readers:
            raise StartupError(
                f"{self.checkpoint.name} lacks the tensor {name}, which its config.json implies."
            )
        tensor = self._readers[name]()
        if tensor.dtype not in ((dtype,) if dtype else FLOAT_TYPES):
            raise StartupError(
                f"The tensor {name} of {self.checkpoint.name} holds {tensor.dtype}, "
                f"but its config.json implies {dtype or 'floats of 16 bits or more'}."
            )
        if tensor.shape != shape:
            raise StartupError(
                f"The tensor {name} of {self.checkpoint.name} has the shape {list(tensor.shape)}, "
                f"but its config.json implies {list(shape)}."
            )
        self._unread.discard(name)
        self.report_progress()
        return tensor

    def read_all(self) -> dict[str, Tensor]:
        """Every tensor, memory-mapped, for a caller that checks them itself."""
        names = sorted(self._unread)
        self._unread.clear()
        return {name: self._readers[name]() for name in names}

    def load(self, name: str, *shape: int) -> Tensor:
        """A tensor on the device, in the dtype of activations."""
        return self.read(name, *shape).to(self.ops.device, self.ops.dtype, copy=True)


class DummyWeights(Weights):
    """Random tensors of whatever shape is asked for, to measure speed with no checkpoint."""

    @contextmanager
    def open(self) -> Iterator[Self]:
        try:
            yield self
        finally:
            _random_tensor.cache_clear()

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.report_progress()
        return _random_tensor(self._prefix + name, shape, self.ops.dtype, self.ops.device)


@lru_cache(maxsize=3)  # a fused layer reads q, k and v many times over, for a slice of each head
def _random_tensor(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, dtype=dtype, device=device)
    return values.mul_((values.numel() / len(values)) ** -0.5 if len(shape) > 1 else 0.5)
