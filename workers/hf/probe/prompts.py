"""What a processor does to a prompt: its placeholder, and the text that it adds."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

from msgspec.structs import replace

from ....engine.hf_processor import AFTER, BEFORE, load_processor, model_inputs, sample_image
from ....engine.specs.hf import ProcessorSpec, PromptSpec
from . import Unservable

# Which is cheapest depends on how a processor tiles. None is square, so that rows show.
SAMPLE_SIZES = [(336, 224), (448, 112), (256, 224)]

# For a checkpoint with no chat template, whose processor frames the prompt or writes a whole one.
ONE_TURN_TEMPLATE = """\
{%- if messages | length > 1 %}{{ raise_exception("this model takes a single message") }}{% endif %}
{%- set parts = messages[0].content %}
{%- set text = parts | selectattr("type", "eq", "text") | map(attribute="text") | join %}
{{- before }}{{ image * (parts | selectattr("type", "eq", "image") | list | length) }}
{{- between }}{{ text or default }}{{ after }}"""


class ProcessorProbe:
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        self._processor = load_processor(folder)
        if not hasattr(self._processor, "image_processor"):
            raise Unservable("it has no image processor")
        self._tokenizer = self._processor.tokenizer
        self._added = {
            i: token.content for i, token in self._tokenizer.added_tokens_decoder.items()
        }
        self._added = {i: text for i, text in self._added.items() if text.strip()}
        texts = sorted(self._added.values(), key=len, reverse=True)
        self._added_pattern = re.compile("|".join(map(re.escape, texts)))
        self._check_settings(settings)
        self.spec, written, ids = self._find_call(folder, json.dumps(settings).encode())
        found = re.fullmatch(
            f"(.*){re.escape(BEFORE)}(.*){re.escape(AFTER)}(.*)", written, re.DOTALL
        )
        if not found or not (marks := [*self._added_pattern.finditer(written, *found.span(2))]):
            raise Unservable("its processor does not put an image where its placeholder is")
        start, stop = marks[0].start(), marks[-1].end()
        self._caption = written[found.start(2) : start], written[stop : found.end(2)]
        self._frame, self._image = (found[1], found[3]), written[start:stop]

        plain = self._tokenizer(written, add_special_tokens=False, return_offsets_mapping=True)
        self._bos = ids[: len(ids) - len(plain["input_ids"])]
        if ids != self._bos + plain["input_ids"] or self._bos not in (
            [],
            [self._tokenizer.bos_token_id],
        ):
            raise Unservable("its processor adds tokens that are not in the prompt's text")
        placed = [*zip(plain["input_ids"], plain["offset_mapping"], strict=True)]
        before = self._bos + [token for token, (_, end) in placed if end <= start]
        after = [token for token, (begin, _) in placed if begin >= stop]
        self.spec = replace(self.spec, margins=(tuple(before), tuple(after)))
        self.image_text = self._find_image_text()

    def prompts(self, image_tokens: set[int], max_images: int | None) -> PromptSpec:
        """`image_tokens` are all that it has been seen to write for an image."""
        text = self.sample_texts(max_images or 2)[0]
        controls = [self._added[token] for token in sorted(image_tokens) if token in self._added]
        return PromptSpec(
            image_text=self.image_text,
            image_caption=self._caption,
            frame=self._frame,
            adds_start=bool(self._bos),
            control_tokens="|".join(map(re.escape, controls)),
            template=None if self._processor.chat_template else self._one_turn_template(),
            max_images=max_images,
            sample=(text, tuple(self.expected_ids(text))),
        )

    def sample_texts(self, images: int) -> list[str]:
        """With the images apart, and side by side."""
        apart = "Compare " + "\nwith ".join([self.image_text] * images) + "\nIs it 12.5% café?"
        return [apart, f"{self.image_text * images}Which?"]

    def expected_ids(self, text: str) -> list[int]:
        """As the frontend tokenizes it, with one placeholder for each image."""
        text = text.replace(self.image_text, self.image_text.join(self._caption)).join(self._frame)
        return self._bos + self._encode(text)

    @property
    def placeholder_id(self) -> int:
        return self._tokenizer.convert_tokens_to_ids(self.spec.placeholder)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def _check_settings(self, settings: dict[str, Any]) -> None:
        """transformers only warns of a setting that it does not know."""
        owners = (
            self._processor.image_processor.valid_kwargs,
            self._processor.valid_processor_kwargs,
        )
        known = {name for owner in owners for name in getattr(owner, "__annotations__", ())}
        for name in settings.keys() - known:
            raise Unservable(
                f"--mm-processor-kwargs sets {name}, which its processor does not take"
            )

    def _find_call(self, folder: str, settings: bytes) -> tuple[ProcessorSpec, str, list[int]]:
        reasons = []
        for placeholder in self._placeholders():
            for nested in (True, False):
                call = partial(
                    ProcessorSpec,
                    folder=folder,
                    settings=settings,
                    placeholder=placeholder,
                    nested=nested,
                )
                text = f"{BEFORE}{placeholder}{AFTER}"
                try:
                    specs = (call(sample_size=size) for size in SAMPLE_SIZES)
                    calls = [(spec, *self._written(spec, text)) for spec in specs]
                    return min(calls, key=lambda each: len(each[2]))
                except Exception as error:  # a processor may raise anything
                    reasons.append(f"its processor fails on an image: {error!r:.300}")
        raise Unservable(next(iter(reasons), "its processor has no placeholder for an image"))

    def _placeholders(self) -> Iterator[str]:
        token = getattr(self._processor, "image_token", None)
        token = str(getattr(token, "content", token))
        yield from [token] if token in self._added.values() else []
        yield from (self._added[each] for each in self._template_image()[1])

    def _written(self, spec: ProcessorSpec, text: str | None) -> tuple[str, list[int]]:
        """The text that the processor hands its tokenizer, and the ids that it returns."""
        kind = type(self._tokenizer)
        with mock.patch.object(kind, "__call__", autospec=True, side_effect=kind.__call__) as spy:
            inputs = model_inputs(spec, text, [sample_image(spec.sample_size)])
        written = spy.call_args.kwargs.get("text") or spy.call_args.args[1]
        return written if isinstance(written, str) else written[0], inputs["input_ids"][0].tolist()

    def _template_image(self) -> tuple[list[int], Counter[int]]:
        """A message with an image, as the chat template writes it, and the image's added tokens."""
        if not self._processor.chat_template:
            return [], Counter()

        def render(*parts: dict[str, str]) -> list[int]:
            message = {"role": "user", "content": [*parts, {"type": "text", "text": AFTER}]}
            return self._encode(self._processor.apply_chat_template([message], tokenize=False))

        ids = render({"type": "image"})
        return ids, Counter(token for token in ids if token in self._added) - Counter(render())

    def _find_image_text(self) -> str:
        """The placeholder, with the markers that the chat template puts around it."""
        ids, own = self._template_image()
        if self.placeholder_id not in ids:
            return self.spec.placeholder
        start = stop = ids.index(self.placeholder_id)
        while start and ids[start - 1] in own:
            start -= 1
        while stop < len(ids) and ids[stop] in own:
            stop += 1
        return (
            "".join(self._added.get(token, "") for token in ids[start:stop])
            or self.spec.placeholder
        )

    def _one_turn_template(self) -> str | None:
        """Without a sign from the processor of how prompts look, the model takes only raw ones."""
        pieces = (
            dict.fromkeys(["before", "between", "default", "after"], "") if any(self._frame) else {}
        )
        with suppress(Exception):  # most processors need a text
            before, image, rest = self._written(self.spec, None)[0].partition(self._image)
            marks = f"(?:{self._added_pattern.pattern})"
            found = re.fullmatch(rf"({marks}*\s*)(\w.*?)({marks}.*)", rest, re.DOTALL)
            if image and found and not pieces:
                pieces = dict(zip(["between", "default", "after"], found.groups(), strict=True))
                pieces["before"] = before
        if not pieces:
            return None
        pieces["image"] = self.spec.placeholder
        lines = (f"{{%- set {name} = {json.dumps(text)} %}}" for name, text in pieces.items())
        return "".join(lines) + ONE_TURN_TEMPLATE
