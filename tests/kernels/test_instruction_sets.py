"""The choice of instruction set, its check at start-up, and what is particular to some of them."""

import logging
from contextlib import closing

import pytest
import torch

from support.emulation import EMULATED, ArmGuest, emulate
from vergence.kernels.checks import cpu as checks
from vergence.kernels.checks.random_inputs import RandomInputs, Scheme
from vergence.kernels.cpu import CpuOps, supported_isas
from vergence.kernels.formats import CPU_FLOAT32, CPU_INT4, CPU_INT8
from vergence.kernels.ops import LinearSpec
from vergence.kernels.select import select_ops

EMULATE = True
on_x86 = pytest.mark.skipif(not EMULATED, reason="The emulators need an x86 host")


@pytest.mark.parametrize(
    "numerics", [CPU_FLOAT32, CPU_INT8, CPU_INT4.with_int8_kv()], ids=["float32", "int8", "int4"]
)
def test_every_instruction_set_passes_the_start_up_check(isa, numerics):
    assert checks.find_fault(isa, numerics) is None


@pytest.mark.parametrize("error", [1.5, torch.nan])
@pytest.mark.parametrize("broken", range(1, len(supported_isas())))
def test_kernels_that_fail_the_check_give_way_to_the_next(monkeypatch, caplog, broken, error):
    isas = supported_isas()

    class WrongInBatches(CpuOps):
        def linear(self, x, *arguments):
            wrong = len(x) > 32 and self.description.split()[-1] in isas[:broken]
            return super().linear(x, *arguments).mul_(error if wrong else 1)

    monkeypatch.setattr(checks, "CpuOps", WrongInBatches)
    monkeypatch.setattr(logging.getLogger("vergence"), "handlers", [caplog.handler])
    assert select_ops(CPU_INT8, 1).description == f"C for {isas[broken]}"
    assert all(f"FOR {isa} FAILED" in caplog.text for isa in isas[:broken])
    assert "LinearTrial" in caplog.text


@pytest.mark.parametrize("limit", supported_isas())
def test_the_environment_limits_the_instruction_set(monkeypatch, limit):
    monkeypatch.setenv("VERGENCE_MAX_CPU_ISA", f" {limit.upper()}")
    assert select_ops(CPU_INT8, 1).description == f"C for {limit}"


def test_an_unknown_limit_names_the_known_ones(monkeypatch):
    monkeypatch.setenv("VERGENCE_MAX_CPU_ISA", "sse2")
    with pytest.raises(ValueError, match=r"VERGENCE_MAX_CPU_ISA is 'sse2'.*avx2"):
        supported_isas()


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize(
    ("numerics", "role", "scheme"),
    [
        (CPU_INT8, "decoder", None),
        (CPU_INT8, "vision", None),
        (CPU_INT4, "decoder", None),
        (CPU_INT8, "decoder", Scheme(4, 128, zeros=True)),
        (CPU_INT8, "decoder", Scheme(8, 64, zeros=True)),
    ],
)
def test_amx_gives_the_bits_of_the_vector_kernels(
    build_folder, monkeypatch, numerics, role, scheme
):
    model = emulate("amx", build_folder, monkeypatch)
    tiles, vectors = CpuOps(numerics, 2, "amx"), CpuOps(numerics, 2, model.vector_isa)
    spec = LinearSpec(RandomInputs(tiles).matrix(70, 768, scheme), None, role)
    on_tiles, on_vectors = tiles.pack_linear(spec), vectors.pack_linear(spec)
    for rows in (1, 7, 8, 16, 17, 32, 33, 49, 96, 103, 104):
        x, before = torch.randn(rows, 768), model.products
        assert torch.equal(tiles.linear(x, on_tiles), vectors.linear(x, on_vectors))
        assert (model.products > before) == (rows >= 8)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize(("isa_name", "cpu"), [("neon", "cortex-a72"), ("i8mm", "neoverse-n1")])
def test_an_arm_processor_is_not_given_instructions_that_it_lacks(build_folder, isa_name, cpu):
    with closing(ArmGuest(build_folder, isa_name, cpu)) as guest:
        assert guest.kernels is None
