"""Measures how much of the decoding speed is kept with a LoRA adapter."""

import json
import tempfile
from pathlib import Path
from statistics import median

import torch
import uvloop
from rich.console import Console
from rich.table import Table
from safetensors.torch import save_file

from ...engine.checkpoint import Checkpoint
from ...engine.specs.adapters import CONFIG, WEIGHTS_FILES
from ...workers.hf.skeleton import build_skeleton, linear_roles
from ..client import Client
from ..server import NO_SPECULATION, LocalServer
from ..workloads import WORKLOADS, Inputs
from .targets import verdict

RANK = 16
REQUIRED_SHARE = 0.85
ROUNDS = 7
REQUEST_TIMEOUT_S = 600.0


def run(model: str, serve_flags: list[str]) -> bool:
    """Takes turns between a server with the adapter and one without."""
    table = Table("", "No adapter", "Adapter", "Kept", title=f"Requests/s, median of {ROUNDS}")
    shares, flags = {}, [model, *NO_SPECULATION, *serve_flags]
    with tempfile.TemporaryDirectory() as folder:
        _save_adapter(model, Path(folder))
        with LocalServer(*flags) as plain, LocalServer(*flags, "--adapters", folder) as adapted:
            for name in ("solo", "many", "photo"):
                sides = (plain, name, None), (adapted, name, "default")
                _, *rounds = ([uvloop.run(_rate(*x)) for x in sides] for _ in range(1 + ROUNDS))
                shares[name] = median(ours / base for base, ours in rounds)
                rates = (f"{median(each):.3g}" for each in zip(*rounds, strict=True))
                table.add_row(name, *rates, f"{shares[name]:.0%}")
    passed = min(shares["solo"], shares["many"]) >= REQUIRED_SHARE
    Console().print(table, f"Decoding keeps {REQUIRED_SHARE:.0%}: {verdict(passed)}")
    return passed


def _save_adapter(model: str, folder: Path) -> None:
    """With random weights, on every linear layer but the head."""
    skeleton = build_skeleton(Checkpoint.open(model), {}, torch.float32)
    roles, tensors = linear_roles(skeleton), {}
    for name, layer in skeleton.named_modules():
        if isinstance(layer, torch.nn.Linear) and roles[layer] != "head":
            shapes = {"A": (RANK, layer.in_features), "B": (layer.out_features, RANK)}
            for factor, shape in shapes.items():
                tensors[f"base_model.model.{name}.lora_{factor}.weight"] = torch.randn(shape) / 100
    save_file(tensors, folder / WEIGHTS_FILES[0])
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


async def _rate(server: LocalServer, workload: str, adapter: str | None) -> float:
    bodies = [body | {"model": adapter} for body in WORKLOADS[workload].first_bodies(Inputs.new())]
    async with Client(server.base_url, REQUEST_TIMEOUT_S) as client:
        seconds, _ = await client.time_in_full(bodies)
    return len(bodies) / seconds
