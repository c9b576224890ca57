"""Image and video preprocessing, and prompt conventions, for each family of models."""

from .base import Preprocessor
from .cogvlm2 import CogVLM2
from .gemma3 import Gemma3
from .gemma4 import Gemma4
from .hf import HfPreprocessor
from .internvl import InternVL
from .layout import ItemShape, Layout, Size, VideoHeader
from .part_settings import PartSettings
from .qwen2_vl import Qwen2VL
from .qwen3_vl import Qwen3VL
from .smolvlm import SmolVLM

__all__ = ["FAMILIES", "ItemShape", "Layout", "PartSettings", "Preprocessor", "Size", "VideoHeader"]

# By ModelSpec.family, for every model that has a vision tower.
FAMILIES: dict[str, type[Preprocessor]] = {
    "cogvlm2": CogVLM2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "internvl": InternVL,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen2VL,
    "qwen3_5": Qwen3VL,
    "qwen3_vl": Qwen3VL,
    "smolvlm": SmolVLM,
    "transformers": HfPreprocessor,
}
