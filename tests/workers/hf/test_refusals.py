"""What cannot be served rightly is refused with the reason, before its weights download."""

import json

import pytest

from support.hub import NAME
from support.tiny import save_tiny_text_model
from vergence.frontend import AsyncEngine, StartupError
from vergence.workers.hf import decoder, encoder

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def refusal(hub):
    async def start(folder, config=None, **options):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        files["config.json"] = json.dumps(
            json.loads(files["config.json"]) | (config or {})
        ).encode()
        hub.push(files)
        with pytest.raises(StartupError) as raised:
            async with AsyncEngine(NAME, **options):
                pass
        assert "config.json" in hub.downloaded
        assert "model.safetensors" not in hub.downloaded
        return str(raised.value)

    return start


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"tensor_parallel_size": 2}, "Leave out --tensor-parallel-size"),
        ({"kv_cache_dtype": "int8"}, "Leave out --kv-cache-dtype"),
        ({"rope_scaling_factor": 2}, "Leave out --rope-scaling-factor"),
        ({"mm_processor_kwargs": {"colour": 1}}, "sets colour, which its processor does not take"),
        ({"config": {"quantization_config": {"quant_method": "awq"}}}, "weights are quantized"),
    ],
)
async def test_options_that_need_a_native_family(refusal, tiny_type, options, phrase):
    assert phrase in await refusal(tiny_type("llava"), **options)


async def test_tokens_that_meet_outside_attention(refusal, tmp_path):
    """Packed in one row, its requests would run into each other through the convolutions."""
    (folder := tmp_path / "model").mkdir()
    save_tiny_text_model(folder, "lfm2", layer_types=["conv", "full_attention"])
    assert "layers of the kind conv" in await refusal(folder)


async def test_images_that_enter_by_cross_attention(refusal, tiny_type):
    assert "cannot be served on transformers' own code" in await refusal(tiny_type("mllama"))


async def test_a_checkpoint_s_own_code_is_never_run(refusal, tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_tiny_text_model(folder)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"architectures": ["Own"], "auto_map": {"AutoConfig": "own.Config"}}
    assert "a checkpoint's own code is never run" in await refusal(folder, config)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        (decoder, "position_ids", lambda positions, spec: 2 * positions[:1].long()),
        (encoder, "scaled", lambda q, options: 3 * q),
    ],
)
async def test_the_check_at_start_up_notices_a_fault(tiny_type, monkeypatch, module, name, fault):
    from vergence.workers.hf.probe import main  # noqa: F401  (so that it keeps the right functions)

    monkeypatch.setattr(module, name, fault)
    with pytest.raises(StartupError, match="failed its check"):
        async with AsyncEngine(str(tiny_type("llava")), dtype="float32"):
            pass
