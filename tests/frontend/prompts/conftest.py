import json
import os
import shutil
from pathlib import Path

import pytest
import tokenizers

from support.tiny import SMOLLM, SMOLVLM
from vergence.engine.checkpoint import Checkpoint
from vergence.engine.config import EngineConfig
from vergence.engine.specs import read_spec
from vergence.frontend.media.loader import MediaLoader
from vergence.frontend.params.options import Options
from vergence.frontend.prompts import ChatInput, PromptBuilder, PromptFormat, RawInput, TokenLimits
from vergence.frontend.telemetry.trace import RequestTrace


class Builder(PromptBuilder):
    """Takes limits and options as keywords, and returns the pixels' reservation at once."""

    def __init__(self, model, media, **flags):
        checkpoint = Checkpoint.open(str(model))
        config = EngineConfig(model=str(model), **flags)
        prompt_format = PromptFormat(config, checkpoint, read_spec(checkpoint, config))
        super().__init__(config, prompt_format, media)
        self.tokenizer = prompt_format.tokenizer

    async def chat(self, messages, max_model_len=8192, **options):
        return await self._prompt(ChatInput(messages), max_model_len, **options)

    async def raw(self, prompt, images=(), max_model_len=8192, **options):
        return await self._prompt(RawInput(prompt, images), max_model_len, **options)

    async def text(self, messages, **options):
        prompt = await self.chat(messages, **options)
        return self.tokenizer.decode(prompt.tokens, skip_special=False)

    async def _prompt(self, source, max_model_len, max_tokens=1, count_only=False, **options):
        limits = TokenLimits(max_model_len, max_tokens, count_only)
        options = Options(**{"trusted": False} | options)
        prompt = await self.build(source, options, limits, RequestTrace())
        items = prompt.items
        prompt.release()
        if prompt.media:
            prompt.media.items = items
        return prompt


@pytest.fixture(scope="session")
async def build():
    """Builders share one set of media processes."""
    builders, media = [], MediaLoader(EngineConfig(mm_processor_cache_gb=0))
    media.start()

    async def build(model, **flags):
        builders.append(builder := Builder(model, media, **flags))
        return builder

    yield build
    for builder in builders:
        builder.close()
    await media.close()
    assert media.pixels.used == media.kept.used == 0


@pytest.fixture(scope="session")
async def smolvlm(build):
    return await build(SMOLVLM)


@pytest.fixture(scope="session")
async def smollm(build):
    return await build(SMOLLM)


@pytest.fixture(scope="session")
async def tiny(build, tiny_vlm):
    return await build(tiny_vlm, limit_mm_per_prompt={"image": 20})


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Copies a published model's settings, and gives it SmolLM2's words with its own markup."""
    if not (root := os.environ.get("VERGENCE_CHECKPOINTS")):
        pytest.skip("VERGENCE_CHECKPOINTS is not set")

    def published(name, *markup):
        folder = tmp_path_factory.mktemp(name)
        for file in Path(root, name).glob("*.json"):
            if file.name != "added_tokens.json":
                shutil.copyfile(file, folder / file.name)
        checkpoint = Checkpoint.open(str(folder))
        settings, config = map(checkpoint.read_json, ["tokenizer_config.json", "config.json"])
        words = tokenizers.Tokenizer.from_file(str(Checkpoint.open(SMOLLM).path("tokenizer.json")))
        added = settings.pop("added_tokens_decoder", {}).values()
        words.add_tokens([tokenizers.AddedToken(**token) for token in added])
        words.add_special_tokens(list(markup))
        words.save(str(folder / "tokenizer.json"))
        config.pop("image_token_id", None)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return published
