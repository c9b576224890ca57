"""AsyncEngine for programs that have no event loop, or whose loop is not theirs to block on."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import uvloop

from ..engine.config import DEFAULT_MODEL
from ..engine.errors import StartupError
from .async_engine import AsyncEngine
from .errors import EngineUnavailable, RequestError
from .media import ImageSource
from .outputs import Answer, Delta, Tokenization
from .params.sampling import SamplingParams
from .requests.embedding import Vector
from .requests.offline_batch import BatchItem, EmbedItem, Messages

Result = TypeVar("Result")

NOT_RUNNING = "The engine is not running. Use `with Engine(...)`, or call start()."


class Engine:
    """AsyncEngine with blocking methods. Any number of threads may share one.

    with Engine() as engine:
        for delta in engine.chat(messages):
            print(delta.text, end="")
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._engine = AsyncEngine(model, **options)
        self.config, self.monitor = self._engine.config, self._engine.monitor
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._stop = asyncio.Event()
        # Keeps work from being submitted after the stop. It is reentrant because the garbage
        # collector may close a stream, which submits work, while it is held.
        self._submitting = threading.RLock()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Loads the model. Raises StartupError, with the cause and the fix, if it cannot."""
        if self._thread:
            raise StartupError("This engine has been started before. Make a new Engine.")
        self._loop = loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, args=[loop], name="vergence", daemon=True)
        self._thread.start()
        try:
            self._call(self._engine.start())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Fails the open requests with EngineUnavailable, and ends every child process."""
        with self._submitting:
            loop, self._loop = self._loop, None
        if loop and self._thread:
            loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **options: Any,
    ) -> Generator[Delta]:
        """Streams the answer to OpenAI-style messages. Leaving the loop cancels the request."""
        return self._stream(self._engine.chat(messages, params, **options))

    def generate(
        self,
        prompt: str | list[int],
        params: SamplingParams | None = None,
        *,
        images: Sequence[ImageSource] = (),
        **options: Any,
    ) -> Generator[Delta]:
        """Streams the continuation of a raw prompt, which has a placeholder for each image."""
        return self._stream(self._engine.generate(prompt, params, images=images, **options))

    def batch(
        self,
        items: Iterable[BatchItem],
        params: SamplingParams | None = None,
        **options: Any,
    ) -> list[Answer | RequestError]:
        """The answer to each item, in order; for one that fails, its error."""
        return self._through(items, lambda some: self._engine.batch(some, params, **options))

    def embed(
        self,
        items: Iterable[EmbedItem],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        **options: Any,
    ) -> list[Vector | RequestError]:
        """The embedding of each item, in order; for one that fails, its error."""
        embed = partial(self._engine.embed, dimensions=dimensions, normalize=normalize, **options)
        return self._through(items, embed)

    def tokenize(
        self,
        prompt: str | Messages,
        *,
        images: Sequence[ImageSource] = (),
        **options: Any,
    ) -> Tokenization:
        """The tokens that messages, or a raw prompt and its images, would take."""
        return self._call(self._engine.tokenize(prompt, images=images, **options))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        async def serve() -> None:
            await self._stop.wait()
            await self._engine.close()

        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    def _submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._submitting:
            if self._loop:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise EngineUnavailable(NOT_RUNNING)

    def _call(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Waits with no deadline of its own, since each of AsyncEngine's waits has one."""
        with _cancelled_on_exit(self._submit(work)) as future:
            return future.result()

    def _through(
        self, items: Iterable[Any], run: Callable[[Any], Coroutine[Any, Any, Result]]
    ) -> Result:
        if isinstance(items, Sequence):
            return self._call(run(items))
        # A generator is run on its caller's thread: it may block, or call this engine.
        pulls: SimpleQueue[Future[list[Any]] | None] = SimpleQueue()

        async def relay() -> AsyncGenerator[Any]:
            while True:
                pulls.put(pull := Future())
                if not (items_read := await asyncio.wrap_future(pull)):
                    return
                yield items_read[0]

        remaining = iter(items)
        with _cancelled_on_exit(self._submit(run(relay()))) as future:
            future.add_done_callback(lambda _: pulls.put(None))
            while pull := pulls.get():
                if pull.set_running_or_notify_cancel():
                    pull.set_result(list(islice(remaining, 1)))
            return future.result()

    def _stream(self, deltas: AsyncGenerator[Delta]) -> Generator[Delta]:
        busy = asyncio.Lock()  # a cancelled step must unwind before the stream can be closed

        async def step() -> Delta | None:
            async with busy:
                return await anext(deltas, None)

        async def close() -> None:
            async with busy:
                await deltas.aclose()

        try:
            while (delta := self._call(step())) is not None:
                yield delta
        finally:
            # No waiting here: the garbage collector may be running this on the loop's own thread.
            with suppress(EngineUnavailable):
                self._submit(close())


@contextmanager
def _cancelled_on_exit(future: Future[Result]) -> Generator[Future[Result]]:
    """Cancels the work if the block is left early, as after Ctrl-C."""
    try:
        yield future
    except CancelledError:
        raise EngineUnavailable("The engine was shut down.") from None
    finally:
        future.cancel()
