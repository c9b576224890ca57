"""Which kinds of media a request may carry, and how many of each."""

from importlib.util import find_spec
from typing import get_args

from ...engine.config import EngineConfig
from ..chat_messages import MediaPart, Message, media_in
from ..errors import TooManyImages, UnsupportedParameter
from ..families import Preprocessor
from ..media.limits import Kind
from ..media.opening import FEWER_PAGES
from .placeholders import counted
from .truncation import shorten


class MediaQuota:
    def __init__(self, config: EngineConfig, preprocessor: Preprocessor | None) -> None:
        self._model = config.model
        self._limits = {kind: config.media_limit(kind) for kind in get_args(Kind)}
        self._model_limits: dict[Kind, int] = {}  # those that no flag can raise
        self._refusals: dict[Kind, str] = {}
        if not preprocessor:
            refusal = "takes only text. Leave the {}s out, or serve a vision-language model."
            self._refusals = {kind: refusal.format(kind) for kind in self._limits}
            return
        if not preprocessor.takes_video:
            self._refusals["video"] = (
                "takes no video. Send some frames as images, or serve a Qwen-VL or SmolVLM2 model."
            )
        elif not find_spec("av"):
            self._refusals["video"] = (
                "takes video only if the server has PyAV. Run pip install 'vergence[video]' "
                "there, and start it again."
            )
        if (most := preprocessor.max_images) and most <= self._limits["image"]:
            self._limits["image"] = self._model_limits["image"] = most

    def check(self, parts: list[MediaPart], param: str) -> None:
        for kind in self._limits:
            if params := [part.param for part in parts if part.kind == kind]:
                self.check_count(kind, len(params), params[0] if kind in self._refusals else param)

    def check_pages(self, parts: list[MediaPart], param: str) -> None:
        """Once each document has become an image for each page."""
        if (count := sum(part.kind == "image" for part in parts)) > self._limits["image"]:
            raise TooManyImages(
                f"The request has {count} images and pages, and the limit is "
                f"{self._limits['image']}. {FEWER_PAGES}",
                param,
            )

    def check_count(self, kind: Kind, count: int, param: str) -> None:
        if count and kind in self._refusals:
            raise UnsupportedParameter(f"{self._model} {self._refusals[kind]}", param)
        if count > (limit := self._limits[kind]):
            fix = (
                "This model is served with no more: send fewer"
                if kind in self._model_limits
                else f"Send fewer, or start the server with --limit-mm-per-prompt {kind}={count}"
            )
            raise TooManyImages(
                f"The request has {counted(count, kind)}, and the limit is {limit}. {fix}.", param
            )

    def shorten(self, messages: list[Message]) -> list[Message]:
        """Truncates to the limits. Returns the same list if it is within them already."""
        limits = {kind: n for kind, n in self._limits.items() if n and kind not in self._refusals}

        def fits(kept: list[Message]) -> bool:
            return all(len(media_in(kept, kind)) <= limit for kind, limit in limits.items())

        def share(part: str | MediaPart) -> float:
            return 0.0 if isinstance(part, str) else 1 / limits.get(part.kind, 1)

        return messages if fits(messages) else shorten(messages, share, fits)
