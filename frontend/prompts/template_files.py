"""Finds a model's chat template, or reads the one that the operator gave."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from ...engine.checkpoint import Checkpoint
from ...engine.errors import StartupError
from ..families.internvl import INTERNVL1_5_SYSTEM, INTERNVL2_5_SYSTEM, INTERNVL2_SYSTEM, InternVL

LMDEPLOY_TEMPLATE = """\
{%- set opening = {"system": t.system, "user": t.user, "assistant": t.assistant, "tool": t.tool} %}
{%- set closing =
    {"system": t.eosys, "user": t.eoh, "assistant": t.eoa + t.separator, "tool": t.eotool} %}
{%- if t.meta_instruction is not none and messages[0].role != "system" %}
    {{- t.system + t.meta_instruction + t.eosys }}
{%- endif %}
{%- for message in messages if message.role != "tool" or t.tool %}
    {{- opening[message.role] }}
    {%- if image and message.content is not string %}
        {%- for part in message.content %}
            {{- image if part.type == "image" else part.text }}
        {%- endfor %}
    {%- else %}{{ "" + message.content }}{% endif %}
    {{- closing[message.role] }}
{%- endfor %}
{%- if add_generation_prompt %}{{ t.assistant }}{% endif %}"""

CHATML = {
    **{role: f"<|im_start|>{role}\n" for role in ("system", "user", "assistant")},
    "eosys": "<|im_end|>\n",
    "eoh": "<|im_end|>\n",
    "eoa": "<|im_end|>",
    "separator": "\n",
    "stop_words": ["<|im_end|>"],
}
CHATML_WITHOUT_NEWLINES = CHATML | {"eosys": "<|im_end|>", "eoh": "<|im_end|>", "separator": ""}
# LMDeploy's names for the templates of the families here. Its JSON may start from one.
NAMED_TEMPLATES = {
    "internvl-internlm2": CHATML | {"meta_instruction": INTERNVL1_5_SYSTEM},
    "internvl2-internlm2": CHATML_WITHOUT_NEWLINES | {"meta_instruction": INTERNVL2_SYSTEM},
    "internvl2_5": CHATML | {"meta_instruction": INTERNVL2_5_SYSTEM},
    "qwen": CHATML | {"meta_instruction": "You are a helpful assistant."},
}


class LMDeployTemplate(msgspec.Struct, kw_only=True):
    user: str
    assistant: str
    system: str = ""
    tool: str = ""
    meta_instruction: str | None = None
    eosys: str = ""
    eoh: str = ""
    eoa: str = ""
    eotool: str = ""
    separator: str = ""
    stop_words: list[str] = []
    capability: Literal["chat"] = "chat"


@dataclass(frozen=True)
class TemplateFile:
    path: Path
    jinja: str
    variables: dict[str, Any] = field(default_factory=dict)
    stop_words: list[str] = field(default_factory=list)


def find_template(checkpoint: Checkpoint, override: str | None) -> TemplateFile | None:
    if override is not None:
        return _read_override(checkpoint, override)
    if checkpoint.path("chat_template.jinja").exists():
        return _read_file(checkpoint, checkpoint.path("chat_template.jinja"))
    for file in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        jinja = checkpoint.read_json(file).get("chat_template")
        if isinstance(jinja, list):
            jinja = {entry["name"]: entry["template"] for entry in jinja}.get("default")
        if jinja:
            return TemplateFile(checkpoint.path(file), jinja)
    return None


def _read_override(checkpoint: Checkpoint, override: str) -> TemplateFile:
    if "{%" in override or "{{" in override:  # vLLM takes the template itself too
        return TemplateFile(Path("--chat-template"), override)
    path = Path(override).expanduser()
    if override in NAMED_TEMPLATES and not path.is_file():
        return _from_lmdeploy(checkpoint, path, {"model_name": override})
    return _read_file(checkpoint, path)


def _read_file(checkpoint: Checkpoint, path: Path) -> TemplateFile:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix != ".json" and not text.lstrip("{ \t\r\n").startswith('"'):
            return TemplateFile(path, text)
        settings = {name: value for name, value in json.loads(text).items() if value is not None}
        if "chat_template" in settings:
            return TemplateFile(path, settings["chat_template"])
        return _from_lmdeploy(checkpoint, path, settings)
    except (OSError, ValueError, AttributeError, TypeError, msgspec.ValidationError) as error:
        raise StartupError(
            f"Cannot read the chat template {path}: {error}. It must be a file of Jinja, or of "
            "LMDeploy's JSON with the text around each role spelled out, or one of the names "
            f"{', '.join(NAMED_TEMPLATES)}. Without --chat-template the model's own applies."
        ) from None


def _from_lmdeploy(checkpoint: Checkpoint, path: Path, settings: dict[str, Any]) -> TemplateFile:
    name = settings.get("model_name", "")
    # InternVL's model cards give InternLM2's template a system text of their own.
    is_internlm2 = name == "internlm2" and "meta_instruction" in settings
    base = CHATML if is_internlm2 else NAMED_TEMPLATES.get(name, {})
    pieces = msgspec.convert(base | settings, LMDeployTemplate)
    # LMDeploy's templates see only text, in which a line break follows each of InternVL's images.
    is_internvl = "InternVL" in str(checkpoint.read_json("config.json").get("architectures"))
    image = f"{InternVL.image_text}\n" if is_internvl else None
    variables = {"t": msgspec.structs.asdict(pieces), "image": image}
    return TemplateFile(path, LMDEPLOY_TEMPLATE, variables, pieces.stop_words)
