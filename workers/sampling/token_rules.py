"""Rules for particular tokens: logit_bias, allowed ids, bad words and repeated n-grams.

Each works on one row of logits, in place, and on a GPU never waits for the device.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...engine.protocol import TokenRules
from ..hardware.transfer import upload

# For banned tokens. It is finite, so that a grammar that allows only such tokens still gets one.
SUPPRESSED = torch.finfo(torch.float32).min


class DeviceRules:
    def __init__(self, rules: TokenRules, device: torch.device) -> None:
        self._bias_ids = upload(rules.bias_ids, device, torch.int32)
        self._biases = upload(rules.biases, device, torch.float32)
        self._allowed_ids = upload(rules.allowed_ids, device, torch.int32)
        self._banned = upload(rules.banned, device, torch.int32)

    def apply(self, logits: Tensor, output: Tensor) -> None:
        """`output` is the answer so far. Call this last: nothing may lift the allow list's -inf."""
        if len(self._bias_ids):
            logits.index_add_(0, self._bias_ids, self._biases)
        if len(self._banned):
            prefixes = self._banned[:, :-1]
            tail = output[max(len(output) - prefixes.shape[1], 0) :]
            tail = pad(tail, (prefixes.shape[1] - len(tail), 0), value=-1)
            _suppress(logits, self._banned[:, -1], ((prefixes == tail) | (prefixes < 0)).all(1))
        if len(self._allowed_ids):
            allowed = logits[self._allowed_ids]
            logits.fill_(-torch.inf)[self._allowed_ids] = allowed


def ban_repeated_ngrams(logits: Tensor, tokens: Tensor, size: int) -> None:
    """Bans each token that would complete an n-gram that is in the prompt or the answer."""
    if len(tokens) >= size:
        ngrams = tokens.unfold(0, size, 1)
        _suppress(logits, ngrams[:, -1], (ngrams[:, :-1] == ngrams[-1, 1:]).all(1))


def _suppress(logits: Tensor, ids: Tensor, chosen: Tensor) -> None:
    logits.scatter_reduce_(0, ids.long(), torch.where(chosen, SUPPRESSED, torch.inf), "amin")
