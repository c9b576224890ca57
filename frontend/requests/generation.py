"""An admitted request, as its reader sees it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ...engine.protocol import Sample, Sampling
from ..errors import RequestError
from ..outputs import Answer, Delta, Logprob, Usage
from ..prompts import Prompt
from ..telemetry.trace import Lane, Trace
from ..text.reply import ReplyFormat, ReplyReader
from ..text.tokenizer import Tokenizer
from .journal import Entry, Journal

MAX_TOKENS_PER_DELTA = 256  # bounds the time and memory that catching up takes at once


@dataclass(eq=False)
class _Choice:
    entry: Entry
    reader: ReplyReader
    read: int = 0  # samples turned into deltas
    done: bool = False


class Generation:
    """Text is made as the reader asks for it, so one that stalls costs only the token ids."""

    def __init__(
        self,
        journal: Journal,
        tokenizer: Tokenizer,
        prompt: Prompt,
        form: ReplyFormat,
        samplings: list[Sampling],
        background: bool,
        hold_logprobs: Callable[[int], None],
        trace: Trace,
    ) -> None:
        self.dropped = prompt.dropped  # what truncation removed, if anything
        self._journal = journal
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._hold_logprobs = hold_logprobs
        self._changed = asyncio.Event()
        tokens, spans, items = prompt.tokens, prompt.spans, prompt.items
        images_end = spans[-1].stop if spans else 0
        lanes = [Lane(trace, s.choice, len(tokens), images_end, s.max_tokens) for s in samplings]
        self._choices = [
            _Choice(
                Entry(tokens, spans, items, sampling, self._on_change, background, lane),
                ReplyReader(tokenizer, form, sampling.min_tokens, tokens),
            )
            for sampling, lane in zip(samplings, lanes, strict=True)
        ]
        trace.add_prompt(len(tokens), prompt.image_tokens, lanes)
        for choice in self._choices:
            journal.add(choice.entry)

    @property
    def choices(self) -> int:
        return len(self._choices)

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self._prompt.tokens),
            completion_tokens=sum(choice.read for choice in self._choices),
            cached_tokens=self._choices[0].entry.cached_tokens or 0,
            image_tokens=self._prompt.image_tokens,
        )

    def end(self, error: RequestError | None = None) -> None:
        """Stops what is still running. The reader gets the tokens so far, and then the error."""
        for choice in self._choices:
            self._journal.end(choice.entry, error)

    def __aiter__(self) -> AsyncGenerator[Delta]:
        return interleave([self])

    async def collect(self) -> list[Answer]:
        """Waits for the whole answer of every choice."""
        answers = await join(self, self.choices)
        for answer in answers:
            answer.usage = self.usage
        return answers

    @property
    def done(self) -> bool:
        return all(choice.done for choice in self._choices)

    def notify(self, changed: asyncio.Event) -> None:
        """Has this event set whenever `poll` may have something new."""
        self._changed = changed

    def poll(self) -> Iterator[Delta]:
        for choice in self._choices:
            if not choice.done and (delta := self._read(choice)):
                yield delta

    def _on_change(self) -> None:
        self._changed.set()
        if all(choice.entry.ended for choice in self._choices):
            self._prompt.release()
        elif (alternatives := self._choices[0].entry.sampling.logprobs) is not None:
            tokens = sum(len(choice.entry.samples) for choice in self._choices)
            self._hold_logprobs(tokens * (1 + alternatives))

    def _read(self, choice: _Choice) -> Delta | None:
        entry, reader = choice.entry, choice.reader
        samples = entry.samples[choice.read : choice.read + MAX_TOKENS_PER_DELTA]
        if not samples:
            if entry.error:
                raise entry.error
            choice.done = entry.ended
            return None

        delta = Delta(choice=entry.sampling.choice)
        for sample in samples:
            choice.read += 1
            delta.token_ids.append(sample.token)
            if sample.logprob is not None:
                delta.logprobs.append(self._describe(sample, sample.logprob))
            if sample.token not in entry.sampling.stop_token_ids:
                reader.push(sample.token, delta)
            if reader.stopped:
                break

        caught_up = choice.read == len(entry.samples)
        if reader.stopped or (caught_up and entry.finish_reason):
            reader.finish(delta)
            if reader.stopped or entry.finish_reason == "stop":
                delta.finish_reason = "tool_calls" if reader.has_calls else "stop"
            else:
                delta.finish_reason = "length"
            choice.done = True
            entry.lane.finish(delta.finish_reason, choice.read)
            self._journal.end(entry)
            if self.done:
                delta.usage = self.usage
        elif entry.ended or not caught_up:
            self._changed.set()
        return delta

    def _describe(self, sample: Sample, logprob: float) -> Logprob:
        spell = self._tokenizer.token_bytes
        others = [Logprob(token, spell(token), value) for token, value in sample.alternatives]
        return Logprob(sample.token, spell(sample.token), logprob, others)


async def interleave(generations: Sequence[Generation]) -> AsyncGenerator[Delta]:
    """Reads all at once, so that each meets its stop strings in time. Numbers choices in order."""
    changed = asyncio.Event()
    changed.set()
    firsts = accumulate((generation.choices for generation in generations), initial=0)
    unfinished = dict(zip(generations, firsts, strict=False))
    for generation in generations:
        generation.notify(changed)
    while unfinished:
        await changed.wait()  # the request's timeout ends every entry, which bounds this
        changed.clear()
        for generation, first in unfinished.items():
            for delta in generation.poll():
                delta.choice += first
                yield delta
        unfinished = {each: first for each, first in unfinished.items() if not each.done}


async def join(deltas: AsyncIterable[Delta], choices: int) -> list[Answer]:
    answers = [Answer(choice=index) for index in range(choices)]
    async for delta in deltas:
        answers[delta.choice].extend(delta)
    return answers
