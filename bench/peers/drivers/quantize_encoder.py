"""Copies an exported OpenVINO model, and gives its encoder int8 activations with static scales.

With int8 weights alone, OpenVINO multiplies in float32 unless the processor has VNNI or bf16.
The scales are calibrated on noise, which gives the right speed but no useful answers.
"""

# pyright: reportMissingImports=false

import sys
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import openvino
from openvino.passes import ConstantFolding, Manager

ENCODERS = "openvino_vision_embeddings*_model.xml"  # the largest has the transformer's layers
PATCHES = 64
# For inputs whose axes are all dynamic: SmolVLM's, at one tile of 512 pixels.
SHAPES = {
    "pixel_values": (1, 3, 512, 512),
    "patch_attention_mask": (1, 32, 32),
    "patch_position_ids": (1, 1024),
}


def quantize_encoder(source: Path, target: Path) -> None:
    path = max(source.glob(ENCODERS), key=lambda file: file.with_suffix(".bin").stat().st_size)
    model = openvino.Core().read_model(path)
    passes = Manager()
    passes.register_pass(ConstantFolding())  # NNCF wants the weights as floats
    passes.run_passes(model)
    quantized = nncf.quantize(
        model,
        nncf.Dataset([{port.any_name: _noise(port) for port in model.inputs}]),
        subset_size=1,
        model_type=nncf.ModelType.TRANSFORMER,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            disable_bias_correction=True,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),
        ),
    )
    openvino.save_model(quantized, target / path.name, compress_to_fp16=False)
    for file in source.glob("[!.]*"):
        if file.stem != path.stem:
            (target / file.name).hardlink_to(file)


def _noise(port: Any) -> np.ndarray:
    axes = [axis.get_length() if axis.is_static else PATCHES for axis in port.partial_shape]
    shape, dtype = SHAPES.get(port.any_name, axes), port.element_type.to_dtype()
    if port.element_type.is_real():
        return np.random.default_rng(0).standard_normal(shape).astype(dtype)
    return np.ones(shape, dtype)


if __name__ == "__main__":
    quantize_encoder(*map(Path, sys.argv[1:]))
