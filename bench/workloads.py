"""The standard workloads. Their requests are a pure function of a salt and an index."""

import random
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .client import Json
from .pages import PROMPT, report_page
from .photos import NAMES, Size, new_photo, screenshot, user_turn

TOPICS = (
    "rivers volcanoes bridges bees glaciers trains libraries comets "
    "deserts violins forests lighthouses chess bread whales clocks"
)
PASSAGE = (
    "The harbour at Selby Point was built for fishing boats, and it still smells of tar and salt. "
    "Each morning the crews land their catch on the north quay, where buyers from the inland towns "
    "wait with vans full of ice. By noon the market has closed, and the gulls have the place to "
    "themselves. In summer a small ferry carries visitors across the bay to a ruined abbey, whose "
    "garden is kept by volunteers. The crossing takes about twenty minutes, unless the tide is low "
    "and the pilot has to steer around the sandbank. Winter is quieter. Storms keep the boats at "
    "their moorings for days, so the owners mend nets, scrape hulls and argue about the price of "
    "diesel. The old customs house now holds a museum, a bakery and the office of the lifeboat, "
    "which was called out eleven times last year."
)
QUESTION = "What is in this image?"
FOLLOW_UP = "Which colours stand out?"
# The history holds these answers in place of the model's, so that all servers get equal prompts.
DIALOGUE = [
    ("It is a photo with one clear subject near its centre.", FOLLOW_UP),
    ("Warm tones in front, and duller ones behind them.", "Where might it have been taken?"),
    ("It shows too little of the surroundings to be sure.", "Write a caption for it."),
]
TAG_DIGITS = 9
PHOTO_SIZE = (1024, 768)
PAGE_TOKENS = 600  # a little fewer than granite-docling writes for the report


@dataclass(frozen=True)
class Inputs:
    """Generates prompts and photos from a salt. Another salt is equal work, but misses caches."""

    salt: str

    @classmethod
    def new(cls) -> "Inputs":
        return cls(secrets.token_hex(8))

    def part(self, name: object) -> "Inputs":
        return Inputs(f"{self.salt}/{name}")

    def seed(self, name: object) -> int:
        return random.Random(self.part(name).salt).getrandbits(60)

    def tag(self, name: object) -> str:
        """Digits that make a prompt unique. Tokenizers split digits by count, so lengths match."""
        return f"{self.seed(name) % 10**TAG_DIGITS:0{TAG_DIGITS}}"

    def photo(self, index: int, size: Size = PHOTO_SIZE) -> bytes:
        """The index picks the subject, and the salt picks its noise."""
        return new_photo(self.seed((index, size)) * len(NAMES) + index % len(NAMES), size)


@dataclass(frozen=True)
class Workload:
    name: str
    about: str
    # The request bodies that one client sends, each after the previous one is answered.
    conversation: Callable[[Inputs, int], list[Json]]
    conversations: int
    concurrency: int = 1
    turns: int = 1
    setup: Callable[[Inputs], Json] | None = None  # an untimed request that warms the caches
    images: Literal["photos", "other"] | None = "photos"
    cold: bool = True  # whether each conversation's first prompt should miss the prefix cache
    source: str = ""  # a digest, if it is made of the user's files

    def first_bodies(self, inputs: Inputs) -> list[Json]:
        """The first request of each client."""
        return [self.conversation(inputs, index)[0] for index in range(self.concurrency)]


def greedy(messages: list[Json], max_tokens: int, longest_edge: int | None = None) -> Json:
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    if longest_edge:
        body["mm_processor_kwargs"] = {"size": {"longest_edge": longest_edge}}
    return body


def text_warm_up(inputs: Inputs) -> list[Json]:
    return [greedy(user_turn(f"{inputs.tag(n)}. Count to fifty."), 8) for n in range(16)]


def image_warm_up(inputs: Inputs) -> Json:
    return greedy(user_turn(screenshot(inputs.seed("warm-up"), (1024, 512)), QUESTION), 8, 1024)


def untiled_warm_up(inputs: Inputs) -> Json:
    """For Qwen-VL, whose `longest_edge` is a count of pixels."""
    return greedy(user_turn(screenshot(inputs.seed("warm-up"), (512, 256)), QUESTION), 8)


def _photo(inputs: Inputs, index: int) -> list[Json]:
    return [greedy(user_turn(inputs.photo(index), QUESTION), 1)]


def _first_photo(inputs: Inputs) -> Json:
    return _photo(inputs, 0)[0]


