from types import SimpleNamespace

import pytest
import torch

from vergence.engine.specs import RopeSpec
from vergence.engine.specs.rope import DynamicScaling
from vergence.workers.layers.rotary import Rotary
from vergence.workers.rope_tables import STORED_POSITIONS, RopeTables

CPU = torch.device("cpu")
ROPES = [
    RopeSpec(dim=64, base=1e5),
    RopeSpec(dim=24, base=1e6, sections=(4, 4, 4)),
    RopeSpec(dim=64, base=1e4, scaling=DynamicScaling(factor=2.0, trained_positions=100)),
]


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("last", [STORED_POSITIONS - 1, STORED_POSITIONS])
def test_values_that_are_looked_up_equal_computed_ones_to_the_bit(rope, last):
    rotary = Rotary(rope, CPU)
    decoder = SimpleNamespace(cos_sin=lambda *arguments: {rope: rotary(*arguments)})
    spec = SimpleNamespace(ropes=[rope], dynamic_rope_from=rope.dynamic_from)
    tables = RopeTables(decoder, spec, 8, CPU)
    for at in [[0], [777, 3, 1025], [201, last]]:
        positions = torch.tensor([at] * 3, dtype=torch.int32)
        prompt_lengths = torch.full([len(at)], 200, dtype=torch.int32)
        tables.fill_for_text(positions, prompt_lengths)
        assert all(map(torch.equal, tables.views(len(at))[rope], rotary(positions, prompt_lengths)))
