"""The messages that start the core and its workers."""

from msgspec import Struct

from ...kernels.formats import BLOCK_SIZE, Numerics
from ..checkpoint import Checkpoint
from ..config import EngineConfig
from ..specs import ModelSpec
from .common import Message

MIN_SNAPSHOTS = 4


class Device(Message, frozen=True, kw_only=True):
    """A worker's device, as it reports it before loading any weights."""

    name: str
    is_gpu: bool
    precision: str  # the name of `numerics`, for the log
    numerics: Numerics
    kernels: str
    free_bytes: int
    step_flops: float  # the work that one step may take without visibly stalling streams
    address: tuple[str, int] = ("", 0)  # of the rendezvous, where rank 0 awaits the others


class Limits(Struct, frozen=True, kw_only=True):
    """The scheduler's budgets, fitted to memory. They stay the same across restarts."""

    max_model_len: int
    kv_blocks: int
    step_sequences: int  # vLLM's max_num_seqs
    step_tokens: int  # vLLM's max_num_batched_tokens
    draft_tokens: int = 0  # the most for one request in a step; each counts as a sequence
    step_cost_tokens: int = 0  # how many more tokens make a one-token step take twice as long
    step_items: int = 0  # the most encoder items in a batch
    step_patches: int = 0  # a larger item is encoded in pieces, over several steps
    step_patches_while_streaming: int = 0  # the same, while any request is decoding
    steps_between_encodes: int = 0  # decode steps between two steps that run the encoder
    vision_layers: int = 0  # for users of engine.limits; the scheduler does not read it
    encoder_cache_tokens: int = 0
    # A longer prompt gets its own RoPE base, and shares KV blocks only with equally long prompts.
    dynamic_rope_from: int | None = None
    prefill_tokens_while_streaming: int | None = None  # in a step, if fewer than `step_tokens`
    costly_positions: int | None = None  # attending to this many costs as much as the linear layers
    costly_patches: int | None = None  # the same, in the vision encoder
    max_item_patches: int = 0
    recurrent: bool = False  # whether a prefix hit also needs a snapshot of recurrent state
    two_way_tokens: int = 0  # the largest image, if no chunk may end inside one
    two_way_prompts: bool = False  # none may end inside a prompt, and that is the longest one
    window: int = 0  # of the sliding-window layers, if there are any
    window_blocks: int = 0  # in their own pool

    @property
    def blocks_per_window(self) -> int:
        """The most window blocks that a request holds between steps, with rejected drafts'."""
        return -(-(self.window + max(self.draft_tokens, BLOCK_SIZE)) // BLOCK_SIZE) + 1

    @property
    def window_blocks_per_step(self) -> int:
        """How many more a step's requests may hold between them."""
        return (self.step_tokens + self.step_sequences) // BLOCK_SIZE + 1 if self.window else 0

    @property
    def least_step_tokens(self) -> int:
        """A whole image must fit beside one token of every other request."""
        return self.two_way_tokens and self.two_way_tokens + self.step_sequences

    @property
    def state_snapshots(self) -> int:
        return max(self.step_sequences // 4, MIN_SNAPSHOTS) if self.recurrent else 0


class Vocabulary(Struct, frozen=True):
    """What llguidance needs to know about the tokenizer."""

    tokenizer_json: str
    end_tokens: list[int]


class Spawn(Message, frozen=True):
    """Comes before Start, so that the workers import torch while the frontend reads the model."""

    config: EngineConfig
    replica: int


class Start(Message, frozen=True):
    config: EngineConfig
    checkpoint: Checkpoint
    spec: ModelSpec
    vocabulary: Vocabulary
    limits: Limits | None = None  # given on a restart
    replica: int = 0

    def worker_number(self, rank: int) -> int:
        """Among the workers of all replicas."""
        return self.replica * self.config.tensor_parallel_size + rank


class Ready(Message, frozen=True):
    limits: Limits
    notes: list[str]  # for the start-up log


class Progress(Message, frozen=True):
    """Resets the stall timeout, because some work finished: a tensor loaded, or a layer run."""


class Probe(Message, frozen=True):
    """Asks how a model would run on transformers' own code. No weights are read."""

    config: EngineConfig
    checkpoint: Checkpoint


class Probed(Message, frozen=True):
    spec: ModelSpec


class Join(Message, frozen=True):
    """Gives a worker its rank. It answers with its Device."""

    start: Start
    rank: int
    host: str  # its address, as the other ranks reach it
    local_ranks: int  # how many workers, of any replica, share its host's cores and memory
    local_gpu: int


class Load(Message, frozen=True):
    """Tells a worker to load the weights, and to measure its peak memory if it can."""

    limits: Limits  # provisional, until the memory is measured
    rendezvous: tuple[str, int]


class Allocate(Message, frozen=True):
    """Tells a worker to allocate its KV cache and warm up."""

    limits: Limits


class Loaded(Message, frozen=True):
    """A worker's answer to Load and to Allocate."""

    peak_bytes: int | None = None  # weights plus the largest step, if they were measured
    extra_kv_bytes: int = 0  # for each token: layers with large keys stay out of an int8 cache
