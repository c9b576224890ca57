"""The networks by themselves: other layouts, batches, precisions and dummy weights."""

import dataclasses
import math
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from support.tiny_families import PUBLISHED
from support.tiny_internvl import save_tiny_internvl_hf
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.protocol import BLOCK_SIZE
from vergence.engine.specs import read_spec
from vergence.kernels.delta_net import RecurrentBatch
from vergence.kernels.formats import CPU_INT8, Numerics
from vergence.kernels.ops import PagedBatch
from vergence.kernels.reference import ReferenceOps
from vergence.kernels.select import select_ops
from vergence.workers.layers import MediaRows, StepInputs
from vergence.workers.models import load_network
from vergence.workers.models.pieces import finish


class Model:
    def __init__(self, folder, dtype="float32", dummy=False, ops=None, **overrides):
        checkpoint = Checkpoint.open(folder)
        self.spec = read_spec(checkpoint, EngineConfig(hf_overrides=overrides))
        ops = ops or ReferenceOps(Numerics.unquantized(dtype))
        self.network = load_network(checkpoint, self.spec, ops, dummy=dummy)
        self.takes_any_shape = self.spec.vision.native_resolution or self.spec.family == "gemma4"

    def items(self):
        """Three items, of different shapes if the encoder allows that."""
        vision, shapes = self.spec.vision, [(1, 48, 48)] * 3
        if self.takes_any_shape:
            cell = vision.patch_size * vision.merge_size
            shapes = [
                (1, 5 * cell, 9 * cell),
                (1 + vision.native_resolution, 6 * cell, cell),
                (1, cell, cell),
            ]
        random = np.random.default_rng(0)
        return [torch.tensor(random.integers(256, size=(*s, 3), dtype=np.uint8)) for s in shapes]

    def encode(self, items):
        return self.network.vision(items)

    def logits(self):
        """For a prompt of one text token, the items, and another text token."""
        decoder, width = self.network.decoder, self.spec.decoder.width
        features = self.encode(self.items())
        length, blocks = len(features) + 2, len(features) // BLOCK_SIZE + 2
        x = decoder.embed(torch.arange(length))
        x[1:-1] = features[:, :width]
        decoder.allocate_cache(blocks, rows=1)
        indices = [[0, length], [length], [0], [range(blocks)], range(length)]
        batch = PagedBatch(*(torch.tensor(each, dtype=torch.int32) for each in indices))
        media = [MediaRows(slice(1, length - 1), features[:, width:], ends_item=True)]
        if self.spec.decoder.is_recurrent:
            batch = dataclasses.replace(batch, recurrent=RecurrentBatch(*[batch.table_rows] * 2))
        inputs = decoder.layer_inputs and decoder.layer_inputs(torch.arange(length), x, media)
        step = StepInputs(decoder.cos_sin(torch.arange(length)), batch, media, inputs)
        return decoder.logits(decoder(x, step)).float()


@pytest.mark.parametrize("name", PUBLISHED)
def test_items_in_a_batch_do_not_affect_each_other(tiny, name):
    model = Model(tiny(name))
    items = model.items()
    alone = torch.cat([model.encode([item]) for item in items])
    torch.testing.assert_close(model.encode(items), alone, atol=1e-4, rtol=0)
    assert alone.shape[1] == model.spec.embedding_width
    if not model.takes_any_shape:
        assert len(alone) == len(items) * model.spec.vision.max_item_tokens


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_half_precision_is_near_float32(tiny, name, dtype):
    # Rounding can tip a router's choice, so here every token takes every expert.
    routed = (
        {"text_config": {"num_experts_per_tok": 6, "top_k_experts": 6}} if "moe" in name else {}
    )
    exact, half = (Model(tiny(name), each, **routed).logits() for each in ("float32", dtype))
    assert (half - exact).norm() / exact.norm() < 16 * torch.finfo(getattr(torch, dtype)).eps


