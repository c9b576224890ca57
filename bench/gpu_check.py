"""Checks every GPU kernel, times it beside PyTorch and the card's ceilings, then runs the engine.

The kernel part needs only torch, triton and NumPy, and runs from a bare checkout.
"""

import argparse
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

NO_GPU = (
    "PyTorch sees no NVIDIA GPU here, so nothing was checked. With --interpret this script runs "
    "small sizes on Triton's interpreter, which shows that it works but says nothing of speed."
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--interpret", action="store_true", help="Small sizes, without a GPU")
    parser.add_argument("--only", choices=["kernels", "engine"])
    arguments = parser.parse_args()
    if arguments.interpret:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported

    import torch

    if not (arguments.interpret or torch.cuda.is_available()):
        print(NO_GPU, file=sys.stderr)
        return 2
    passed, gpu = True, None
    if not arguments.interpret:
        gpu = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    if arguments.only != "engine":
        from .gpu.kernel_check import check_kernels

        passed = check_kernels(arguments.interpret)
        torch.cuda.empty_cache()
    if arguments.only != "kernels":
        if all(map(find_spec, ["llguidance", "msgspec", "tokenizers", "zmq"])):
            from .gpu.engine_check import check_engine

            passed &= check_engine(gpu)
        else:
            print("\nThe engine was not run, since it is not installed: pip install .")
    print("\nEvery check that ran has passed." if passed else "\nSOME CHECKS FAILED.")
    return 0 if passed else 1


if __name__ == "__main__":
    if __package__:
        sys.exit(main())
    # Run as a file: the checkout stands in for the package.
    sys.modules["vergence"] = package = ModuleType("vergence")
    package.__path__ = [str(Path(__file__).resolve().parents[1])]
    runpy.run_module("vergence.bench.gpu_check", run_name="__main__")
