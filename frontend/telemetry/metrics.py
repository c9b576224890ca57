"""The metrics. Those that vLLM has too have its names, types and meanings."""

from collections.abc import Callable
from importlib.metadata import version

from prometheus_client import CollectorRegistry, ProcessCollector

from ...engine.config import EngineConfig
from ...engine.protocol import BLOCK_SIZE, Limits
from .activity import Activity, CoreActivity
from .histogram import SECONDS, Histogram
from .instruments import Instruments
from .trace import RequestTrace

TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
SIZES = [1 << power for power in range(15)]


class Metrics(Instruments):
    """On a registry of its own, so that a process may hold several engines."""

    def __init__(self, model_name: str, activity: Activity) -> None:
        super().__init__(model_name)
        self._declare_gauges(activity)
        self._declare_counters(activity)
        self._declare_histograms(activity)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def describe_cache(self, config: EngineConfig, limits: Limits) -> None:
        facts = {
            "block_size": BLOCK_SIZE,
            "num_gpu_blocks": limits.kv_blocks * config.data_parallel_size,
            "enable_prefix_caching": config.enable_prefix_caching,
        }
        self.info("cache_config_info", "The KV cache's settings, as labels", facts)

    def describe_build(self, model_commit: str | None) -> None:
        facts = {"version": version("vergence"), "model_commit": model_commit or ""}
        self.info("build_info", "The engine's version and the model's commit, as labels", facts)

    def observe_finished(self, trace: RequestTrace) -> None:
        seconds = trace.seconds
        self._total.observe(trace.total_s)
        for phases, histogram in self._phases.items():
            histogram.observe(sum(seconds[phase] for phase in phases))
        for choices in trace.prompts:
            first = choices[0]
            self._prompt_tokens.observe(first.prompt_tokens)
            self._computed_tokens.observe(first.prompt_tokens - (first.cached_tokens or 0))
            self._choices.observe(len(choices))
            self._max_tokens.observe(first.max_tokens)
            self._longest_answer.observe(max(choice.output_tokens for choice in choices))
        for choice in trace.choices:
            self._output_tokens.observe(choice.output_tokens)
            if (gaps := choice.output_tokens - 1) > 0:
                self._per_token.observe((choice.last_token_at - choice.first_token_at) / gaps)

    def _declare_gauges(self, now: Activity) -> None:
        add, answers = self.gauge, now.running_and_waiting
        add("num_requests_running", "Answers that the workers hold", lambda: answers()[0])
        add("num_requests_waiting", "Answers that wait for the workers", lambda: answers()[1])
        add("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1", now.kv_usage)
        add("engine_up", "0 while loading or restarting, else 1", lambda: int(now.is_up))

        def open_requests() -> dict[str, float]:
            return {phase: len(traces) for phase, traces in now.by_phase().items()}

        add("num_requests_open", "Open requests in each phase", open_requests, "phase")

        def by_replica(name: str, meaning: str, read: Callable[[CoreActivity], int]) -> None:
            add(
                name, meaning, lambda: {str(i): read(x) for i, x in enumerate(now.cores)}, "replica"
            )

        by_replica("replica_up", "0 while loading or restarting, else 1", lambda x: int(x.is_up))
        by_replica("replica_requests", "Answers on it", lambda x: x.stats.running + x.stats.waiting)

    def _declare_counters(self, now: Activity) -> None:
        add, counts, core = self.counter, now.counts, now.totals
        add("prompt_tokens", "Tokens of answered prompts", lambda: counts.prompt_tokens)
        add("prompt_tokens_cached", "Those that were cached", lambda: counts.cached_tokens)
        add("generation_tokens", "Tokens generated", lambda: counts.generated_tokens)
        add("prefix_cache_queries", "Prompt tokens looked up", lambda: counts.prefix_queries)
        add("prefix_cache_hits", "Prompt tokens found", lambda: counts.prefix_hits)
        add(
            "encoder_cache_queries",
            "Tiles or images that prompts needed",
            lambda: core().encoded_items + core().reused_items,
        )
        add("encoder_cache_hits", "Those that were encoded already", lambda: core().reused_items)
        add("num_preemptions", "Answers that were preempted", lambda: core().preemptions)
        add("spec_decode_num_draft_tokens", "Draft tokens proposed", lambda: core().drafted_tokens)
        add("spec_decode_num_accepted_tokens", "Those accepted", lambda: core().accepted_tokens)
        add("engine_restarts", "Restarts of the core and the workers", lambda: counts.restarts)
        add("request_success", "Answers that ended", lambda: now.finish_reasons, "finished_reason")
        add("request_failures", "Requests that got an error", lambda: now.failures, "code")

    def _declare_histograms(self, now: Activity) -> None:
        def add(name: str, meaning: str, bounds: list[float] | list[int]) -> Histogram:
            return self.histogram(name, meaning, Histogram(bounds))

        self.step_tokens = add("iteration_tokens_total", "Tokens computed in a step", SIZES)
        self.batch_size = add("batch_size", "Answers in a step of the decoder", SIZES[:11])
        self.vision_batch_size = add("vision_batch_size", "Items encoded together", SIZES[:9])
        ttft, itl = now.counts.time_to_first_token, now.counts.inter_token_latency
        self.histogram("time_to_first_token_seconds", "From arrival to the first token", ttft)
        self.histogram("inter_token_latency_seconds", "Between an answer's outputs", itl)

        # Of finished requests only.
        self._total = add("e2e_request_latency_seconds", "From arrival to the last token", SECONDS)
        self._per_token = add(
            "request_time_per_output_token_seconds", "An answer's mean time a token", SECONDS
        )
        intervals = {
            "fetch": ("fetch",),
            "preprocess": ("preprocess",),
            "queue": ("queue",),
            "encode": ("encode",),
            "prefill": ("encode", "prefill"),
            "decode": ("decode",),
            "inference": ("encode", "prefill", "decode"),
        }
        self._phases = {
            phases: add(f"request_{name}_time_seconds", f"Time in {' + '.join(phases)}", SECONDS)
            for name, phases in intervals.items()
        }
        self._prompt_tokens = add("request_prompt_tokens", "A prompt's length", TOKENS)
        self._computed_tokens = add(
            "request_prefill_kv_computed_tokens", "A prompt's tokens that were not cached", TOKENS
        )
        self._output_tokens = add("request_generation_tokens", "An answer's length", TOKENS)
        self._longest_answer = add(
            "request_max_num_generation_tokens", "The length of a prompt's longest answer", TOKENS
        )
        self._choices = add("request_params_n", "Answers asked for a prompt", TOKENS[:7])
        self._max_tokens = add("request_params_max_tokens", "The limit on an answer", TOKENS)
