"""Lowers a step's budgets to free memory, those that users miss least first."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ..config import EngineConfig
from ..protocol import BLOCK_SIZE, Device, Limits
from ..specs import ModelSpec
from .footprint import with_max_item
from .step_limits import encoder_cache_tokens

USABLE_TOKENS, USABLE_SEQUENCES = 1024, 64
USABLE_RECURRENT_SEQUENCES = 8
# An image of the first size shows a page at 180 dpi. The second is the least that Qwen suggests.
SHARP_IMAGE_TOKENS, USABLE_IMAGE_TOKENS = 4096, 1280

Goal = Callable[[Limits], bool]


class Goals(NamedTuple):
    """What the memory that a step leaves should allow. Each is less than the one before."""

    ample: Goal
    usable: Goal
    possible: Goal


class _Floors(NamedTuple):
    item_patches: int
    step_patches: int
    tokens: int
    sequences: int


def lower_limits(
    config: EngineConfig,
    spec: ModelSpec,
    device: Device,
    limits: Limits,
    goals: Goals,
    cost: Callable[[Limits], int],
) -> Limits:
    """Halves whichever budget frees most, stage by stage, until that stage's goal is met."""

    def default_floors(image_tokens: int, tokens: int, sequences: int) -> _Floors:
        """Floors that leave alone what the options set."""
        patches = image_tokens * spec.vision.merge_size**2 if spec.vision else 0
        return _Floors(
            _least_item_patches(config, spec, patches),
            max(config.max_num_batched_patches or 0, patches),
            config.max_num_batched_tokens or max(tokens, config.max_num_seqs or 0),
            config.max_num_seqs or sequences,
        )

    sharp = default_floors(SHARP_IMAGE_TOKENS, limits.step_tokens, limits.step_sequences)
    usable = default_floors(USABLE_IMAGE_TOKENS, USABLE_TOKENS, USABLE_SEQUENCES)
    # A row of recurrent state takes as much memory as thousands of tokens of context.
    few_rows = default_floors(USABLE_IMAGE_TOKENS, USABLE_TOKENS, USABLE_RECURRENT_SEQUENCES)
    one_row = default_floors(USABLE_IMAGE_TOKENS, USABLE_TOKENS, 1)
    stages = [
        (goals.ample, sharp),
        (goals.ample, default_floors(SHARP_IMAGE_TOKENS, USABLE_TOKENS, USABLE_SEQUENCES)),
        (goals.usable, usable),
        *[(goals.usable, few_rows), (goals.possible, one_row)] * limits.recurrent,
        # From here on, budgets that the options set are lowered too.
        (goals.possible, usable._replace(tokens=USABLE_TOKENS, sequences=USABLE_SEQUENCES)),
        (goals.possible, _Floors(usable.item_patches, 1, BLOCK_SIZE, BLOCK_SIZE)),
    ]
    for goal, floors in stages:
        while not goal(limits):
            smaller = min(_halved(config, spec, device, limits, floors), key=cost)
            if cost(smaller) >= cost(limits):
                break
            limits = smaller
    return limits


def describe_lowered(spec: ModelSpec, requested: Limits, limits: Limits) -> list[str]:
    patch_pixels = spec.vision.patch_size**2 if spec.vision else 0
    changes = [
        ("max_pixels", *(each.max_item_patches * patch_pixels for each in (requested, limits))),
        (
            "--max-num-batched-patches",
            requested.step_patches_while_streaming,
            limits.step_patches_while_streaming,
        ),
        ("--max-num-batched-tokens", requested.step_tokens, limits.step_tokens),
        ("--max-num-seqs", requested.step_sequences, limits.step_sequences),
    ]
    return [lowered(option, old, new) for option, old, new in changes if new < old]


def lowered(option: str, old: float, new: float) -> str:
    return f"Lowered {option} from {old} to {new} to fit in memory"


def _least_item_patches(config: EngineConfig, spec: ModelSpec, wanted: int) -> int:
    """Tiles have one size, and a max_pixels or min_pixels that was given is kept."""
    vision, given = spec.vision, config.mm_processor_kwargs
    if not vision:
        return 0
    if not vision.native_resolution or given.get("max_pixels") or given.get("size"):
        return vision.max_item_patches
    min_pixels = given.get("min_pixels")
    return max(wanted, -(-min_pixels // vision.patch_size**2) if type(min_pixels) is int else 0)


def _halved(
    config: EngineConfig, spec: ModelSpec, device: Device, limits: Limits, floors: _Floors
) -> Iterator[Limits]:
    """The limits with each budget halved in turn, as far as its floor."""
    tokens = _half(limits.step_tokens, max(floors.tokens, limits.least_step_tokens))
    yield replace(limits, step_tokens=tokens, step_sequences=min(limits.step_sequences, tokens))
    yield replace(limits, step_sequences=_half(limits.step_sequences, floors.sequences))
    if not spec.vision:
        return
    yield _with_step_patches(limits, _half(limits.step_patches, floors.step_patches))
    item = _half(limits.max_item_patches, floors.item_patches)
    item += -item % spec.vision.merge_size**2
    if item < limits.max_item_patches:
        # A smaller image frees little while a batch of them may be as large as before.
        limits = _with_step_patches(limits, max(item, floors.step_patches))
        cache_tokens = encoder_cache_tokens(config, with_max_item(spec, item), device)
        yield replace(limits, max_item_patches=item, encoder_cache_tokens=cache_tokens)


def _with_step_patches(limits: Limits, most: int) -> Limits:
    return replace(
        limits,
        step_patches=min(limits.step_patches, most),
        step_patches_while_streaming=min(limits.step_patches_while_streaming, most),
    )


def _half(count: int, least: int) -> int:
    return min(count, max(count // 2, least))
