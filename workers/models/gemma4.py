"""Gemma 4: an encoder on a whole image of any shape, whose patches are averaged into tokens."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...engine.specs import ModelSpec, VisionSpec
from ...kernels.ops import Norm
from ..hardware.transfer import upload
from ..layers import Linear, Part, Stack, load_norm
from ..layers.half import DecoderNames
from ..layers.norm import unit_norm
from ..layers.rotary import plain_frequencies
from ..loading.weights import Weights
from ..ranks import ALONE, Ranks
from .decoder import Decoder
from .network import Network
from .patches import ImageNormalization, PixelNormalizer, space_to_depth
from .pieces import Pieces
from .row_share import RowShare
from .vision import Patches, PausableLayer, VisionEncoder

NAMES = DecoderNames(mlp_norm="pre_feedforward_layernorm")
UNCHANGED = ImageNormalization((0, 0, 0), (1, 1, 1))
CLIPS = ("input_min", "input_max", "output_min", "output_max")
# RoPE turns the first half of a head by the column and the second by the row, pairing channels
# within each half. In this order of its quarters, the pairs are those of the kernels.
QUARTERS = (0, 2, 1, 3)

Projection = Callable[[Tensor], Tensor]


class Projections:
    """Loads linear layers that share an input: as one, unless each clamps it in its own way."""

    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        self._weights, self._clipped = weights, spec.clipped

    def __call__(
        self,
        inputs: int,
        outputs: int,
        rows: dict[str, list[range]],
        norm: Norm | None = None,
        gated: bool = False,
        input_shard: range | None = None,
    ) -> Projection:
        """`rows` has those to take of each layer. With `gated`, they are a gate and its up."""
        weights = self._weights
        load = partial(
            Linear.load, weights, inputs, role="vision", bias=False, input_shard=input_shard
        )
        parts = {
            name: [Part(f"{name}.linear", outputs, r) for r in own] for name, own in rows.items()
        }
        if not self._clipped:
            fused = [part for own in parts.values() for part in own]
            return load(fused, norm=norm, gated=gated, activation="gelu_tanh" if gated else None)
        layers = [
            (load(own), [(weights / name).load(clip) for clip in CLIPS])
            for name, own in parts.items()
        ]

        def run(x: Tensor) -> Tensor:
            x = weights.ops.normalize(x, norm) if norm else x
            ys = [layer(x.clamp(*clips[:2])).clamp_(*clips[2:]) for layer, clips in layers]
            if not gated:
                return torch.cat(ys, 1)
            weights.ops.gate(ys[1], ys[0], "gelu_tanh")
            return ys[1]

        return run


class Gemma4VisionLayer(PausableLayer):
    """It has norms before and after each branch, and on each head of q, k and v."""

    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        super().__init__(weights, spec)
        if spec.shards == 1:
            weights = replace(weights, ranks=ALONE)
        width, dim, (heads, channels) = spec.width, spec.head_dim, spec.shard(weights.ranks.rank)

        def norm(name: str, size: int = width) -> Norm:
            return load_norm(weights / name, "rms", size, spec.norm_eps)

        def head_norm(name: str, gain: float) -> Norm:
            stored = norm(f"self_attn.{name}", dim)
            quarters = stored.weight.float().chunk(4)
            return replace(stored, weight=torch.cat([quarters[n] for n in QUARTERS]) * gain)

        # The model does not scale its scores, so this undoes the kernels' scale.
        self._head_norms = [head_norm("q_norm", dim**0.5), head_norm("k_norm", 1)]
        self._head_norms.append(unit_norm(weights, dim, spec.norm_eps))
        self._post_norms = [norm(f"post_{half}_layernorm") for half in ("attention", "feedforward")]
        starts = (head + n * dim // 4 for head in heads[::dim] for n in QUARTERS)
        reordered = [range(start, start + dim // 4) for start in starts]
        attention, mlp = (Projections(weights / name, spec) for name in ("self_attn", "mlp"))
        qkv = {"q_proj": reordered, "k_proj": reordered, "v_proj": [heads]}
        self._qkv = attention(width, width, qkv, norm("input_layernorm"))
        self._output = attention(width, width, {"o_proj": [range(width)]}, input_shard=heads)
        up = {"gate_proj": [channels], "up_proj": [channels]}
        self._up = mlp(width, spec.mlp_width, up, norm("pre_feedforward_layernorm"), gated=True)
        self._down = mlp(spec.mlp_width, width, {"down_proj": [range(width)]}, input_shard=channels)

    def _project(self, patches: Patches, rows: slice) -> Tensor:
        assert patches.cos_sin
        qkv = self._qkv(patches.x[rows]).unflatten(1, (3, -1, self._head_dim))
        q, k, v = map(self._ops.normalize, qkv.unbind(1), self._head_norms)
        for each in (q, k):
            self._ops.apply_rope(each, *(table[rows] for table in patches.cos_sin))
        return torch.stack([q, k, v], 1, out=qkv)

    def _finish(self, x: Tensor, attended: Tensor) -> None:
        self._ops.normalize(self._output(attended), self._post_norms[0], residual=x)
        self._ops.normalize(self._down(self._up(x)), self._post_norms[1], residual=x)


class Gemma4Vision(VisionEncoder):
    def __init__(self, weights: Weights, spec: VisionSpec, decoder_width: int) -> None:
        assert spec.position_table_length
        tower, width = weights / "vision_tower", spec.width
        self._ops, self._spec = weights.ops, spec
        self._normalize = PixelNormalizer(weights, UNCHANGED)
        embedder, pixels = tower / "patch_embedder", 3 * spec.patch_size**2
        self._embed = Linear.load(embedder, pixels, {"input_proj": width}, "connector", bias=False)
        self._positions = embedder.load(
            "position_embedding_table", 2, spec.position_table_length, width
        )
        self._frequencies = plain_frequencies(spec.rope_base, spec.head_dim // 4).to(
            self._ops.device
        )
        layers = (Gemma4VisionLayer(tower / "encoder.layers" / i, spec) for i in range(spec.layers))
        self.layers = Stack(layers, weights.report_progress)
        names = ("std_bias", "std_scale") if spec.standardized else ()
        self._standardize = [tower.load(name, width).float() for name in names]
        norm, outputs = (
            unit_norm(weights, width, spec.norm_eps),
            {"embedding_projection": decoder_width},
        )
        self._connector = Linear.load(
            weights / "embed_vision", width, outputs, "connector", bias=False, norm=norm
        )

    def encode(
        self, items: list[Tensor], piece_flops: float, ranks: Ranks = ALONE
    ) -> Pieces[Tensor]:
        size, device = self._spec.patch_size, self._ops.device
        grids = [(item.shape[1] // size, item.shape[2] // size) for item in items]
        counts = [rows * columns for rows, columns in grids]
        share = RowShare(ranks, np.arange(sum(counts) + 1))
        places = np.concatenate([np.indices(grid).reshape(2, -1)[::-1].T for grid in grids])
        places = share.take(upload(places, device))  # [patches, column and row]
        pixels = torch.cat([space_to_depth(self._normalize(item), size) for item in items])
        x = self._embed(share.take(pixels).mul_(2).sub_(1))
        del pixels  # the image may stay paused for long
        x += self._positions[0, places[:, 0]] + self._positions[1, places[:, 1]]
        angles = (places[..., None] * self._frequencies).flatten(1)
        runs = share.runs(np.cumsum([0, *counts]), device)
        patches = Patches(x, share, runs, (angles.cos(), angles.sin()))
        for layer in self.layers:
            yield from layer(patches, piece_flops)
        images = share.gather(x).split(counts)
        return self._project(
            torch.cat([self._pool(*each) for each in zip(images, grids, strict=True)])
        )

    def _pool(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        squares = space_to_depth(x.view(1, *grid, -1), self._spec.merge_size)
        return squares.unflatten(1, (-1, self._spec.width)).mean(1, dtype=torch.float32)

    def _project(self, x: Tensor) -> Tensor:
        x *= self._spec.width**0.5
        if self._standardize:
            x.sub_(self._standardize[0]).mul_(self._standardize[1])
        return self._connector(x.to(self._ops.dtype))


def load_gemma4(weights: Weights, spec: ModelSpec) -> Network:
    model = weights / "model"
    decoder = Decoder(model / "language_model", weights / "lm_head", spec.decoder, NAMES)
    unserved = ["audio_tower", "embed_audio"] + ["vision_tower", "embed_vision"] * (not spec.vision)
    for module in unserved:
        (model / module).skip_all()
    return Network(decoder, spec.vision and Gemma4Vision(model, spec.vision, spec.decoder.width))
