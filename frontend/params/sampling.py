"""The sampling options that users give."""

from collections.abc import Sequence
from typing import Annotated, Literal, Required, TypedDict

from msgspec import Meta

from .structured import StructureFields

MAX_LOGPROBS = 20

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
PositiveCount = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
NgramSize = Annotated[int, Meta(ge=0, le=256)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=1024)]
BadWord = Annotated[str, Meta(min_length=1, max_length=256)]


class PredictedPart(TypedDict, total=False):
    type: Literal["text"]
    text: Required[str]


class Prediction(TypedDict, total=False):
    type: Literal["content"]
    content: Required[str | Annotated[list[PredictedPart], Meta(max_length=4096)]]


class RepetitionDetection(TypedDict, total=False):
    """vLLM's form: a loop is a pattern of tokens that comes `min_count` times in a row."""

    max_pattern_size: Annotated[int, Meta(ge=0, le=4096)]  # 0 is off
    min_pattern_size: Count
    min_count: Count


class SamplingFields(StructureFields, frozen=True, kw_only=True):
    """The fields that Python and HTTP share. None always means the default."""

    max_tokens: PositiveCount | None = None  # by default, what the context leaves
    max_completion_tokens: PositiveCount | None = None  # OpenAI's newer name, which wins
    min_tokens: Count | None = None
    min_new_tokens: Count | None = None  # LMDeploy's name
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None  # -1 and 0 keep all
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | Annotated[Sequence[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[Sequence[Count], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    allowed_token_ids: Annotated[Sequence[Count], Meta(min_length=1)] | None = None
    bad_words: Annotated[Sequence[BadWord], Meta(max_length=1024)] | None = None
    no_repeat_ngram_size: NgramSize | None = None  # 0 is off
    repetition_detection: bool | RepetitionDetection | None = None  # ends an answer that loops
    prediction: str | Prediction | None = None  # a guess at the answer, which can only speed it up
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    include_reasoning: bool | None = None
    return_token_ids: bool | None = None


class SamplingParams(SamplingFields, frozen=True, kw_only=True):
    """How to generate. What is left out comes from the checkpoint, or else is OpenAI's default."""

    logprobs: Alternatives | None = None  # report each token's, with this many alternatives

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]

    @property
    def predicted_text(self) -> str:
        given = self.prediction or ""
        content = given if isinstance(given, str) else given["content"]
        return content if isinstance(content, str) else "".join(part["text"] for part in content)
