"""The output of one submitted prompt, as a stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ...engine.protocol import Precedence, PromptTokens, Sample, Sampling, Shared
from ..errors import RequestError
from ..outputs import Answer, Delta, Logprob, Usage
from ..prompts import Prompt
from ..telemetry.trace import RequestTrace
from ..text.reply import ReplyFormat, ReplyReader
from ..text.tokenizer import Tokenizer
from .admission import Slot
from .choice import Choice, Listener
from .journal import Journal
from .pixels import PromptPixels

MAX_TOKENS_PER_DELTA = 256  # bounds the time and memory that catching up takes at once


@dataclass(eq=False)
class _ChoiceReader:
    """How far one choice has been turned into deltas."""

    choice: Choice
    parser: ReplyReader
    read: int = 0  # of its samples


class Generation(Listener):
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
        self._unread: list[_ChoiceReader] = []  # those that have not been read to their end
        self._running = 0  # its choices that have not ended
        self._collecting = False  # whether its reader keeps the deltas

    def submit(
        self,
        prompt: Shared[PromptTokens],
        choices: list[tuple[Sampling, Precedence]],
        trace: RequestTrace,
    ) -> None:
        """Sends its choices to the core. The engine calls this, once."""
        tokens, media = prompt.value.tokens, self._prompt.media
        pixels = media and PromptPixels(media)
        max_tokens = choices[0][0].max_tokens
        traces = trace.add_prompt(len(tokens), self._prompt.image_tokens, len(choices), max_tokens)
        for (sampling, precedence), each in zip(choices, traces, strict=True):
            parser = ReplyReader(self._tokenizer, self._form, sampling.min_tokens, tokens)
            choice = Choice(prompt, pixels, sampling, each, self, precedence)
            self._readers.append(_ChoiceReader(choice, parser))
        self._running, self._unread = len(choices), self._readers
        for reader in self._readers:
            self._journal.add(reader.choice)
        if pixels:
            pixels.release()  # if no core may run them yet, no choice has taken them

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._prompt.tokens

    @property
    def choices(self) -> int:
        return len(self._readers)

    @property
    def embedding(self) -> bytes:
        """In float32, once a request for one is done."""
        return self._readers[0].choice.embedding

    @property
    def usage(self) -> Usage:
        choices = [reader.choice for reader in self._readers]
        return Usage(
            prompt_tokens=len(self._prompt.tokens),
            completion_tokens=sum(reader.read for reader in self._readers),
            cached_tokens=choices[0].trace.cached_tokens or 0,
            image_tokens=self._prompt.image_tokens,
            reasoning_tokens=sum(reader.parser.reasoning_tokens for reader in self._readers),
            accepted_prediction_tokens=sum(choice.accepted_predictions for choice in choices),
            rejected_prediction_tokens=sum(choice.rejected_predictions for choice in choices),
        )

    def end(self, error: RequestError | None = None) -> None:
        """Stops what is still running. The reader gets the tokens so far, and then the error."""
        for reader in self._readers:
            self._journal.end(reader.choice, error)

    def __aiter__(self) -> AsyncGenerator[Delta]:
        return interleave([self])

    async def collect(self) -> list[Answer]:
        """Waits for the whole answer of every choice."""
        answers = await join([self])
        for answer in answers:
            answer.usage = self.usage
        return answers

    @property
    def done(self) -> bool:
        return not self._unread

    def notify(self, changed: asyncio.Event, collecting: bool = False) -> None:
        """Sets this event whenever `poll` may have something new.

        If the reader is `collecting`, the logprobs that it takes still count as held.
        """
        self._changed, self._collecting = changed, collecting

    def poll(self) -> Iterator[Delta]:
        for reader in self._unread:
            if delta := self._read(reader):
                yield delta

    def choice_changed(self, choice: Choice, new_tokens: int) -> None:
        self._changed.set()
        if choice.ended:
            self._running -= 1
            if not self._running:
                self._prompt.release()
        elif choice.sampling.logprobs is not None:
            self._count_logprobs(choice, new_tokens)

    def _count_logprobs(self, choice: Choice, tokens: int) -> None:
        each = 1 + (choice.sampling.logprobs or 0)
        self._slot.hold_logprobs(self._slot.logprobs + tokens * each)

    def _drop_logprobs(self, choice: Choice, start: int, stop: int) -> None:
        """To resume after a restart takes only the token ids."""
        choice.samples[start:stop] = [Sample(each.token) for each in choice.samples[start:stop]]
        if not self._collecting:
            self._count_logprobs(choice, start - stop)

    def _read(self, reader: _ChoiceReader) -> Delta | None:
        choice, parser = reader.choice, reader.parser
        samples = choice.samples[reader.read : reader.read + MAX_TOKENS_PER_DELTA]
        if not samples:
            if choice.error:
                raise choice.error
            if choice.ended:
                self._close(reader)
                if choice.embedding:
                    choice.trace.delivered("stop", 0)
            return None

        delta = Delta(choice=choice.sampling.choice)
        for sample in samples:
            reader.read += 1
            delta.token_ids.append(sample.token)
            if sample.logprob is not None:
                delta.logprobs.append(self._describe(sample, sample.logprob))
            if sample.token in choice.sampling.stop_token_ids:
                parser.push_stop_token(sample.token, delta)
            else:
                parser.push(sample.token, delta)
            if parser.stopped or parser.looping:
                break
        if delta.logprobs:
            self._drop_logprobs(choice, reader.read - len(delta.logprobs), reader.read)

        caught_up = reader.read == len(choice.samples)
        if parser.stopped or parser.looping or (caught_up and choice.finish_reason):
            self._finish(reader, delta)
            return delta
        parser.preview(delta)
        if choice.ended or not caught_up:
            self._changed.set()
        return delta

    def _finish(self, reader: _ChoiceReader, last: Delta) -> None:
        choice, parser = reader.choice, reader.parser
        parser.finish(last)
        if parser.looping and not parser.stopped:
            last.finish_reason = "repetition"
        elif parser.stopped or choice.finish_reason == "stop":
            last.finish_reason = "tool_calls" if parser.has_calls else "stop"
        else:
            last.finish_reason = "length"
        if self._form.return_token_ids:
            last.prompt_token_ids = self.prompt_token_ids
        self._close(reader)
        choice.trace.delivered(last.finish_reason, reader.read)
        self._journal.end(choice)
        if self.done:
            last.usage = self.usage

    def _close(self, reader: _ChoiceReader) -> None:
        self._unread = [each for each in self._unread if each is not reader]  # `poll` is iterating

    def _describe(self, sample: Sample, logprob: float) -> Logprob:
        to_bytes = self._tokenizer.token_bytes
        others = [Logprob(token, to_bytes(token), value) for token, value in sample.alternatives]
        return Logprob(sample.token, to_bytes(sample.token), logprob, others)


async def interleave(
    generations: Sequence[Generation], collecting: bool = False
) -> AsyncGenerator[Delta]:
    """Reads all at once, so that each stop string is found promptly. Numbers choices in order."""
    changed = asyncio.Event()
    changed.set()
    firsts = accumulate((generation.choices for generation in generations), initial=0)
    unfinished = dict(zip(generations, firsts, strict=False))
    for generation in generations:
        generation.notify(changed, collecting)
    while unfinished:
        await changed.wait()  # the request's timeout ends every choice, which bounds this
        changed.clear()
        finished = False
        for generation, first in unfinished.items():
            for delta in generation.poll():
                delta.choice += first
                yield delta
                if len(delta.logprobs) > 1:  # catching up is slow, and `wait` may not suspend
                    await asyncio.sleep(0)
            finished |= generation.done
        if finished:
            unfinished = {each: first for each, first in unfinished.items() if not each.done}


async def join(generations: Sequence[Generation]) -> list[Answer]:
    """The whole answer of every choice, in order."""
    answers = [Answer(choice=index) for index in range(sum(each.choices for each in generations))]
    async for delta in interleave(generations, collecting=True):
        answers[delta.choice].extend(delta)
    return answers