def _follow_up(inputs: Inputs, index: int) -> list[Json]:
    question = f"{index}. {FOLLOW_UP}" if index else FOLLOW_UP
    return [greedy(user_turn(inputs.photo(0), question), 1)]


def _moved(inputs: Inputs, index: int) -> list[Json]:
    opening = f"{inputs.tag(('moved', index))}. Here is a picture from my album."
    return [greedy(user_turn(opening, inputs.photo(0), QUESTION), 1)]


def _crowd(inputs: Inputs, index: int) -> list[Json]:
    return [greedy(user_turn(inputs.photo(index, (1024, 512)), QUESTION), 64, longest_edge=1024)]


def _essay(tag: str, topic: str) -> list[Json]:
    return [greedy(user_turn(f"{tag}. Write a long essay about {topic}, with many details."), 128)]


def _solo(inputs: Inputs, index: int) -> list[Json]:
    return _essay(inputs.tag(("solo", index)), "history")


def _many(inputs: Inputs, index: int) -> list[Json]:
    topics = TOPICS.split()
    return _essay(inputs.tag(("many", index)), topics[index % len(topics)])


def _copy(inputs: Inputs, index: int) -> list[Json]:
    tag = inputs.tag(("copy", index))
    # The instruction comes last. If it comes first, a small model may copy it instead.
    prompt = f"Text {tag}:\n\n{PASSAGE}\n\nRepeat the text above word for word."
    return [greedy(user_turn(prompt), 128)]


def _chat(inputs: Inputs, index: int) -> list[Json]:
    histories = [user_turn(inputs.part("chat").photo(index), QUESTION)]
    for answer, question in DIALOGUE:
        reply = {"role": "assistant", "content": answer}
        histories.append([*histories[-1], reply, *user_turn(question)])
    return [greedy(messages, 32) for messages in histories]


def _album(inputs: Inputs, index: int) -> list[Json]:
    photos = [inputs.photo(12 * index + number, (512, 256)) for number in range(12)]
    messages = user_turn(*photos, "What do these images have in common?", detail="low")
    return [greedy(messages, 32, longest_edge=512)]


def _screen(inputs: Inputs, unread: int = 0) -> Json:
    image = screenshot(inputs.seed("screen"), PHOTO_SIZE, unread)
    return greedy(user_turn(image, "How many messages are unread?"), 1)


def _screenshot(inputs: Inputs, index: int) -> list[Json]:
    return [_screen(inputs, unread=index + 1)]


def _shared(inputs: Inputs, index: int) -> list[Json]:
    photo = inputs.part("shared").photo(0)
    return [greedy(user_turn(photo, f"{index}.{turn}. {QUESTION}"), 16) for turn in range(10)]


def _page(inputs: Inputs, index: int) -> list[Json]:
    return [greedy(report_page(inputs.seed(("page", index))).messages(PROMPT), PAGE_TOKENS)]


def _scan(inputs: Inputs, index: int) -> list[Json]:
    image = report_page(inputs.seed(("scan", index))).png()
    return [greedy(user_turn(image, PROMPT), PAGE_TOKENS)]


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("photo", "A new 1024x768 photo, to the first token", _photo, 4),
        Workload(
            "follow-up",
            "Another question on a photo",
            _follow_up,
            8,
            setup=_first_photo,
            cold=False,
        ),
        Workload("moved", "A known photo after new text", _moved, 4, setup=_first_photo),
        Workload("crowd", "8 new 1024x512 photos at once, 64 tokens each", _crowd, 8, 8),
        Workload("solo", "One text request at a time, 128 tokens", _solo, 4, images=None),
        Workload("many", "16 text requests at once, 128 tokens each", _many, 16, 16, images=None),
        Workload("copy", "128 tokens that repeat the prompt's passage", _copy, 4, images=None),
        Workload("chat", "4 clients, each with 4 turns on a photo", _chat, 4, 4, turns=4),
        Workload("album", "12 new small photos in a request", _album, 4, 2),
        Workload(
            "screenshot",
            "A known screen with one corner changed",
            _screenshot,
            8,
            setup=_screen,
            images="other",
        ),
        Workload(
            "shared",
            "40 clients ask about one photo, 10 times each",
            _shared,
            40,
            40,
            turns=10,
            cold=False,
        ),
        Workload("page", "A PDF's page, with its text layer", _page, 2, images="other"),
        Workload("scan", "The same page as a PNG", _scan, 2, images="other"),
    ]
}
