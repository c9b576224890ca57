"""What `vergence batch` can be given: a batch file, or files and folders with one question."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..apis.api import Api
from ..async_engine import AsyncEngine
from ..params.sampling import SamplingParams
from ..params.tool_choice import ToolUse
from ..params.validation import convert
from .answerer import Answerer
from .batch_run import Batch
from .corpus import Corpus
from .corpus_requests import CorpusAnswerer, Question, lines_for
from .errors import BatchError
from .local import LocalAnswerer
from .text_files import write_text_files

logger = logging.getLogger("vergence")


@dataclass
class BatchFile:
    output: Path
    retry_failed: bool
    path: Path

    def open(self) -> AbstractAsyncContextManager[Batch]:
        return Batch.open(self.path, self.output, retry_failed=self.retry_failed)

    async def answerer(self, engine: AsyncEngine, api: Api, checkpoint: str) -> Answerer:
        return LocalAnswerer(engine, api, checkpoint, self.path.parent)


@dataclass
class FilesAndFolders:
    output: Path
    retry_failed: bool
    names: list[str]
    question: Question
    text_dir: Path | None
    _corpus: Corpus = field(init=False)

    @asynccontextmanager
    async def open(self) -> AsyncGenerator[Batch]:
        """Leaving the block without an error writes the text files."""
        outputs = [self.output, self.text_dir] if self.text_dir else [self.output]
        self._corpus = await asyncio.to_thread(Corpus, self.names, outputs)
        if self.text_dir:
            self.text_dir.mkdir(parents=True, exist_ok=True)
        logger.info("Looking through %d file(s)", len(self._corpus))
        with tempfile.NamedTemporaryFile(prefix="vergence-batch-") as lines:
            async with aclosing(self._corpus.inspect()) as inputs:
                async for each in inputs:
                    lines.writelines(lines_for(each, self.question))
            lines.flush()
            async with Batch.open(
                Path(lines.name), self.output, retry_failed=self.retry_failed, of_files=True
            ) as batch:
                lines.close()  # the batch has it open, so even kill -9 leaves nothing behind
                yield batch
                if self.text_dir:
                    await asyncio.to_thread(
                        write_text_files, self._corpus, self.output, self.text_dir
                    )

    async def answerer(self, engine: AsyncEngine, api: Api, checkpoint: str) -> Answerer:
        """A schema that cannot be used is raised once, here, and not for every file."""
        if engine.processor.pooling and not self.question.embeds:
            raise BatchError(f"{engine.config.model} gives embeddings. Add --convert embed.")
        params = convert(self.question.fields, SamplingParams)
        await engine.processor.grammars.write(params.structure(), ToolUse())
        return CorpusAnswerer(engine, api, checkpoint, self._corpus)


Source = BatchFile | FilesAndFolders
