import json
from types import SimpleNamespace

import pytest

from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.frontend import SamplingParams
from vergence.frontend.params.resolver import SamplingResolver


@pytest.fixture
def resolve(tmp_path):
    settings = {"eos_token_id": [7, 8], "temperature": 0.6, "top_k": 20, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"llm_config": {"eos_token_id": 9}}))

    def resolved(mode="auto", **fields):
        config, checkpoint = EngineConfig(generation_config=mode), Checkpoint.open(str(tmp_path))
        resolver = SamplingResolver(config, checkpoint, frozenset([2]), vocab_size=100)
        return resolver.resolve(resolver.check(SamplingParams(**fields)), None, has_grammar=False)

    return resolved


def test_the_request_beats_the_checkpoint_which_beats_the_default(resolve):
    assert (resolve().temperature, resolve().top_k, resolve().top_p) == (0.6, 20, 1.0)
    assert (resolve(temperature=0).temperature, resolve(top_k=-1).top_k) == (0, 0)
    assert (resolve("none").temperature, resolve("none").top_k) == (1.0, 0)


def test_stop_tokens(resolve):
    assert resolve("none", stop_token_ids=[5]).stop_token_ids == {2, 5, 7, 8, 9}
    assert resolve(stop_token_ids=[5], ignore_eos=True).stop_token_ids == {5}


def test_a_prediction_has_no_token_that_the_model_lacks(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    resolver = SamplingResolver(EngineConfig(), Checkpoint.open(str(tmp_path)), frozenset(), 100)
    tokenizer = SimpleNamespace(encode=lambda text: list(text.encode()))
    assert resolver.prediction(SamplingParams(prediction="AzBC"), tokenizer, longest=3) == [65, 66]
