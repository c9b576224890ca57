"""The engine-wide counts that requests add to as they go."""

from msgspec import Struct, field

from .histogram import Histogram


class Counts(Struct):
    """A prompt counts once, however many choices it has, and however often it is resumed."""

    prefix_caching: bool = True  # without it there are no queries to count
    ended_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    restarts: int = 0
    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token_latency: Histogram = field(default_factory=Histogram)
