"""What the engine gives back."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls", "repetition"]


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int  # of all choices
    cached_tokens: int  # of the prompt, served by the prefix cache
    image_tokens: int
    reasoning_tokens: int = 0  # of the completion tokens, those up to and including </think>
    # Draft tokens that were taken from `prediction`. Rejected ones are no part of the completion.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class Logprob(Struct, frozen=True):
    token_id: int
    bytes: bytes  # a token may hold part of a character
    logprob: float
    alternatives: "list[Logprob]" = []  # the top logprobs at this position

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


class ToolCall(Struct, frozen=True):
    index: int  # among its answer's calls
    id: str
    name: str
    arguments: str  # a JSON object


class Delta(Struct, kw_only=True):
    """The next piece of an answer. A slow reader gets several tokens in one."""

    text: str = ""
    reasoning: str = ""  # what the model wrote between <think> and </think>
    tool_calls: list[ToolCall] = []  # a call is never split across deltas
    # For the APIs that stream arguments: the call being written, with their JSON so far.
    open_call: ToolCall | None = None
    token_ids: list[int] = []
    logprobs: list[Logprob] = []  # one for each token, if asked for
    choice: int = 0
    finish_reason: FinishReason | None = None
    stop_string: str | None = None  # on a choice's last delta, if one ended it
    usage: Usage | None = None  # on the request's last delta
    prompt_token_ids: list[int] | None = None  # on a choice's last delta, with return_token_ids


class Answer(Delta, kw_only=True):
    """A whole answer: its deltas joined."""

    def extend(self, delta: Delta) -> None:
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.tool_calls += delta.tool_calls
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs
        self.finish_reason, self.stop_string = delta.finish_reason, delta.stop_string
        self.prompt_token_ids = delta.prompt_token_ids


class ImageCost(Struct, frozen=True):
    width: int  # as resized for the model
    height: int
    tokens: int


class Tokenization(Struct, frozen=True):
    count: int
    max_model_len: int
    tokens: list[int]
    images: list[ImageCost]
