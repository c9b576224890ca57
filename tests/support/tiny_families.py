"""Every family's tiny checkpoints, by name."""

from functools import partial

from .tiny_cogvlm2 import save_tiny_cogvlm2
from .tiny_gemma import CONFIGS as GEMMAS
from .tiny_gemma import save_tiny_gemma
from .tiny_internvl import save_tiny_internvl, save_tiny_internvl_hf
from .tiny_qwen import save_tiny_qwen

# Each takes an existing folder, fills it, and returns it as a string.
PUBLISHED = {
    "qwen2_vl": partial(save_tiny_qwen, family="qwen2_vl"),
    "qwen2_5_vl": partial(save_tiny_qwen, family="qwen2_5_vl"),
    "qwen3_vl": partial(save_tiny_qwen, family="qwen3_vl"),
    "qwen3_vl_moe": partial(save_tiny_qwen, family="qwen3_vl_moe"),
    "qwen3_5": partial(save_tiny_qwen, family="qwen3_5"),
    "qwen3_5_moe": partial(save_tiny_qwen, family="qwen3_5_moe"),
    **{name: partial(save_tiny_gemma, name=name) for name in GEMMAS},
    "internvl-internlm2-300M": partial(save_tiny_internvl, decoder="InternLM2", encoder="300M"),
    "internvl-llama-6B": partial(save_tiny_internvl, decoder="Llama", encoder="6B"),
    "internvl-qwen2-6B": partial(save_tiny_internvl, decoder="Qwen2", encoder="6B"),
    "internvl-hf": save_tiny_internvl_hf,
    "cogvlm2": save_tiny_cogvlm2,
}
