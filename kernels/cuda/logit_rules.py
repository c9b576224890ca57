"""Penalties, biases and bans, on one row of logits. Ids beyond the vocabulary are ignored."""

from .. import sampling
from .untyped_triton import tl, triton

FIELDS = tl.constexpr(sampling.FIELDS)  # a constexpr is part of the key of Triton's cache
SUPPRESSED = tl.constexpr(sampling.SUPPRESSED)
TOKENS = tl.constexpr(1024)  # of the history or of a list, at a time


@triton.constexpr_function
def column_of(name: str) -> int:
    return list(FIELDS.value).index(name)


@triton.jit
def integer(draw: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """A field of a row of the draw table."""
    return tl.load(draw + column_of(NAME)).to(tl.int32)


@triton.jit
def real(draw: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(draw + column_of(NAME)).to(tl.float64, bitcast=True)


@triton.jit
def array(draw: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(draw + column_of(NAME)).to(tl.pointer_type(tl.int32))


@triton.jit
def apply_rules(logits: tl.tensor, draw: tl.tensor, counts: tl.tensor, SIZE: tl.constexpr) -> None:
    """`counts` has room for the vocabulary. Only the entries of the history's tokens are used."""
    _penalize(logits, draw, counts, SIZE)
    tl.debug_barrier()
    stop = integer(draw, "bias_count")
    for start in tl.range(0, stop, TOKENS):
        at = start + tl.arange(0, TOKENS)
        ids, valid = _load_ids(array(draw, "bias_ids") + at, at < stop, SIZE)
        biases = tl.load(array(draw, "biases") + at, valid, 0).to(tl.float32, bitcast=True)
        tl.store(logits + ids, tl.load(logits + ids, valid, 0) + biases, valid)
    tl.debug_barrier()

    length, size = integer(draw, "length"), integer(draw, "ngram_size")
    stops = tl.where(length < integer(draw, "min_length"), integer(draw, "stop_count"), 0)
    _ban(logits, draw, array(draw, "stop_ids"), stops, 1, 1, 0, SIZE)
    ngrams = tl.where(size > 0, length - size + 1, 0)
    _ban(logits, draw, array(draw, "history"), ngrams, 1, size, 0, SIZE)
    count, width = integer(draw, "banned_count"), integer(draw, "banned_width")
    answer = integer(draw, "prompt_length")
    _ban(logits, draw, array(draw, "banned"), count, width, width, answer, SIZE)
    tl.debug_barrier()


@triton.jit
def _load_ids(places: tl.tensor, valid: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    ids = tl.load(places, valid, -1)
    return ids, (ids >= 0) & (ids < SIZE)


@triton.jit
def _penalize(logits: tl.tensor, draw: tl.tensor, counts: tl.tensor, SIZE: tl.constexpr) -> None:
    """A token's count is 1, plus its uses in the answer. The thread that zeroes it applies it."""
    repetition = real(draw, "repetition").to(tl.float32)
    presence = real(draw, "presence").to(tl.float32)
    frequency = real(draw, "frequency").to(tl.float32)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        history = array(draw, "history") + tl.arange(0, TOKENS)
        answer, stop = integer(draw, "prompt_length"), integer(draw, "length")
        first = tl.where(repetition == 1, answer, 0)
        for start in tl.range(first, stop, TOKENS):
            ids, valid = _load_ids(history + start, tl.arange(0, TOKENS) < stop - start, SIZE)
            tl.store(counts + ids, 1, valid)
        tl.debug_barrier()
        for start in tl.range(answer, stop, TOKENS):
            ids, valid = _load_ids(history + start, tl.arange(0, TOKENS) < stop - start, SIZE)
            tl.atomic_add(counts + ids, 1, valid, sem="relaxed")
        tl.debug_barrier()
        for start in tl.range(first, stop, TOKENS):
            ids, valid = _load_ids(history + start, tl.arange(0, TOKENS) < stop - start, SIZE)
            uses = tl.atomic_xchg(counts + ids, 0, valid, sem="relaxed") - 1
            valid &= uses >= 0
            x = tl.load(logits + ids, valid, 0)
            x = tl.where(x > 0, x / repetition, x * repetition)
            tl.store(logits + ids, x - tl.where(uses > 0, presence + frequency * uses, 0), valid)


@triton.jit
def _ban(
    logits: tl.tensor,
    draw: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Bans the last token of each sequence whose other tokens end the history from `first` on."""
    history, length = array(draw, "history"), integer(draw, "length")
    for start in tl.range(0, count, TOKENS):
        at = start + tl.arange(0, TOKENS)
        ends, matches = sequences + at * stride + size - 1, at < count
        for back in tl.range(1, size):
            wanted = tl.load(ends - back, matches, -1)  # which is also the padding
            matches &= (wanted < 0) | (
                wanted == tl.load(history + length - back, length - back >= first, -1)
            )
        ids, valid = _load_ids(ends, matches, SIZE)
        tl.store(logits + ids, SUPPRESSED, valid)
