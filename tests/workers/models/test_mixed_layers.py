"""A decoder whose layers differ in heads, MLP width and RoPE, against transformers' own layers."""

import asyncio

import pytest
import torch
import transformers
from msgspec.structs import asdict, replace
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from support.photos import ask
from support.reference import TINY_TOLERANCE, answer_of, assert_greedy_equal
from support.tiny import save_tiny_text_model, save_with_random_weights
from vergence.engine import specs
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.errors import StartupError
from vergence.engine.protocol import BLOCK_SIZE
from vergence.engine.sizing.footprint import kv_bytes_per_token, weights_bytes
from vergence.engine.sizing.memory import GIB, plan_memory
from vergence.engine.sizing.precision import Precision, describe_cpu
from vergence.engine.specs import AttentionSpec, LayerSpec, ModelSpec, read_spec
from vergence.engine.specs.llama import read_decoder
from vergence.frontend import AsyncEngine, SamplingParams
from vergence.kernels.formats import FLOAT32
from vergence.kernels.reference import ReferenceOps
from vergence.workers.models import load_network
from vergence.workers.ranks import Ranks

# The first and last layers share a RoPE table. The second differs in base, the third in size.
SHAPES = [
    {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": intermediate_size,
        "rope_parameters": {"rope_type": "default", "rope_theta": base},
    }
    for heads, kv_heads, head_dim, intermediate_size, base in [
        (6, 2, 16, 160, 10_000.0),
        (3, 1, 16, 64, 50.0),
        (4, 4, 32, 288, 10_000.0),
        (9, 3, 16, 96, 10_000.0),
    ]
]
DEVICE = describe_cpu(Precision(FLOAT32), 1, GIB)


class Reference:
    """Qwen3 in transformers, with each layer built from a config of its own."""

    def __init__(self, folder):
        self.folder = save_tiny_text_model(folder, "qwen3", num_hidden_layers=len(SHAPES))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        base = self.model.config.to_dict()
        self.configs = [
            transformers.Qwen3Config(**base | shape, attn_implementation="sdpa") for shape in SHAPES
        ]
        for index, config in enumerate(self.configs):
            self.model.model.layers[index] = Qwen3DecoderLayer(config, index)
        save_with_random_weights(self.model, folder)

    @torch.no_grad()
    def logprobs(self, question, answer):
        turn = [{"role": "user", "content": question}]
        prompt = self.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        body = self.model.model
        x = body.embed_tokens(torch.tensor([[*prompt, *answer[:-1]]]))
        for layer, config in zip(body.layers, self.configs, strict=True):
            cos_sin = Qwen3RotaryEmbedding(config)(x, torch.arange(x.shape[1])[None])
            x = layer(x, position_embeddings=cos_sin)
        return self.model.lm_head(body.norm(x))[0, -len(answer) :].log_softmax(-1)


def read_mixed_model(config):
    layers = tuple(read_decoder(config | shape, "qwen3").layers[0] for shape in SHAPES)
    return ModelSpec(family="text", decoder=replace(read_decoder(config, "qwen3"), layers=layers))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("mixed"))


@pytest.fixture(autouse=True)
def spec(reference, monkeypatch):
    """Only the frontend reads a config, so other processes need no patch."""
    monkeypatch.setitem(specs.READERS, "Qwen3ForCausalLM", read_mixed_model)
    return read_spec(Checkpoint.open(reference.folder))


@pytest.mark.parametrize("ranks", [1, 2])
async def test_the_engine_equals_the_reference(reference, request, ranks):
    """With chunked prefill; and recorded decode steps on one rank, uneven shards on two."""
    if ranks == 1:
        request.getfixturevalue("in_process")
    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=5)
    questions = ["What is a cat? " * 6, "Describe the table."]
    options = {"dtype": "float32", "max_num_batched_tokens": 19, "tensor_parallel_size": ranks}
    async with AsyncEngine(reference.folder, **options) as engine:
        answers = await asyncio.gather(*(answer_of(engine, ask(q), greedy) for q in questions))
    for question, answer in zip(questions, answers, strict=True):
        assert_greedy_equal(answer, reference.logprobs(question, answer.token_ids), TINY_TOLERANCE)


def test_layers_with_equal_rope_specs_share_a_table(spec):
    ropes = [(rope.dim, rope.base) for rope in spec.decoder.ropes]
    assert ropes == [(16, 10_000), (16, 50), (32, 10_000)]


class CountingOps(ReferenceOps):
    weights_bytes = cache_bytes = 0

    def pack_linear(self, spec):
        layer = super().pack_linear(spec)
        self.weights_bytes += layer.weight.nbytes
        return layer

    def allocate_cache(self, *shape):
        cache = super().allocate_cache(*shape)
        self.cache_bytes += cache.nbytes
        return cache


@pytest.mark.parametrize("numerics", [FLOAT32, FLOAT32.with_int8_kv()], ids=["float", "int8 kv"])
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 3), (1, 3), (2, 3)])
def test_the_plan_equals_the_bytes_held(reference, spec, numerics, rank, ranks):
    assert spec.decoder.vocab_size % ranks == 0  # or the plan would round the tables' shards
    ops, checkpoint = CountingOps(numerics), Checkpoint.open(reference.folder)
    decoder = load_network(checkpoint, spec, ops, ranks=Ranks(rank, ranks)).decoder
    decoder.allocate_cache(blocks=1, rows=1)
    device = replace(DEVICE, numerics=numerics)
    held = ops.weights_bytes + decoder.vocabulary.table.nbytes
    assert weights_bytes(spec, device, rank, ranks) == held
    assert kv_bytes_per_token(spec, device, rank, ranks) * BLOCK_SIZE == ops.cache_bytes


def test_the_layer_with_the_fewest_heads_limits_tensor_parallelism(spec):
    spec.decoder.check_tensor_parallel_size(3)
    with pytest.raises(StartupError, match="--tensor-parallel-size 3 or less"):
        spec.decoder.check_tensor_parallel_size(7)


def test_the_widest_layer_sets_the_activation_memory(spec):
    def activations(*layers):
        model = replace(spec, decoder=replace(spec.decoder, layers=layers))
        return plan_memory(EngineConfig(), model, DEVICE).activation_bytes

    layers = spec.decoder.layers
    assert activations(*layers) == activations(layers[2]) > activations(layers[0])


def test_state_for_each_row_is_planned_and_lowers_the_batch_size(spec):
    def plan(row_bytes):
        class Recurrent(AttentionSpec, frozen=True, kw_only=True):
            def bytes_per_row(self, numerics, rank, ranks):
                return row_bytes

        layers = [LayerSpec(Recurrent(**asdict(x.mixer)), x.mlp) for x in spec.decoder.layers]
        model = replace(spec, decoder=replace(spec.decoder, layers=tuple(layers)))
        return plan_memory(EngineConfig(max_num_seqs=64), model, DEVICE)

    assert plan(1000).activation_bytes - plan(0).activation_bytes == 64 * len(SHAPES) * 1000
    assert plan(4 << 20).limits.step_sequences == 32  # 64 rows of 16 MiB would take all of 1 GiB
