"""vLLM's own command, which here also obeys a limit on the instruction set."""

# pyright: reportMissingImports=false

import os

import torch

# vLLM picks its kernel library by asking torch what the processor has, and has no setting for it.
# This is outside the guard below because its workers, which are spawned, import this module too.
if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":
    for feature in ("avx512", "avx512_bf16", "vnni", "amx_tile", "amx_fp16"):
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
