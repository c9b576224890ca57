"""Copies a checkpoint in the int8 format that vLLM runs on a CPU: compressed-tensors' W8A8.

Weights are rounded to nearest with a scale a row, and activations get a scale a token as it runs.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BLOCK_WEIGHT = re.compile(r".*\.(layers|blocks)\.\d+\..*\.weight")
INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
SCHEME = {
    "targets": ["Linear"],
    "weights": INT8 | {"strategy": "channel", "dynamic": False},
    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
}
CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": SCHEME},
    "ignore": [r"re:^(?!.*\.(layers|blocks)\.\d+\.).*"],
}


def write_w8a8(source: Path, target: Path) -> None:
    for file in source.iterdir():
        if file.suffix == ".safetensors":
            save_file(_quantized(load_file(file)), target / file.name, {"format": "pt"})
        elif file.suffix in (".json", ".jinja", ".txt", ".model"):
            shutil.copyfile(file, target / file.name)
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": CONFIG}
    (target / "config.json").write_text(json.dumps(config))


def _quantized(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name, weight in list(tensors.items()):
        if weight.ndim == 2 and BLOCK_WEIGHT.fullmatch(name):
            scale = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 127
            tensors[name] = (weight / scale).round_().to(torch.int8)
            tensors[f"{name}_scale"] = scale
    return tensors


if __name__ == "__main__":
    write_w8a8(*map(Path, sys.argv[1:]))
