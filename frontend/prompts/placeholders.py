"""The placeholders that people type to say where an image goes."""

from dataclasses import replace

from ..chat_messages import Message, Part, media_in
from ..errors import ImagePlaceholderMismatch
from ..families import Preprocessor
from ..text.tokenizer import any_of

COMMON_PLACEHOLDERS = ("<image>", "<IMAGE_TOKEN>")


class Placeholders:
    def __init__(self, preprocessor: Preprocessor) -> None:
        self.pattern = any_of(
            {
                *COMMON_PLACEHOLDERS,
                *preprocessor.other_spellings,
                preprocessor.placeholder,
                preprocessor.image_text,
            }
        )

    def place_images(self, message: Message) -> Message:
        """Moves a user's images to the placeholders typed beside them, if there are any."""
        images = media_in([message], "image")
        if message.role != "user" or not images:
            return message
        texts = [self.pattern.split(part) for part in message.parts if isinstance(part, str)]
        typed = sum(len(pieces) - 1 for pieces in texts)
        if not typed:
            return message
        if typed != len(images):
            raise ImagePlaceholderMismatch(
                f"{message.param} has {counted(len(images), 'image')} but "
                f"{counted(typed, 'placeholder')} such as <image> in its text. Type one for each "
                "image or none, or set literal_placeholders to keep them as text.",
                f"{message.param}.content",
            )
        unplaced, split_texts = iter(images), iter(texts)
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, str):
                first, *others = next(split_texts)
                parts.append(first)
                for piece in others:
                    parts += next(unplaced), piece
            elif part.kind == "video":
                parts.append(part)
        placed = tuple(part for part in parts if part != "")
        return replace(message, parts=placed, typed_placeholders=True)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
