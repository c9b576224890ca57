"""In each quantized format, a model equals transformers running its dequantized weights."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file

from support.quantized_models import IDS, logprobs, mean_kl, reference_logprobs
from support.quantized_writers import (
    SCHEMES,
    copy_quantized,
    load_config,
    pack_awq,
    pack_words,
    save_quantized,
)
from support.reference import TOLERANCE, downloaded
from support.tiny import SMOLVLM, save_tiny_text_model
from vergence.bench.quality.accuracy import MAX_KL, PASSAGES
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.sizing.host import usable_cores
from vergence.engine.sizing.precision import choose_precision
from vergence.engine.specs import read_spec
from vergence.kernels.cpu import CpuOps
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT8
from vergence.kernels.reference import ReferenceOps


def test_the_writers_pack_the_documented_words():
    values = torch.arange(8)
    assert pack_awq(values).item() == 0x75316420
    assert pack_words(values, 4).item() == 0x76543210
    assert pack_to_int32(values[None].char() - 8, 4).item() == 0x76543210
    stored, _ = SCHEMES["gptq"].quantize(torch.ones(8, 32))
    assert stored["qzeros"].item() == 0x77777777  # GPTQ stores the zero point, 8, minus one


@pytest.mark.parametrize("name", SCHEMES)
def test_a_tiny_model(tiny_llm, tmp_path, name):
    weights = copy_quantized(tiny_llm, SCHEMES[name], tmp_path)
    expected = reference_logprobs(load_config(tiny_llm), weights)
    for ops in (CpuOps(CPU_FLOAT32, 1), ReferenceOps()):
        torch.testing.assert_close(logprobs(tmp_path, ops), expected, rtol=0, atol=1e-4)
    assert mean_kl(expected, logprobs(tmp_path, CpuOps(CPU_INT8, 1))) < MAX_KL


@pytest.mark.parametrize("name", ["fp8 block", "fp8 w8a16"])
@pytest.mark.filterwarnings("ignore")  # of the libraries that read them
@torch.no_grad()
def test_transformers_reads_an_fp8_checkpoint_the_same(tmp_path, name):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    copy_quantized(
        save_tiny_text_model(tmp_path / "float", **sizes), SCHEMES[name], tmp_path / name
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
    expected = model(IDS[None]).logits[0].log_softmax(-1)
    actual = logprobs(tmp_path / name, CpuOps(CPU_FLOAT32, 1))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_the_fp8_flag_rounds_the_decoder_as_a_quantizer_would(tiny_llm, tmp_path):
    spec = read_spec(Checkpoint.open(tiny_llm))
    options = EngineConfig(device="cuda", dtype="float32", quantization="fp8")
    ops = ReferenceOps()
    ops.numerics = choose_precision(options, spec).numerics
    weights = copy_quantized(tiny_llm, SCHEMES["fp8 dynamic"], tmp_path)
    expected = reference_logprobs(load_config(tiny_llm), weights)
    torch.testing.assert_close(logprobs(tiny_llm, ops), expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def smolvlm_decoder():
    """Its config and tensors as a text model's, and the tokens of some text."""
    folder = downloaded(SMOLVLM)
    tensors = {
        name.replace("text_model.", ""): tensor
        for name, tensor in load_file(Path(folder, "model.safetensors")).items()
        if name.startswith(("model.text_model.", "lm_head."))
    }
    config = transformers.AutoConfig.from_pretrained(folder).text_config.to_dict()
    text = "<|im_start|>User: " + " ".join(PASSAGES[:2])
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    return config | {"architectures": ["LlamaForCausalLM"]}, tensors, torch.tensor(ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "gptq", "w8a8", "w4a16", "fp8 block"])
def test_the_real_smolvlm_decoder(smolvlm_decoder, tmp_path, name):
    config, tensors, ids = smolvlm_decoder
    scheme = SCHEMES[name]
    if getattr(scheme, "group", None):
        scheme = replace(scheme, group=64)  # 576 is 9 of these
    expected = reference_logprobs(config, save_quantized(tensors, config, scheme, tmp_path), ids)
    exact, default = (
        logprobs(tmp_path, CpuOps(mode, usable_cores()), ids) for mode in (CPU_FLOAT32, CPU_INT8)
    )
    torch.testing.assert_close(exact, expected, rtol=0, atol=TOLERANCE)
    assert mean_kl(expected, default) < MAX_KL
