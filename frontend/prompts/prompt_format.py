"""How one model's prompts are written, as its checkpoint and the engine's flags say."""

from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint
from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.specs import ModelSpec, read_config
from ..chat_messages import MediaPart
from ..errors import InvalidValue
from ..families import FAMILIES, Preprocessor
from ..families.hf import HfPreprocessor
from ..text.tokenizer import Tokenizer
from ..tool_formats.hermes import HERMES
from .control_tokens import control_ids
from .media_io import frame_settings
from .template import ChatTemplate
from .template_files import TemplateFile, find_template
from .tokenizing import PromptTokenizer


class PromptFormat:
    """Loading one reads files and blocks. It needs neither an event loop nor the weights."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        model_config = read_config(checkpoint, config)
        self.preprocessor = _load_preprocessor(config, checkpoint, spec, model_config)
        family = self.preprocessor or Preprocessor  # whose defaults suit a text model
        file = _choose_template(config, checkpoint, family, model_config)
        stop_words = file.stop_words if file else []
        self.tokenizer = Tokenizer(checkpoint, [*family.end_tokens, *stop_words], family.needs_bos)
        # A stop word that is not a single token has to be matched in the answer's text.
        self.stop_strings = [word for word in stop_words if self.tokenizer.token_id(word) is None]
        media_texts = {"image": family.image_text, "video": family.video_text}
        self.template = file and ChatTemplate(file, self.tokenizer, media_texts)
        written = [file.jinja, self.template.sample()] if file and self.template else []
        self.control_ids = control_ids(self.tokenizer, family, written)
        self.vocab_size = spec.decoder.vocab_size
        self.prompt_tokenizer = PromptTokenizer(
            self.tokenizer, self.template, self.preprocessor, self.vocab_size
        )
        self.prompt_tokenizer.check_agreement(model_config)
        self.tool_format = self.template.tool_format if self.template else HERMES
        tags = self.tokenizer.reasoning_tags
        self.may_reason = self.tokenizer.token_id(tags.start) is not None or bool(
            file and (tags.start in file.jinja or tags.end in file.jinja)
        )

    def limit_items(self, patches: int) -> None:
        """Scales images down to the largest encoder item that the memory plan allows."""
        if self.preprocessor and patches:
            self.preprocessor = self.preprocessor.limited_to(patches)

    def image_tokens(self, width: int, height: int) -> int:
        """The prompt tokens that such an image costs; 0 if the model takes none."""
        if not self.preprocessor:
            return 0
        return self.prompt_tokenizer.media_tokens(self.preprocessor.layout(width, height))

    def preprocessor_for(
        self,
        mm_processor_kwargs: dict[str, Any] | None,
        media_io_kwargs: dict[str, Any] | None = None,
    ) -> Preprocessor | None:
        """The preprocessor with one request's settings applied."""
        preprocessor = self.preprocessor
        frames = frame_settings(media_io_kwargs) if media_io_kwargs else None
        if frames and preprocessor and preprocessor.takes_video:
            preprocessor = preprocessor.configure(frames)
        try:
            return _configured(preprocessor, mm_processor_kwargs)
        except ValueError as error:
            raise InvalidValue(f"mm_processor_kwargs: {error}.", "mm_processor_kwargs") from None


def preprocessor_of(part: MediaPart, preprocessor: Preprocessor) -> Preprocessor:
    """The request's preprocessor, with the part's own settings applied."""
    if not part.settings:
        return preprocessor
    try:
        return preprocessor.for_part(part.settings, is_video=part.kind == "video")
    except ValueError as error:
        raise InvalidValue(f"{part.param}: {error}.", part.param) from None


def _load_preprocessor(
    config: EngineConfig, checkpoint: Checkpoint, spec: ModelSpec, model_config: dict[str, Any]
) -> Preprocessor | None:
    if not spec.vision:
        preprocessor = None
    elif spec.hf:
        preprocessor = HfPreprocessor.from_spec(spec)
    else:
        preprocessor = FAMILIES[spec.family].load(checkpoint, spec.vision, model_config)
    try:
        return _configured(preprocessor, config.mm_processor_kwargs)
    except ValueError as error:
        raise StartupError(f"--mm-processor-kwargs: {error}.") from None


def _choose_template(
    config: EngineConfig,
    checkpoint: Checkpoint,
    family: Preprocessor | type[Preprocessor],
    model_config: dict[str, Any],
) -> TemplateFile | None:
    name = Path(checkpoint.name).name
    if config.chat_template is None and (jinja := family.chat_template(model_config, name)):
        return TemplateFile(checkpoint.path("config.json"), jinja)
    return find_template(checkpoint, config.chat_template)


def _configured(
    preprocessor: Preprocessor | None, kwargs: dict[str, Any] | None
) -> Preprocessor | None:
    if not kwargs:
        return preprocessor
    if not preprocessor:
        raise ValueError("this model takes no images. Leave it out")
    return preprocessor.configure(kwargs)
