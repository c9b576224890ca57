"""Whether a model gives embeddings, and how: as any sentence-transformers files of its own say."""

from typing import Any, Literal

from msgspec import Struct

from ..checkpoint import Checkpoint
from ..config import EngineConfig
from ..errors import StartupError
from .settings import decoder_section, read_config

MODES: dict[str, Literal["last", "mean"]] = {
    "lasttoken": "last",
    "mean": "mean",
    "mean_tokens": "mean",
}


class PoolingSpec(Struct, frozen=True, kw_only=True):
    mode: Literal["last", "mean"] = "last"
    normalize: bool = True
    # Whether a plain text becomes a user's message, with the instruction as its system prompt.
    # If not, the instruction goes before it.
    as_chat: bool = False
    instruction: str = ""
    add_generation_prompt: bool = False


def read_pooling(checkpoint: Checkpoint, config: EngineConfig) -> PoolingSpec | None:
    """None if the model is to generate."""
    if config.convert == "none":
        return None
    listed = checkpoint.read_json_list("modules.json")
    modules = {str(each.get("type")).rpartition(".")[2]: each.get("path", "") for each in listed}
    if "Pooling" not in modules and config.convert == "auto":
        return None
    model, problems = read_config(checkpoint, config), []
    if (model | decoder_section(model)).get("is_causal") is False:
        problems.append("attention in both directions")
    spec = _described(checkpoint, modules, problems) if modules else PoolingSpec()
    if problems:
        raise StartupError(
            f"{checkpoint.name} cannot be served for embeddings, since it asks for "
            f"{' and '.join(problems)}. Supported: the last token or the mean of a causal model, "
            "with or without normalization. --convert none generates text with it."
        )
    return spec


def _described(checkpoint: Checkpoint, modules: dict[str, str], problems: list[str]) -> PoolingSpec:
    others = modules.keys() - {"Transformer", "Pooling", "Normalize"}
    problems += [f"a {name} module" for name in sorted(others)]
    checkpoint.fetch(file := f"{modules.get('Pooling', '1_Pooling')}/config.json")
    pooling = checkpoint.read_json(file, required=not others)
    inputs = checkpoint.read_json("sentence_bert_config.json")
    prompts = checkpoint.read_json("config_sentence_transformers.json")
    modes = _modes(pooling)
    if len(modes) != 1 or modes[0] not in MODES:
        problems.append(f"pooling by {', '.join(modes) or 'nothing'}")
    if inputs.get("do_lower_case"):
        problems.append("do_lower_case")
    mode = "last" if problems else MODES[modes[0]]
    if mode == "mean" and pooling.get("include_prompt") is False:
        problems.append("a mean without its prompt")
    template = (inputs.get("processing_kwargs") or {}).get("chat_template") or {}
    return PoolingSpec(
        mode=mode,
        normalize="Normalize" in modules,
        as_chat="message" in (inputs.get("modality_config") or {}),
        instruction=(prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or "",
        add_generation_prompt=bool(template.get("add_generation_prompt")),
    )


def _modes(pooling: dict[str, Any]) -> list[str]:
    """Older files have a switch for each mode."""
    if named := pooling.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    switches = (key.partition("pooling_mode_")[2] for key, on in pooling.items() if on)
    return [*filter(None, switches)]
