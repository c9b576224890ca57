"""Tells one model from another by its files, whatever it is called and wherever it lies."""

from pathlib import Path

import msgspec
from blake3 import blake3

from ...engine.checkpoint import Checkpoint
from ...engine.config import EngineConfig
from ...engine.specs.adapters import read_adapters

SAMPLES_PER_FILE, SAMPLE_BYTES = 256, 4096


def fingerprint(checkpoint: Checkpoint, config: EngineConfig) -> str:
    """The weights must be on disk. Stored results depend on this never changing.

    Hashing all the weights would take minutes. Training changes nearly every value of a tensor
    that it touches, so evenly spread samples tell a fine-tune from its base.
    """
    settings = [checkpoint.read_json("config.json"), config.hf_overrides]
    digest = blake3(msgspec.json.encode(settings, order="sorted"))
    weight_files = [] if config.load_format == "dummy" else checkpoint.weight_files()
    paths = [*map(checkpoint.path, weight_files)]
    for adapter in read_adapters(config, checkpoint):
        digest.update(msgspec.json.encode([adapter.name, adapter.scaling], order="sorted"))
        paths.append(Path(adapter.file))
    for path in paths:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for sample in range(SAMPLES_PER_FILE):
                file.seek(size * sample // SAMPLES_PER_FILE)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest(8)
