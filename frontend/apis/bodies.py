"""What the bodies of all dialects share. Their options are declared in params/options.py."""

from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from ..errors import UnsupportedParameter
from ..params.options import ChatFields, Options
from ..params.sampling import NgramSize, SamplingFields, SamplingParams
from ..params.structured import StructuredOutputs
from ..params.validation import convert
from .verdicts import USE_CHATS, check_undeclared


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ExtraArguments(Struct, frozen=True):
    no_repeat_ngram_size: NgramSize | None = None  # where MinerU sends it


# Clients that always send these leave them empty.
UNSET_IF_EMPTY = {
    "prediction",
    "vllm_xargs",
    "reasoning_effort",
    "verbosity",
    "documents",
    "media_io_kwargs",
}
NESTED_FIELDS = {
    "stream_options": StreamOptions.__struct_fields__,
    "structured_outputs": StructuredOutputs.__optional_keys__,
    "vllm_xargs": ExtraArguments.__struct_fields__,
}


class GenerationBody(SamplingFields, frozen=True, kw_only=True):
    INPUT_FIELD: ClassVar[str]
    OPTIONS: ClassVar[tuple[str, ...]]  # the fields of `Options` that it may set
    ROUTE: ClassVar[set[str]]

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_tokens_as_token_ids: bool | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1)] | None = None  # -1 is none
    vllm_xargs: ExtraArguments | None = None

    def options(self) -> dict[str, Any]:
        """Those that it spells in a way of its own."""
        return {}

    def params(self) -> SamplingParams:
        return self._params()

    def _params(self, **own: Any) -> SamplingParams:
        """`own` has the fields that it spells in a way of its own."""
        values = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        if self.vllm_xargs and self.no_repeat_ngram_size is None:
            values["no_repeat_ngram_size"] = self.vllm_xargs.no_repeat_ngram_size
        return SamplingParams(**values | {k: v for k, v in own.items() if v is not None})


class BlocksBody(GenerationBody, frozen=True, kw_only=True):
    """Of an API whose answer is a list of blocks. It takes the extra fields of chats too."""

    OPTIONS = tuple(
        name for name in ChatFields.__struct_fields__ if name not in ("tools", "tool_choice")
    )

    def __post_init__(self) -> None:
        asked = {"n": (self.n or 1) > 1, "return_token_ids": self.return_token_ids}
        for name in filter(asked.get, asked):
            raise only_in_chats(name)


def only_in_chats(name: str, param: str = "") -> UnsupportedParameter:
    return UnsupportedParameter(
        f"{name} is not supported on this route. {USE_CHATS}", param or name
    )


def unsupported_type(what: str, kind: Any, param: str, advice: str) -> UnsupportedParameter:
    return UnsupportedParameter(
        f"{param} is {what} of the type {kind!r:.80}, which is not supported. {advice}", param
    )


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


Body = TypeVar("Body", bound=Struct)


def parse_body(body: dict[str, Any], kind: type[Body], caller: Options) -> tuple[Body, Options]:
    """The body's own fields, and its options laid over those of `caller`."""
    names, route = kind.OPTIONS, kind.ROUTE  # pyright: ignore[reportAttributeAccessIssue]
    check_undeclared(body, {*kind.__struct_fields__, *names}, route)
    for name, declared in NESTED_FIELDS.items():
        if name in kind.__struct_fields__ and isinstance(body.get(name), dict):
            check_undeclared(body[name], declared, route, f"{name}.")
    body = {name: value for name, value in body.items() if value or name not in UNSET_IF_EMPTY}
    parsed = convert(body, kind, string_keys=True)
    options = asdict(caller) | {name: body[name] for name in names if name in body}
    if isinstance(parsed, GenerationBody):
        options |= parsed.options()
    return parsed, convert(options, Options)
