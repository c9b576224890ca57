"""The key of a rank's packed weights: a hash of everything that they were made from."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import msgspec
import psutil
import torch
from blake3 import blake3

from ...engine.checkpoint import Checkpoint
from ...engine.sizing.footprint import with_max_item
from ...engine.specs import ModelSpec
from ...kernels import cpu
from ...kernels.cpu import CpuOps
from ..ranks import Ranks

SAMPLES, SAMPLE_BYTES = 16, 4096  # of a file, for file systems whose timestamps say little


def cache_key(checkpoint: Checkpoint, spec: ModelSpec, ops: CpuOps, ranks: Ranks) -> str:
    """The spec has the flags' effects, such as those of --hf-overrides and --lora-modules."""
    tensors = [*map(checkpoint.path, checkpoint.weight_files())]
    tensors += [Path(adapter.file) for adapter in spec.adapters]
    spec = with_max_item(spec, 0)  # it follows the free memory, and shapes no layer
    settings = sorted(Path(checkpoint.folder).glob("*config.json"))
    code, started = [*_code_files()], psutil.Process().create_time()
    parts = [
        [*map(_identity, tensors)],
        [(path.name, blake3(path.read_bytes()).digest()) for path in [*settings, *code]],
        [spec, ops.numerics, ops.description, ranks, str(torch.__version__)],
    ]
    if newer := [path for path in code if path.stat().st_ctime > started]:
        raise OSError(f"{newer[0]} may have changed since it was loaded")
    return blake3(msgspec.msgpack.encode(parts, order="deterministic")).hexdigest(16)


def _identity(path: Path) -> tuple[object, ...]:
    """Hashing it all would take as long as packing. No edit or copy can keep a file's ctime."""
    found, samples = path.stat(), blake3()
    with path.open("rb") as file:
        for sample in range(SAMPLES):
            file.seek(found.st_size * sample // SAMPLES)
            samples.update(file.read(SAMPLE_BYTES))
    stamp = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return bytes(path.resolve()), stamp, samples.digest()


def _code_files() -> Iterator[Path]:
    """All that may cut, scale or lay out a layer."""
    library = find_spec("._library", cpu.__name__)
    assert library and library.origin
    yield Path(library.origin)
    kernels, workers = Path(cpu.__file__).parents[1], Path(__file__).parents[1]
    yield kernels / "cpu/csrc/api.h"
    for folder in (kernels, workers, workers.with_name("engine") / "specs"):
        yield from sorted(folder.rglob("*.py"))
