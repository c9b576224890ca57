"""Runs a text model on one sequence, in this process."""

import torch
import transformers

from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.specs import read_spec
from vergence.kernels.ops import PagedBatch
from vergence.workers.layers import StepInputs
from vergence.workers.models import load_network

IDS = torch.arange(3, 280, 7)


def load(folder, ops, dummy=False, **options):
    checkpoint = Checkpoint.open(str(folder))
    spec = read_spec(checkpoint, EngineConfig(**options))
    return load_network(checkpoint, spec, ops, dummy=dummy)


def logprobs(folder, ops, ids=IDS):
    decoder, positions = load(folder, ops).decoder, torch.arange(len(ids), dtype=torch.int32)
    decoder.allocate_cache(len(ids), rows=1)
    starts = torch.tensor([0, len(ids)], dtype=torch.int32)
    batch = PagedBatch(starts, starts[1:], starts[:1], positions[None], positions)
    states = decoder(decoder.embed(ids), StepInputs(decoder.cos_sin(positions), batch))
    return decoder.logits(states).float().log_softmax(-1)


@torch.no_grad()
def reference_logprobs(config, weights, ids=IDS):
    """From transformers, in float32."""
    config = transformers.AutoConfig.for_model(**config)
    floats = {name: weight.float() for name, weight in weights.items()}
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=floats, dtype=torch.float32
    )
    return model(ids[None]).logits[0].log_softmax(-1)


def mean_kl(wanted, got):
    return (wanted.exp() * (wanted - got)).sum(-1).mean().item()
