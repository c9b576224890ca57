"""A model's files, from a local folder or the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any, Self

import msgspec

from .errors import StartupError
from .hub import OnBytes, download, download_newest, record_revision

SETTINGS_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHTS_FILES = [  # in transformers' order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
DEFAULT_REVISION = "main"


class Checkpoint(msgspec.Struct, frozen=True):
    name: str  # as the user gave it
    folder: str
    revision: str = DEFAULT_REVISION

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Self:
        """Downloads only the settings files, so that a model can be refused before its weights."""
        folder, revision = Path(name).expanduser(), revision or DEFAULT_REVISION
        if folder.is_dir():
            if revision != DEFAULT_REVISION:
                raise StartupError(
                    f"{name} is a folder, and has no revisions. "
                    "Leave out --revision, or give the model's hub name."
                )
            return cls(name, str(folder.resolve()))
        if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"{name} is not a folder. Give a model's folder or its hub name.")
        return cls(name, download_newest(name, revision, SETTINGS_FILES), revision)

    @property
    def commit(self) -> str | None:
        """The hub's commit that all the files come from; None for a folder."""
        return None if Path(self.name).expanduser().is_dir() else Path(self.folder).name

    def path(self, file: str) -> Path:
        return Path(self.folder, file)

    def read_json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        """A settings file's content; empty if the file is optional and absent."""
        if not self.path(file).exists():
            if required:
                raise StartupError(f"{self.name} has no {file}. Is it a whole model folder?")
            return {}
        return self._parse(file, dict[str, Any], "a JSON object")

    def read_json_list(self, file: str) -> list[dict[str, Any]]:
        exists = self.path(file).exists()
        return self._parse(file, list[dict[str, Any]], "a list of objects") if exists else []

    def fetch(self, file: str) -> Path | None:
        """Downloads one more file, if need be. None if there is no such file."""
        if self.commit and not self.path(file).exists():
            # The client warns if nothing matches, and the settings always do.
            download(self.name, [file, "*config.json"], lambda done, total: None, self.commit)
        return self.path(file) if self.path(file).exists() else None

    def image_settings(self, *, required: bool = True) -> dict[str, Any]:
        """The image processor's settings, from wherever this checkpoint keeps them."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested or self.read_json("preprocessor_config.json", required=required)

    def weight_files(self) -> list[str]:
        """Those of the preferred format that is here. An index's shards may be missing."""
        return next(filter(None, map(self._files_of, WEIGHTS_FILES)), WEIGHTS_FILES[:1])

    def fetch_weights(self, on_bytes: OnBytes | None = None) -> None:
        """Without `on_bytes`, a download draws the hub's own progress bars."""
        if self.commit and self._missing_weights():
            self._download_weights(on_bytes)
        if missing := self._missing_weights():
            raise StartupError(
                f"{self.name} has no {missing[0]}. "
                "Weights must be safetensors, or PyTorch's .bin files."
            )
        self.use_offline()

    def use_offline(self) -> None:
        """From now on its revision means this commit when the hub cannot be reached."""
        if self.commit:
            record_revision(Path(self.folder), self.revision)

    def _parse(self, file: str, kind: Any, described: str) -> Any:
        path = self.path(file)
        try:
            # Not msgspec: Python writes NaN and Infinity into these files.
            return msgspec.convert(json.loads(path.read_bytes()), kind)
        except msgspec.ValidationError:
            raise StartupError(f"{path} must hold {described}. Download it again.") from None
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {error}. Download it again.") from None

    def _download_weights(self, on_bytes: OnBytes | None) -> None:
        for file in WEIGHTS_FILES:
            if not file.endswith(".json"):  # indexes came with the settings
                # The client warns if nothing matches, and config.json always does.
                download(self.name, [file, "config.json"], on_bytes, self.commit)
            if self._files_of(file):
                break
        if shards := self._missing_weights():
            download(self.name, shards, on_bytes, self.commit)

    def _files_of(self, file: str) -> list[str]:
        """The shards that an index lists, or the file itself. Empty if it is absent."""
        if file.endswith(".json"):
            return sorted(set((self.read_json(file).get("weight_map") or {}).values()))
        return [file] if self.path(file).exists() else []

    def _missing_weights(self) -> list[str]:
        return [file for file in self.weight_files() if not self.path(file).exists()]
