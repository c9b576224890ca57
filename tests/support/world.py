"""The real journal, core and scheduler over a worker, under seeded chaos."""

import random
from collections import Counter, deque

from msgspec.structs import replace

from vergence.engine.config import EngineConfig
from vergence.engine.core import Core
from vergence.engine.protocol import (
    Limits,
    MediaSpan,
    Outputs,
    Ping,
    Precedence,
    Sampling,
    Shared,
    Submit,
)
from vergence.engine.scheduler.blocks import blocks_for
from vergence.frontend.errors import EngineCrashed
from vergence.frontend.requests.journal import Journal

from .choices import make_choice
from .fake_worker import (
    VOCABULARY,
    WorkerCrash,
)

CONTEXT = 160
MOST_EVENTS = 200_000


class Pixels:
    """Stands in for PromptPixels. The world restores them, while few enough others hold theirs."""

    def __init__(self, world, items):
        self.world, self.decoded = world, items
        self.items, self.receiver, self.holders = None, None, {}
        self.known = [item for item in items if world.rng.random() < 0.3]  # first sent bare

    def hold(self, holder, on_restored):
        self.holders[holder] = on_restored
        self.world.pixels[self] = None

    def require_all(self):
        if self.known:
            self.recall()
            self.world.seen["missed bare items"] += 1

    def recall(self):
        self.items, self.receiver, self.known = None, None, []

    def release(self, holder):
        del self.holders[holder]
        if not self.holders:
            self.recall()
            del self.world.pixels[self]

    def sent(self, receiver):
        assert self.receiver in (None, receiver), "they are in another core"
        self.receiver = receiver

    def restore(self):
        self.items = Shared([x.without_pixels() if x in self.known else x for x in self.decoded])
        for on_restored in list(self.holders.values()):
            on_restored(None)


class Replica:
    """A core, its worker, and the queues between them and the frontend."""

    def __init__(self, world, number):
        self.world, self.number, self.seen = world, number, world.seen
        self.core = self.stats = None
        self.abandoned = False  # all its starts fail, which matters only while it is awaited

    def start(self):
        world = self.world
        if self.abandoned or (self.number and world.rng.random() < 0.2):
            self.abandoned = self.abandoned or world.rng.random() < 0.3
            self.seen["failed starts"] += 1
            assert not world.journal.disconnect("no host", self.number)
            return
        self.to_core, self.to_worker = deque(), deque()
        self.from_worker, self.from_core = deque(), deque()
        self.core = Core(world.config, world.limits, self.from_core.append, self.to_worker.append)
        self.worker = world.model.worker(world.limits)
        self.submissions = 0
        world.journal.connect(self.send_to_core, self.number)

    def send_to_core(self, message):
        self.submissions += isinstance(message, Submit)
        self.to_core.append(message)

    def crash(self, from_outside):
        """Some of what the core had sent still arrives. Returns the choices that this fails."""
        world, journal = self.world, self.world.journal
        for _ in range(world.rng.randint(0, len(self.from_core))):
            self.run_frontend()
        self.core = None
        held = [*journal._cores[self.number].choices]
        world.crashes_seen.update(held)
        self.seen["culprits"] += journal.disconnect("killed", self.number, from_outside)
        if any(core.alone is None for core in journal._cores.values()):
            free = [choice for choice in held if not (choice.ended or choice.home is not None)]
            assert all(journal._choices[choice] or choice.holds_pixels for choice in free)
            self.seen["moves"] += len(free)
        return [choice for choice in held if choice.ended]

    def kill(self):
        """A kill while a suspect runs alone looks like its own crash. Only then is it failed."""
        self.world.kills -= 1
        self.seen["kills"] += 1
        for choice in self.crash(from_outside=True):
            assert self.submissions == 1 and self.world.crashes_seen[choice] >= 3
            self.world.killed_alone.add(choice)
            self.seen["kills blamed on a suspect"] += 1

    def run_core(self):
        self.core.handle(self.to_core.popleft())
        if not self.to_core:
            self.core.advance()

    def run_worker(self):
        plan = self.to_worker.popleft()
        self.seen["compiles"] += len(plan.grammars)
        self.seen["restored snapshots"] += sum(row.snapshot is not None for row in plan.new_rows)
        self.seen["evictions"] += len(plan.evicted)
        self.seen["split items"] += bool(plan.encode and plan.encode.completed)
        try:
            self.from_worker.append(self.worker.step(plan))
        except WorkerCrash:
            self.crash(from_outside=False)

    def return_result(self):
        self.core.complete(self.from_worker.popleft())
        self.core.advance()

    def run_frontend(self):
        message = self.from_core.popleft()
        if isinstance(message, Outputs):
            self.stats = message.stats
        else:
            self.seen["returns"] += any(getattr(each, "needs_pixels", 0) for each in message.events)
        self.world.journal.apply(message)

    def deliveries(self):
        if self.core is None:
            awaited = any(choice.home == self.number for choice in self.world.journal._choices)
            return [self.start] if awaited or not self.abandoned else []
        queues = [
            (self.to_core, self.run_core),
            (self.to_worker, self.run_worker),
            (self.from_worker, self.return_result),
            (self.from_core, self.run_frontend),
        ]
        return [action for queue, action in queues if queue]

    def check_at_rest(self):
        stats, scheduler, limits = self.stats, self.core._scheduler, self.world.limits
        assert (stats.running, stats.waiting, stats.used_blocks, stats.pinned_items) == (0, 0, 0, 0)
        assert scheduler._pool.available == limits.kv_blocks
        assert len(scheduler._free_rows) == limits.step_sequences
        assert not scheduler._prefix_cache._in_progress
        self.seen["preemptions"] += stats.preemptions
        self.seen["accepted drafts"] += stats.accepted_tokens
        self.seen["rejected drafts"] += stats.drafted_tokens - stats.accepted_tokens


