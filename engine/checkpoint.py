"""A model's files, from a local folder or the Hugging Face Hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import msgspec

from .errors import StartupError

SETTINGS_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHTS_FILES = ["model.safetensors", "pytorch_model.bin"]  # preferred first; each may be sharded

OnBytes = Callable[[int, int], None]  # bytes downloaded, and the total known so far


class Checkpoint(msgspec.Struct, frozen=True):
    name: str  # as the user gave it
    folder: str

    @classmethod
    def open(cls, name: str) -> Self:
        """Downloads only the settings files, so that a model can be refused before its weights."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, str(folder.resolve()))
        if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"{name} is not a folder. Give a model's folder or its hub name.")
        return cls(name, _download(name, SETTINGS_FILES, on_bytes=lambda done, total: None))

    def path(self, file: str) -> Path:
        return Path(self.folder, file)

    def read_json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        """A settings file's content; empty if the file is optional and absent."""
        path = self.path(file)
        if not path.exists():
            if required:
                raise StartupError(f"{self.name} has no {file}. Is it a whole model folder?")
            return {}
        try:
            # Not msgspec: Python writes NaN and Infinity into these files.
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {error}. Download it again.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object. Download it again.")
        return content

    def image_settings(self, *, required: bool = True) -> dict[str, Any]:
        """The image processor's settings, from wherever this checkpoint keeps them."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested or self.read_json("preprocessor_config.json", required=required)

    def weight_files(self) -> list[str]:
        candidates = self._weight_candidates()
        return next((files for files in candidates if not self._missing(files)), candidates[0])

    def fetch_weights(self, on_bytes: OnBytes | None = None) -> None:
        """Without `on_bytes`, a download draws the hub's own progress bars."""
        for files in (candidates := self._weight_candidates()):
            if (missing := self._missing(files)) and not Path(self.name).expanduser().is_dir():
                # The snapshot's folder is named after its commit, which the weights must share.
                _download(self.name, missing, on_bytes, revision=Path(self.folder).name)
            if not self._missing(files):
                return
        raise StartupError(
            f"{self.name} has no {self._missing(candidates[0])[0]}. "
            "Weights must be safetensors, or PyTorch's .bin files."
        )

    def _weight_candidates(self) -> list[list[str]]:
        """The sets of files that may hold the weights. A shard index ends the search."""
        candidates = []
        for file in WEIGHTS_FILES:
            if index := self.read_json(f"{file}.index.json").get("weight_map"):
                return [*candidates, sorted(set(index.values()))]
            candidates.append([file])
        return candidates

    def _missing(self, files: list[str]) -> list[str]:
        return [file for file in files if not self.path(file).exists()]


def _download(
    name: str, patterns: list[str], on_bytes: OnBytes | None, revision: str | None = None
) -> str:
    from huggingface_hub import snapshot_download  # slow to import, and folders never need it

    try:
        return snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=on_bytes and _reporting_bar(on_bytes),
        )
    except Exception as error:  # the hub client raises HTTP, OS and validation errors alike
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"{name} is not a folder, and the hub did not supply it: {reason} "
            "Check the name, and set HF_TOKEN if the model is gated."
        ) from None


def _reporting_bar(on_bytes: OnBytes) -> Any:
    """A tqdm class that calls `on_bytes` and draws nothing."""
    from huggingface_hub.utils.tqdm import tqdm

    byte_bars: list[tqdm] = []  # the hub may keep two: of bytes received, and of bytes written

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            if options.get("unit") == "B":
                byte_bars.append(self)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if total := min((bar.total or 0 for bar in byte_bars), default=0):
                on_bytes(int(min(max(bar.n for bar in byte_bars), total)), int(total))

    return Bar