def test_an_encoder_whose_activations_exceed_float16_is_still_right_in_it(tiny, tmp_path):
    """Qwen2.5-VL's last block writes such values to a few channels."""
    shutil.copytree(tiny("qwen2_5_vl"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["visual.blocks.2.mlp.down_proj.weight"][[5, 17]] *= 30_000
    save_file(tensors, tmp_path / "model.safetensors")
    exact, half, largest = Model(str(tmp_path)), Model(str(tmp_path), "float16"), []
    merger = exact.network.vision._merger
    exact.network.vision._merger = lambda x, *rest: (
        largest.append(x.abs().max()) or merger(x, *rest)
    )
    expected, actual = exact.encode(exact.items()), half.encode(half.items())
    assert largest[0] > 2 * torch.finfo(torch.float16).max
    assert (actual - expected).norm() / expected.norm() < 16 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_language_model_loads_alone(tiny, name):
    roles = set()

    class Watching(ReferenceOps):
        def pack_linear(self, spec):
            roles.add(spec.role)
            return super().pack_linear(spec)

    checkpoint = Checkpoint.open(tiny(name))
    network = load_network(checkpoint, replace(read_spec(checkpoint), vision=None), Watching())
    assert (network.vision, roles - {"gate"}) == (None, {"decoder", "head"})


@pytest.mark.parametrize("name", PUBLISHED)
def test_dummy_weights_need_no_tensor_names(tiny, name):
    assert Model(tiny(name), dummy=True).logits().isfinite().all()


@pytest.mark.parametrize(
    "name", [n for n in PUBLISHED if n.startswith(("qwen", "gemma", "internvl-hf"))]
)
def test_a_checkpoint_saved_again_by_transformers_is_the_same_model(tiny, tmp_path, name):
    if name == "internvl-hf":
        folder = save_tiny_internvl_hf(tmp_path, resaved=True)
    else:
        folder = PUBLISHED[name](tmp_path, resaved=True)
    assert b'"model.language_model.norm.weight"' in (tmp_path / "model.safetensors").read_bytes()
    published, resaved = Model(tiny(name)), Model(folder)
    assert resaved.spec == published.spec
    assert torch.equal(resaved.logits(), published.logits())


def test_the_large_internvit_is_the_same_in_both_layouts(tiny, tmp_path):
    converted = Model(save_tiny_internvl_hf(tmp_path, "qwen2", "6B"))
    assert torch.equal(converted.logits(), Model(tiny("internvl-qwen2-6B")).logits())


def test_the_first_pixel_shuffle_leaves_a_tile_transposed(tiny):
    first, second = (Model(tiny("internvl-llama-6B"), ps_version=v) for v in ("v1", "v2"))
    grids = [model.encode(model.items()).view(3, 6, 6, -1) for model in (first, second)]
    torch.testing.assert_close(grids[0], grids[1].transpose(1, 2))


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("min_queries", [1, 1024], ids=["all heads", "one head"])
def test_an_item_in_pieces_gives_the_same_bits(tiny, name, min_queries, monkeypatch):
    monkeypatch.setattr("vergence.workers.models.vision.MIN_PIECE_QUERIES", min_queries)
    model, limit = Model(tiny(name), ops=select_ops(CPU_INT8, 2)), 250_000
    item = model.items()[:1]
    costs = list(model.network.vision.encode(item, limit))
    assert torch.equal(finish(model.network.vision.encode(item, limit)), model.encode(item))
    whole = list(model.network.vision.encode(item, math.inf))
    assert sum(costs) == pytest.approx(sum(whole))
    assert len(costs) > len(whole)
    # Only attention within windows is never split.
    assert sum(cost > 2 * limit for cost in costs) <= 2 * (name == "qwen2_5_vl")


def test_a_dummy_matrix_is_made_once_however_many_slices_are_taken(tiny, monkeypatch):
    folder, shapes, randn = tiny("qwen3_5"), [], torch.randn
    monkeypatch.setattr(
        torch, "randn", lambda shape, **how: shapes.append(shape) or randn(shape, **how)
    )
    decoder = Model(folder, dummy=True).spec.decoder
    assert shapes.count((2 * 4 * 256, decoder.width)) == len(decoder.attentions)
