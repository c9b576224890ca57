"""The output of one submitted prompt, as a stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ...engine.protocol import Sample, Sampling
from ..errors import RequestError
from ..outputs import Answer, Delta, Logprob, Usage
from ..prompts import Prompt
from ..telemetry.trace import RequestTrace
from ..text.reply import ReplyFormat, ReplyReader
from ..text.tokenizer import Tokenizer
from .admission import Slot
from .journal import Choice, Journal

MAX_TOKENS_PER_DELTA = 256  # bounds the time and memory that catching up takes at once


@dataclass(eq=False)
class _ChoiceReader:
    """How far one choice has been turned into deltas."""

    choice: Choice
    parser: ReplyReader
    read: int = 0  # of its samples
    done: bool = False


class Generation:
    """Detokenizes as its reader asks, so a reader that stalls costs only the token ids."""

    def __init__(
        self, journal: Journal, tokenizer: Tokenizer, prompt: Prompt, form: ReplyFormat, slot: Slot
    ) -> None:
        self.dropped = prompt.dropped  # what truncation removed, if anything
        self._journal = journal
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._form = form
        self._slot = slot
        self._changed = asyncio.Event()
        self._readers: list[_ChoiceReader] = []

    def submit(self, samplings: list[Sampling], background: bool, trace: RequestTrace) -> None:
        """Sends a choice to the core for each of `samplings`. The engine calls this, once."""
        prompt, tokens = self._prompt, self._prompt.tokens
        traces = trace.add_prompt(
            len(tokens), prompt.image_tokens, len(samplings), samplings[0].max_tokens
        )
        for sampling, each in zip(samplings, traces, strict=True):
            choice = Choice(tokens, prompt.spans, prompt.items, sampling, each, self, background)
            parser = ReplyReader(self._tokenizer, self._form, sampling.min_tokens, tokens)
            self._readers.append(_ChoiceReader(choice, parser))
        for reader in self._readers:
            self._journal.add(reader.choice)

    @property
    def choices(self) -> int:
        return len(self._readers)

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self._prompt.tokens),
            completion_tokens=sum(reader.read for reader in self._readers),
            cached_tokens=self._readers[0].choice.trace.cached_tokens or 0,
            image_tokens=self._prompt.image_tokens,
        )

    def end(self, error: RequestError | None = None) -> None:
        """Stops what is still running. The reader gets the tokens so far, and then the error."""
        for reader in self._readers:
            self._journal.end(reader.choice, error)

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
        return all(reader.done for reader in self._readers)

    def notify(self, changed: asyncio.Event) -> None:
        """Sets this event whenever `poll` may have something new."""
        self._changed = changed

    def poll(self) -> Iterator[Delta]:
        for reader in self._readers:
            if not reader.done and (delta := self._read(reader)):
                yield delta

    def choice_changed(self) -> None:
        """The journal calls this when a choice has new tokens, or has ended."""
        self._changed.set()
        if all(reader.choice.ended for reader in self._readers):
            self._prompt.release()
        elif (alternatives := self._readers[0].choice.sampling.logprobs) is not None:
            tokens = sum(len(reader.choice.samples) for reader in self._readers)
            self._slot.hold_logprobs(tokens * (1 + alternatives))

    def _read(self, reader: _ChoiceReader) -> Delta | None:
        choice, parser = reader.choice, reader.parser
        samples = choice.samples[reader.read : reader.read + MAX_TOKENS_PER_DELTA]
        if not samples:
            if choice.error:
                raise choice.error
            reader.done = choice.ended
            return None

        delta = Delta(choice=choice.sampling.choice)
        for sample in samples:
            reader.read += 1
            delta.token_ids.append(sample.token)
            if sample.logprob is not None:
                delta.logprobs.append(self._describe(sample, sample.logprob))
            if sample.token not in choice.sampling.stop_token_ids:
                parser.push(sample.token, delta)
            if parser.stopped:
                break

        caught_up = reader.read == len(choice.samples)
        if parser.stopped or (caught_up and choice.finish_reason):
            self._finish(reader, delta)
        elif choice.ended or not caught_up:
            self._changed.set()
        return delta

    def _finish(self, reader: _ChoiceReader, last: Delta) -> None:
        choice, parser = reader.choice, reader.parser
        parser.finish(last)
        if parser.stopped or choice.finish_reason == "stop":
            last.finish_reason = "tool_calls" if parser.has_calls else "stop"
        else:
            last.finish_reason = "length"
        reader.done = True
        choice.trace.delivered(last.finish_reason, reader.read)
        self._journal.end(choice)
        if self.done:
            last.usage = self.usage

    def _describe(self, sample: Sample, logprob: float) -> Logprob:
        to_bytes = self._tokenizer.token_bytes
        others = [Logprob(token, to_bytes(token), value) for token, value in sample.alternatives]
        return Logprob(sample.token, to_bytes(sample.token), logprob, others)


async def interleave(generations: Sequence[Generation]) -> AsyncGenerator[Delta]:
    """Reads all at once, so that each stop string is found promptly. Numbers choices in order."""
    changed = asyncio.Event()
    changed.set()
    firsts = accumulate((generation.choices for generation in generations), initial=0)
    unfinished = dict(zip(generations, firsts, strict=False))
    for generation in generations:
        generation.notify(changed)
    while unfinished:
        await changed.wait()  # the request's timeout ends every choice, which bounds this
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
