"""Packed layers as a file: their memory end to end, an index, and a footer that checks the index.

The file is read, not mapped. A mapping gets huge pages only on some file systems, and without them
decoding is slower. Its pages could also be evicted, or change after they were checked.
"""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, BinaryIO

import msgspec
import torch
from blake3 import blake3
from torch import Tensor

from .allocators import Bytes, WeightSlabs
from .native import CData, ffi
from .packing import PackedLayer
from .reuse import KeptLayer

PIECE_BYTES = 16 << 20  # each has a digest of its own, so that threads can share the reading
FOOTER = struct.Struct("<Q32s")  # the index's offset and digest
MAX_INDEX_BYTES = 1 << 30


class UnusableFileError(Exception):
    """The file is damaged, or cannot hold these layers."""


class _Pointer(msgspec.Struct, array_like=True):
    at: int  # within the layout
    owner: int  # which of `_owned`
    offset: int


class _Layer(msgspec.Struct, array_like=True):
    label: str
    layout: bytes
    pointers: list[_Pointer]
    memory_bytes: int
    indices: tuple[str, list[int], bytes] | None  # dtype, shape and values


class _Index(msgspec.Struct, array_like=True):
    layers: list[_Layer]
    digests: list[bytes]


def write_layers(file: BinaryIO, key: str, layers: Sequence[KeptLayer]) -> None:
    index, offset = _Index([*map(_describe, layers)], []), 0
    for piece in _pieces(layers):
        index.digests.append(blake3(piece.data).digest())
        offset += file.write(piece.data)
    encoded = msgspec.msgpack.encode(index)
    file.write(encoded + FOOTER.pack(offset, _index_digest(key, encoded)))


def read_layers(
    file: BinaryIO, key: str, threads: int, report_progress: Callable[[], None]
) -> list[KeptLayer]:
    """Every byte is checked, and the layers do not depend on the file afterwards."""
    index, slabs = _read_index(file, key), WeightSlabs()
    layers = [_restore(each, slabs.take(each.memory_bytes)) for each in index.layers]
    pieces = [*_pieces(layers)]

    def read(piece: Bytes, offset: int) -> bytes:
        os.preadv(file.fileno(), [piece.data], offset)  # a short read fails the check
        return blake3(piece.data).digest()

    pool = ThreadPoolExecutor(threads)
    try:
        digests = pool.map(read, pieces, accumulate(map(len, pieces), initial=0))
        for found, expected in zip(digests, index.digests, strict=True):
            if found != expected:
                raise UnusableFileError("its weights are damaged")
            report_progress()
    finally:
        pool.shutdown(cancel_futures=True)
    return layers


def _read_index(file: BinaryIO, key: str) -> _Index:
    end = file.seek(0, os.SEEK_END) - FOOTER.size
    file.seek(max(end, 0))
    offset, digest = FOOTER.unpack(file.read(FOOTER.size).ljust(FOOTER.size))
    if 0 < end - offset <= MAX_INDEX_BYTES:
        file.seek(offset)
        if _index_digest(key, encoded := file.read(end - offset)) == digest:
            return msgspec.msgpack.decode(encoded, type=_Index)
    raise UnusableFileError("it is cut off, or its index is damaged")


def _index_digest(key: str, encoded: bytes) -> bytes:
    """It covers the key, so that a file under another one's name is refused."""
    return blake3(key.encode() + encoded).digest()


def _pieces(layers: Sequence[KeptLayer]) -> Iterator[Bytes]:
    for _, packed in layers:
        for start in range(0, len(packed.memory), PIECE_BYTES):
            yield packed.memory[start : start + PIECE_BYTES]


def _describe(layer: KeptLayer) -> _Layer:
    packed, pointers = layer.packed, []
    layout, owned = ffi.addressof(packed.layout), _owned(packed.memory, packed.indices)
    for at in _pointer_offsets(ffi.typeof("Layer")):
        if address := _word(layout, at)[0]:
            owner = next((n for n, x in enumerate(owned) if x.start <= address <= x.stop), None)
            if owner is None:
                raise UnusableFileError(f"{layer.label} points outside its own memory")
            pointers.append(_Pointer(at, owner, address - owned[owner].start))
    indices = None
    if packed.indices is not None:
        values = packed.indices.numpy()
        indices = values.dtype.name, [*values.shape], values.tobytes()
    return _Layer(layer.label, bytes(ffi.buffer(layout)), pointers, len(packed.memory), indices)


def _restore(stored: _Layer, memory: Bytes) -> KeptLayer:
    indices = None
    if stored.indices:
        dtype, shape, values = stored.indices
        indices = torch.frombuffer(bytearray(values), dtype=getattr(torch, dtype)).view(shape)
    layout, owned = ffi.new("Layer *"), _owned(memory, indices)
    ffi.buffer(layout)[:] = stored.layout
    for each in stored.pointers:
        _word(layout, each.at)[0] = owned[each.owner].start + each.offset
    return KeptLayer(stored.label, PackedLayer(layout[0], memory, indices))


def _owned(memory: Bytes, indices: Tensor | None) -> list[range]:
    """The addresses that a layout may point to."""
    owned = [range(memory.ctypes.data, memory.ctypes.data + len(memory))]
    if indices is not None:
        owned.append(range(indices.data_ptr(), indices.data_ptr() + indices.nbytes))
    return owned


def _pointer_offsets(ctype: Any, at: int = 0) -> Iterator[int]:
    if ctype.kind == "pointer":
        yield at
    elif ctype.kind == "struct":
        for _, field in ctype.fields:
            yield from _pointer_offsets(field.type, at + field.offset)
    elif ctype.kind == "array":
        for item in range(ctype.length):
            yield from _pointer_offsets(ctype.item, at + item * ffi.sizeof(ctype.item))


def _word(layout: CData, at: int) -> CData:
    return ffi.cast("uintptr_t *", ffi.cast("char *", layout) + at)
