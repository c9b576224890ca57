"""Maps a file of tensors into memory."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...engine.errors import StartupError

LFS_POINTER = b"version https://git-lfs"


def map_file(path: Path, stack: ExitStack) -> dict[str, Callable[[], Tensor]]:
    """A reader for each tensor of a file, valid while the stack is open."""
    try:
        with path.open("rb") as start:
            if start.read(len(LFS_POINTER)) == LFS_POINTER:
                raise StartupError(
                    f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder."
                )
        if path.suffix == ".bin":
            tensors = torch.load(path, "cpu", weights_only=True, mmap=True)  # runs no pickled code
            return {name: tensor.detach for name, tensor in tensors.items()}
        file = stack.enter_context(safe_open(path, "pt"))
        return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
    except (pickle.UnpicklingError, AttributeError):
        raise StartupError(f"{path} holds more than tensors. Convert it to safetensors.") from None
    except (OSError, RuntimeError, SafetensorError) as error:
        raise StartupError(f"Cannot read {path}: {error}. Download it again.") from None
