"""Chooses a prompt's replica: the one that has most of it cached, unless that one is too busy.

It remembers only where it sent what. A hint that is out of date costs a cache miss, and no more.
"""

from collections import OrderedDict, defaultdict
from itertools import count, takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...engine.protocol import PromptTokens, Shared

CHUNK_TOKENS = 64
KEYS_PER_REPLICA = 1 << 14  # a million tokens
ENCODING_COST = 6  # of an image's token, against prefilling one
# A wholly cached prompt may wait behind this many more choices than the least loaded replica has,
# plus this share of that one's.
EXTRA_LOAD, EXTRA_LOAD_SHARE = 8, 0.5


class _Keys(NamedTuple):
    prefixes: list[int]  # one for each chunk, which covers all before it
    items: dict[bytes, int]  # the cost of encoding each
    cost: int  # of the whole prompt


class Router:
    def __init__(self) -> None:
        self._sent = defaultdict[int, OrderedDict[int | bytes, None]](OrderedDict)  # oldest first
        self._last_turn, self._turns = defaultdict[int, int](int), count(1)
        self._keys: WeakKeyDictionary[Shared[PromptTokens], _Keys] = WeakKeyDictionary()

    def pick(self, prompt: Shared[PromptTokens], loads: dict[int, int]) -> int:
        """`loads` has the open choices of each replica that may take it."""
        keys = self._keys_of(prompt)
        allowance = EXTRA_LOAD + EXTRA_LOAD_SHARE * min(loads.values())

        def rank(replica: int) -> tuple[float, int]:
            sent = self._sent[replica]
            saved = CHUNK_TOKENS * len([*takewhile(sent.__contains__, keys.prefixes)])
            saved += sum(cost for digest, cost in keys.items.items() if digest in sent)
            return loads[replica] - allowance * saved / keys.cost, self._last_turn[replica]

        return min(loads, key=rank)

    def remember(self, prompt: Shared[PromptTokens], replica: int) -> None:
        keys, sent = self._keys_of(prompt), self._sent[replica]
        self._last_turn[replica] = next(self._turns)
        for key in (*reversed(keys.prefixes), *keys.items):  # so that a prefix loses its end first
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > KEYS_PER_REPLICA:
            sent.popitem(last=False)

    def forget(self, replica: int) -> None:
        self._sent.pop(replica, None)

    def _keys_of(self, prompt: Shared[PromptTokens]) -> _Keys:
        if prompt not in self._keys:
            self._keys[prompt] = _describe(prompt.value)
        return self._keys[prompt]


def _describe(prompt: PromptTokens) -> _Keys:
    digests = defaultdict[int, list[bytes]](list)  # by the chunk in which each span starts
    for span in prompt.spans:
        digests[span.start // CHUNK_TOKENS].append(span.digest)
    key, prefixes = hash(prompt.salt), []
    for chunk in range(len(prompt.tokens) // CHUNK_TOKENS):
        tokens = prompt.tokens[chunk * CHUNK_TOKENS : (chunk + 1) * CHUNK_TOKENS]
        prefixes.append(key := hash((key, *tokens, *digests[chunk])))
    items = {span.digest: ENCODING_COST * span.length for span in prompt.spans}
    return _Keys(prefixes, items, len(prompt.tokens) + sum(items.values()))
