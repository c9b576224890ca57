"""The soak's mix of requests, good and bad."""

import random
from collections import deque
from dataclasses import dataclass

from ..client import Json
from ..photos import new_photo, user_turn
from ..workloads import TOPICS

NUM_KEPT_FOR_REPEATS = 64


@dataclass
class Case:
    kind: str
    body: Json
    error_code: str | None = None  # expected, for a bad request
    answer: str | None = None  # the first answer, which repeats must match
    new_images: int = 0


class Traffic:
    def __init__(self, seed: int, context: int, takes_images: bool) -> None:
        self._rng = random.Random(seed)
        self._context = context
        self._recent: deque[Case] = deque(maxlen=NUM_KEPT_FOR_REPEATS)
        self._photos: deque[bytes] = deque(maxlen=NUM_KEPT_FOR_REPEATS)
        self._weights = {self._text: 3, self._repeat: 2, self._bad: 1}
        if takes_images:
            self._weights |= {self._new_images: 3, self._old_image: 1}

    def next(self) -> Case:
        (make,) = self._rng.choices([*self._weights], [*self._weights.values()])
        return make()

    def _valid(self, kind: str, *parts: str | bytes, new_images: int = 0) -> Case:
        rng = self._rng
        body = {
            "messages": user_turn(*parts),
            "max_tokens": rng.choice([1, 8, 24, 64]),
            "ignore_eos": True,
            "temperature": rng.choice([0, 0.8]),
            "top_p": rng.choice([1, 0.9]),
            "seed": rng.randrange(1 << 30),
            "stream": rng.random() < 0.7,
        }
        self._recent.append(Case(kind, body, new_images=new_images))
        return self._recent[-1]

    def _question(self) -> str:
        words = self._rng.choices(TOPICS.split(), k=self._rng.choice([1, 4, 20]))
        return f"Tell me about {', '.join(words)}."

    def _text(self) -> Case:
        return self._valid("text", self._question())

    def _new_images(self) -> Case:
        rng = self._rng
        sizes = [(rng.randint(40, 400), rng.randint(40, 400)) for _ in range(rng.choice([1, 1, 2]))]
        photos = [new_photo(rng.randrange(1 << 40), size) for size in sizes]
        self._photos += photos
        return self._valid("image", *photos, self._question(), new_images=len(photos))

    def _old_image(self) -> Case:
        if not self._photos:
            return self._new_images()
        return self._valid("image", self._question(), self._rng.choice(self._photos))

    def _repeat(self) -> Case:
        return self._rng.choice(self._recent) if self._recent else self._text()

    def _bad(self) -> Case:
        cases: list[tuple[str, Json]] = [
            ("context_length_exceeded", {"messages": user_turn("word " * 2 * self._context)}),
            ("invalid_value", {"messages": user_turn("Hello"), "temperature": -1}),
            ("invalid_value", {"messages": [{"role": "user", "content": 7}]}),
            ("model_not_found", {"messages": user_turn("Hello"), "model": "no such model"}),
        ]
        if self._photos:
            photo = self._rng.choice(self._photos)
            cases += [
                ("invalid_image", {"messages": user_turn(photo[: len(photo) * 3 // 4], "What?")}),
                ("invalid_image", {"messages": user_turn(b"<html>Not found</html>", "What?")}),
                ("image_placeholder_mismatch", {"messages": user_turn(photo, "<image> <image>")}),
            ]
        code, body = self._rng.choice(cases)
        return Case("bad", body | {"stream": self._rng.random() < 0.5}, error_code=code)
