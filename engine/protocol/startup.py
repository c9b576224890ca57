"""The messages that start the core and its workers."""

from msgspec import Struct

from ...kernels.formats import Numerics
from ..checkpoint import Checkpoint
from ..config import EngineConfig
from ..specs import ModelSpec
from .common import Message


class Device(Message, frozen=True, kw_only=True):
    """What a worker found, before it loads any weights."""

    name: str
    is_gpu: bool
    precision: str  # the name of `numerics`, for the log
    numerics: Numerics
    kernels: str
    free_bytes: int
    step_flops: float  # the vision work that one step may take without visibly stalling streams
    address: tuple[str, int] = ("", 0)  # of the rendezvous, where rank 0 awaits the others

    @property
    def activation_bytes(self) -> int:
        return self.numerics.activation_bytes


class Limits(Struct, frozen=True, kw_only=True):
    """The options as memory allows them. They stay the same across restarts."""

    max_model_len: int
    kv_blocks: int
    step_sequences: int
    step_tokens: int
    draft_tokens: int = 0  # for one chunk; each takes the place of a sequence
    step_cost_tokens: int = 0  # how many more tokens make a one-token step take twice as long
    step_items: int = 0
    step_patches: int = 0  # through all of the encoder's layers; more may pass through fewer
    step_patches_while_streaming: int = 0
    steps_between_encodes: int = 0  # that streams get to themselves
    vision_layers: int = 0
    encoder_cache_tokens: int = 0
    # A longer prompt gets a RoPE base of its own, and shares blocks only with its equals in length.
    dynamic_rope_from: int | None = None


class Vocabulary(Struct, frozen=True):
    """What a grammar needs to know of the tokens."""

    tokenizer_json: str
    end_tokens: list[int]


class Start(Message, frozen=True):
    config: EngineConfig
    checkpoint: Checkpoint
    spec: ModelSpec
    vocabulary: Vocabulary
    limits: Limits | None = None  # given on a restart


class Ready(Message, frozen=True):
    limits: Limits
    notes: list[str]  # for the start-up log


class Progress(Message, frozen=True):
    """A piece of real work has finished: a tensor loaded, or a layer run."""


class Join(Message, frozen=True):
    """Gives a worker its place. It answers with its Device."""

    start: Start
    rank: int
    host: str  # its address, as the other ranks reach it
    local_ranks: int  # how many share its host's cores and memory
    local_gpu: int


class Load(Message, frozen=True):
    limits: Limits  # a forecast
    rendezvous: tuple[str, int]


class Allocate(Message, frozen=True):
    limits: Limits


class Loaded(Message, frozen=True):
    peak_bytes: int | None = None  # weights and the largest step, where a device measures them
