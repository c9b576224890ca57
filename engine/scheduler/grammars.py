"""The core's record of which grammars the workers have compiled."""

from collections.abc import Sequence
from weakref import WeakSet

from ..protocol import Shared

MAX_COMPILING = 4  # more would only queue in the workers, and then hold memory there


class GrammarCompiles:
    """A request waits in the queue until its grammar is compiled, so no step waits for that."""

    def __init__(self) -> None:
        self._compiled: WeakSet[Shared[str]] = WeakSet()
        self._wanted: dict[Shared[str], None] = {}

    def is_compiled(self, grammar: Shared[str]) -> bool:
        return grammar in self._compiled

    def want(self, grammar: Shared[str]) -> bool:
        """Whether the next plan will name it."""
        if len(self._wanted) < MAX_COMPILING:
            self._wanted[grammar] = None
        return grammar in self._wanted

    def take_wanted(self) -> list[Shared[str]]:
        wanted, self._wanted = self._wanted, {}
        return list(wanted)

    def record(self, grammars: list[Shared[str]], compiled: Sequence[bool]) -> None:
        self._compiled.update(each for each, done in zip(grammars, compiled, strict=True) if done)