class World:
    """The frontend and its replicas. Chance picks who moves next.

    `model` makes the encoder items, the workers and the right answers. See test_simulation.py.
    """

    def __init__(self, model, seed, seen):
        self.model = model
        self.rng = rng = random.Random(seed)
        self.seen = seen
        self.items = [model.item(number, rng) for number in range(8)]
        sequences, patches = rng.randint(1, 6), rng.choice(model.patch_budgets)
        self.limits = Limits(
            max_model_len=CONTEXT,
            kv_blocks=blocks_for(CONTEXT) + rng.choice([0, 2, 10, 60]),
            step_sequences=sequences,
            step_tokens=sequences + rng.choice([0, 5, 30, 200]),
            draft_tokens=rng.choice([0, 2, 15, 15]),
            step_cost_tokens=rng.choice([12, 1000]),
            prefill_tokens_while_streaming=rng.choice([None, 3]),
            costly_positions=rng.choice([None, 20]),
            step_items=rng.randint(1, 4),
            step_patches=patches * 4,
            step_patches_while_streaming=patches,
            steps_between_encodes=rng.choice([0, 3]),
            costly_patches=rng.choice([None, 8]),
            max_item_patches=max(each.patches for each in self.items),
            encoder_cache_tokens=max(each.tokens for each in self.items) + rng.choice([0, 20, 400]),
            recurrent=rng.choice(model.recurrent),
        )
        if not self.limits.recurrent and (window := rng.choice(model.windows)):
            limits = replace(
                self.limits, window=window, two_way_tokens=rng.choice(model.two_way_tokens)
            )
            limits = replace(limits, step_tokens=max(limits.step_tokens, limits.least_step_tokens))
            least = limits.blocks_per_window + limits.window_blocks_per_step
            self.limits = replace(limits, window_blocks=least + rng.choice([0, 3, 10, 60]))
        elif not self.limits.recurrent and rng.choice(model.two_way_prompts):
            limits = replace(self.limits, two_way_prompts=True, two_way_tokens=CONTEXT)
            self.limits = replace(
                limits, step_tokens=limits.least_step_tokens, encoder_cache_tokens=CONTEXT
            )
        self.config = EngineConfig(
            enable_prefix_caching=rng.random() < 0.8, async_scheduling=rng.random() < 0.7
        )
        self.journal = Journal()
        self.expected = {}  # by choice
        self.cancelled = set()
        self.crashes_seen, self.killed_alone = Counter(), set()
        self.arrivals, self.kills = rng.randint(5, 25), rng.choice([0, 0, 2, 6])
        self.kill_rate = rng.choice([0.01, 0.01, 0.2])  # the last often hits a suspect
        self.stems = [self.parts(rng.randint(1, 3)) for _ in range(3)]
        self.conversations = []
        self.pixels, self.pixel_budget = {}, rng.choice([1, 3, 99])  # those held, and how many fit
        self.turn = 0
        self.replicas = [Replica(self, number) for number in range(rng.choice(model.replicas))]

    def parts(self, count):
        def part():
            if self.rng.random() < 0.5:
                return self.rng.choice(self.items)
            return [self.rng.randrange(VOCABULARY) for _ in range(self.rng.randint(1, 30))]

        return [part() for _ in range(count)]

    def arrive(self):
        rng = self.rng
        self.arrivals -= 1
        parts = rng.choice(self.stems) + self.parts(rng.randint(0, 3))
        if self.conversations and rng.random() < 0.3:  # reads the blocks that an answer filled
            parts = rng.choice(self.conversations) + self.parts(1)
        if self.model.fault_tokens and rng.random() < 0.04:
            parts.insert(rng.randint(0, len(parts)), [rng.choice(self.model.fault_tokens)])
        prompt, spans, items = [], [], {}
        for part in parts:
            tokens = part if isinstance(part, list) else [0] * part.tokens
            if len(prompt) + len(tokens) >= CONTEXT:
                break
            if not isinstance(part, list):
                spans.append(MediaSpan(part.digest, len(prompt), part.tokens, self.model.grid))
                items[part.digest] = part
            prompt += tokens
        sampling = Sampling(
            max_tokens=min(rng.choice([1, 5, 40, CONTEXT]), CONTEXT - len(prompt)),
            stop_token_ids=frozenset(rng.choice([[], [], [3]])),
            **rng.choice(self.model.samplings),
        )
        items = list(items.values())
        answer = self.model.undisturbed(self.limits, prompt, spans, items, sampling)
        self.conversations.append([*parts, answer])
        pixels = Pixels(self, items) if items else None
        salt, prediction = rng.choice([b"", b"", b"salt"]), rng.choice([[], answer, answer[::-1]])
        background, priority = rng.random() < 0.2, rng.choice([0, 0, 0, -1, 1])
        first, self.turn = None, self.turn + 1
        for sibling in range(rng.choice([1, 1, 1, 3])):
            choice = make_choice(prompt, sampling, spans, pixels, salt=salt, prediction=prediction)
            first = first or choice
            choice.prompt = first.prompt
            choice.precedence = Precedence(background, priority, self.turn + sibling, sibling)
            self.expected[choice] = answer
            self.journal.add(choice)

    def cancel(self):
        choice = self.rng.choice([*self.expected])
        if not choice.ended:
            self.cancelled.add(choice)
            self.journal.end(choice)

    def live(self):
        return [replica for replica in self.replicas if replica.core]

    def deliveries(self):
        missing = [each for each in self.pixels if not each.items]
        can_restore = missing and len(self.pixels) - len(missing) < self.pixel_budget
        restores = [missing[0].restore] if can_restore else []
        return [action for replica in self.replicas for action in replica.deliveries()] + restores

    def run(self):
        rng = self.rng
        arrival_rate = rng.choice([0.01, 0.1, 0.9])
        for _ in range(MOST_EVENTS):
            deliveries = self.deliveries()
            if self.arrivals and (not deliveries or rng.random() < arrival_rate):
                self.arrive()
            elif not deliveries:
                return
            elif self.expected and rng.random() < 0.005:
                self.cancel()
            elif self.live() and self.kills and rng.random() < self.kill_rate:
                rng.choice(self.live()).kill()
            else:
                rng.choice(deliveries)()
        raise AssertionError("the engine never came to rest")

    def check(self):
        for choice, expected in self.expected.items():
            tokens = [sample.token for sample in choice.samples]
            assert choice.ended, "a request hung"
            if choice in self.cancelled:
                assert tokens == expected[: len(tokens)]
            elif choice in self.killed_alone:
                assert isinstance(choice.error, EngineCrashed)
                assert tokens == expected[: len(tokens)]
            elif any(token in choice.prompt.value.tokens for token in self.model.fault_tokens):
                assert isinstance(choice.error, EngineCrashed)
                assert tokens == []
            else:
                assert choice.error is None
                assert tokens == expected
                stopped = tokens[-1] in choice.sampling.stop_token_ids
                assert choice.finish_reason == ("stop" if stopped else "length")
            self.seen["prefix hits"] += bool(choice.trace.cached_tokens)

        self.kills = 0
        for replica in self.live():
            replica.stats = None
            replica.to_core.append(Ping())
        self.run()
        for replica in self.live():
            replica.check_at_rest()
        assert len(self.journal) == len(self.pixels) == 0
        self.seen["cancels"] += len(self.cancelled)


def simulate(model, seeds):
    """Checks each seed's world, and returns how often each kind of event happened in all."""
    seen = Counter()
    for seed in seeds:
        world = World(model, seed, seen)
        try:
            world.run()
            world.check()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(dict(seen))
    return seen
