"""Keeps the CPU kernels' packed layers on disk, so that the next start need not pack them."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import BinaryIO, TypeVar

from ...engine.sizing.host import usable_cores
from ...kernels.cpu import CpuOps
from ...kernels.cpu.packed_file import UnusableFileError, read_layers, write_layers
from ...kernels.cpu.reuse import KeptLayer, LayersDifferError
from .cache_folder import FOLDER_VARIABLE, OFF, CacheFolder
from .cache_key import cache_key
from .weights import Weights

MIN_BYTES = 64 << 20  # a smaller model packs in a tenth of a second
# The start waits for a small file, or a command that gives one answer would exit first.
MAX_AWAITED_BYTES, MAX_WAIT_S = 512 << 20, 1.0
MAX_READING_THREADS = 8
WRITER_NAME, WRITER_NICENESS = "weight cache", 19

Loaded = TypeVar("Loaded")

logger = logging.getLogger("vergence")


def load_with_cache(weights: Weights, cache: CacheFolder, load: Callable[[bool], Loaded]) -> Loaded:
    """`load` is told whether its layers are packed already. A faulty cache only costs time."""
    ops = weights.ops
    # The exact mode has little to compute, and its layers are twice the checkpoint's size.
    # On transformers' own code, the layers depend on more than the key holds.
    if not isinstance(ops, CpuOps) or ops.numerics.is_exact or weights.spec.hf:
        return load(False)

    def current_key() -> str:
        return cache_key(weights.checkpoint, weights.spec, ops, weights.ranks)

    try:
        key = current_key()
    except OSError as error:
        logger.info("The cache of packed weights is not used: %s", error)
        return load(False)

    try:
        if file := cache.open(key):
            with file:
                threads = min(usable_cores(), MAX_READING_THREADS)
                layers = read_layers(file, key, threads, weights.report_progress)
            with ops.packer.reusing(layers):
                loaded = load(True)
            logger.info("Read the packed weights from %s", cache.path(key))
            return loaded
    except (OSError, UnusableFileError, LayersDifferError) as error:
        logger.warning(
            "Packing the weights again, since %s is unusable: %s", cache.path(key), error
        )
        cache.remove(key)

    with ops.packer.keeping() as layers:
        loaded = load(False)
    with suppress(OSError):
        if _size(layers) >= MIN_BYTES and current_key() == key:  # no file changed meanwhile
            writer = threading.Thread(None, _write, WRITER_NAME, (cache, key, layers), daemon=True)
            writer.start()
            writer.join(MAX_WAIT_S if _size(layers) <= MAX_AWAITED_BYTES else 0)
    return loaded


def _write(cache: CacheFolder, key: str, layers: Sequence[KeptLayer]) -> None:
    """Runs beside the first requests, and gives way to them."""
    if sys.platform == "linux":  # elsewhere, threads have no priority of their own
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), WRITER_NICENESS)

    def write(file: BinaryIO) -> None:
        write_layers(file, key, layers)

    try:
        if cache.add(key, _size(layers), write):
            logger.info("Kept the packed weights in %s, for the next start", cache.path(key))
    except (OSError, UnusableFileError) as error:
        logger.info(
            "The packed weights are not kept in %s: %s. Set %s to another folder, or to %s.",
            *(cache.folder, error, FOLDER_VARIABLE, OFF),
        )


def _size(layers: Sequence[KeptLayer]) -> int:
    return sum(len(layer.packed.memory) for layer in layers)
