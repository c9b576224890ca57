"""The configs and tensor names of the real checkpoints, in the folder VERGENCE_CHECKPOINTS."""

import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
import transformers

from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.specs import read_spec
from vergence.frontend import StartupError
from vergence.frontend.cli import main
from vergence.kernels.formats import Numerics
from vergence.kernels.reference import ReferenceOps
from vergence.workers.loading.weights import DERIVED_SUFFIX, Weights
from vergence.workers.models import NETWORKS
from vergence.workers.ranks import Ranks

FOLDER = Path(os.environ.get("VERGENCE_CHECKPOINTS", "unset"))
NOT_NATIVE = ("GLM-OCR", "MiniCPM")  # prefixes
# InternVL2.5-8B's index comes without its config, which differs from the 2B's in these.
INTERNVL_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
UNQUANTIZED = {"quantization_config": None, "llm_config": {"quantization_config": None}}

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="VERGENCE_CHECKPOINTS names no folder")


def models_with(file, native=True):
    names = sorted(path.parent.name for path in FOLDER.glob(f"*/{file}"))
    return [name for name in names if name.startswith(NOT_NATIVE) != native]


def shapes_read(model, overrides, stored=()):
    """Loads a full-size network on the meta device. Returns the shape of each tensor it reads."""
    shapes = {}

    class Spy(Weights):
        def __contains__(self, name):
            return self._prefix + name in stored

        def read(self, name, *shape):
            shapes[self._prefix + name] = shape
            return torch.empty(shape, device="meta")

    checkpoint = Checkpoint.open(str(FOLDER / model))
    spec = read_spec(checkpoint, EngineConfig(hf_overrides=overrides))
    ops = ReferenceOps(Numerics.unquantized("bfloat16"), "meta")
    NETWORKS[spec.family](Spy(checkpoint, spec, ops, Ranks(), lambda: None), spec)
    return shapes


@pytest.mark.parametrize("model", models_with("tensors.txt"))
def test_the_loader_reads_exactly_the_published_tensors(model):
    header, *lines = (FOLDER / model / "tensors.txt").read_text().splitlines()
    count, total_bytes = map(int, re.findall(r"\d+", header))
    names = {
        pattern.replace(".N.", f".{index}.")
        for pattern, repeats in map(str.split, lines)
        for index in range(int(repeats))
    }
    assert len(names) == count
    if model == "InternVL2_5-8B":
        shapes = shapes_read("InternVL2-2B", {"llm_config": INTERNVL_8B}, names)
    else:
        shapes = shapes_read(model, {}, names)
    derived = {name for name in names if name.endswith(DERIVED_SUFFIX)}
    assert shapes.keys() == names - derived
    values = sum(map(math.prod, shapes.values())) + 64 * len(derived)
    assert total_bytes / values in (2, 4)


@pytest.mark.parametrize("model", models_with("config.json"))
def test_plan_gets_the_size_right(model, capsys):
    flags = ["--dtype", "bfloat16", "--device", "cuda", "--memory-gb", "400", "--json"]
    assert main(["plan", str(FOLDER / model), *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    has_llm_config = "llm_config" in (FOLDER / model / "config.json").read_text()
    shapes = shapes_read(model, UNQUANTIZED if has_llm_config else {"quantization_config": None})

    def bytes_per_value(name, shape):
        is_packed = model.endswith("AWQ") and "model.layers." in name and len(shape) == 2
        return 0.5 + 2.5 / 128 if is_packed else 2  # a scale and a zero for each group of 128

    stored = sum(math.prod(shape) * bytes_per_value(name, shape) for name, shape in shapes.items())
    assert plan["weights_bytes"] == pytest.approx(stored, rel=0.02)
    keys = [shape[0] for name, shape in shapes.items() if re.search(r"model.*k_proj.weight", name)]
    if keys and not model.startswith("gemma"):  # whose sliding layers keep only a window
        assert plan["kv_bytes_per_token"] == 2 * 2 * sum(keys)


@pytest.mark.parametrize("model", models_with("config.json", native=False))
def test_other_architectures_have_no_native_reader(model):
    with pytest.raises(StartupError, match=r"The architecture of .* Supported: "):
        read_spec(Checkpoint.open(str(FOLDER / model)))


@pytest.mark.parametrize(
    "model", [m for m in models_with("config.json") if re.match("Qwen3|gemma", m)]
)
def test_plan_is_near_transformers_count_of_the_weights(model, capsys):
    flags = ["--dtype", "bfloat16", "--device", "cuda", "--memory-gb", "400", "--json"]
    assert main(["plan", str(FOLDER / model), *flags]) == 0
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(FOLDER / model)
        count = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert json.loads(capsys.readouterr().out)["weights_bytes"] == pytest.approx(
        2 * count, rel=0.01
    )
