"""How far a run can grow, and the least hardware that takes it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from vramfit.estimator import fits
from vramfit.gpus.cards import all_cards
from vramfit.memory.timeline import Point
from vramfit.options.declared import FLASH
from vramfit.result import Estimate
from vramfit.search.fixes.advice import Change, Vary
from vramfit.search.recipe import Recipe
from vramfit.trial import usable_bytes

MOST_BATCH = 4096
_GPU_COUNTS = (2, 4, 8, 16, 32, 64)
_FIRST_STRIDE = 8  # fragmentation often costs one part in this many


def last_that_fits(steps: Sequence[int], within: Callable[[int], bool], survives: Callable[[int], bool]) -> int:
    """A step that survives where the next one does not. The first step must survive.

    `within` looks at the peak alone, which is cheap and grows with the steps. `survives` takes a replay, and
    fragmentation makes it erratic, so it is asked from the top down.
    """
    high = bisect_left(steps, True, lo=1, key=lambda step: not within(step))
    low, stride = high - 1, max(1, high // _FIRST_STRIDE)
    while low > 0 and not survives(steps[low]):
        high, low, stride = low, max(0, low - stride), 2 * stride
    return steps[bisect_left(steps, True, low + 1, high, key=lambda step: not survives(step)) - 1]


def _fits(vary: Vary, change: Change) -> bool:
    variant = vary(change)
    return variant is not None and fits(variant.job)


def growth(estimate: Estimate, vary: Vary) -> tuple[int, int]:
    """For a run that fits: the longest length at its batch, and the largest batch at its length."""
    job = estimate.workings.job
    assert job.model.spec
    # One padding bounds the search well enough: what survives is asked of both.
    recipe, point = Recipe(replace(job, run=estimate.run), 0), job.point._replace(length=job.run.sequence_len)

    def most(option: str, least: int, limit: int, at: Callable[[int], Point]) -> int:
        steps = range(least, max(least, limit) + 1)
        return last_that_fits(steps, lambda n: recipe.within_limit(at(n)), lambda n: _fits(vary, {option: n}))

    return (
        most("sequence_len", point.length, job.model.spec.max_length, lambda n: point._replace(length=n)),
        most("batch_size", point.batch, MOST_BATCH, lambda n: point._replace(batch=n)),
    )


def fewest_gpus(estimate: Estimate, vary: Vary) -> int | None:
    """The least power of two of GPUs on which a sharded run fits."""
    if estimate.run.strategy in ("single", "ddp"):
        return None
    index = bisect_left(_GPU_COUNTS, True, key=lambda gpus: _fits(vary, {"gpus": gpus}))
    return _GPU_COUNTS[index] if index < len(_GPU_COUNTS) else None


def smallest_card(estimate: Estimate, vary: Vary) -> str | None:
    run = estimate.run
    modern = "bf16" in (run.dtype, run.autocast, run.compute_dtype) or run.attention in FLASH
    least = max(estimate.peak_bytes, usable_bytes(estimate.workings.job) + 1) / (1 - run.headroom)
    runtime = estimate.workings.job.capacity.architecture.runtime  # another maker's card is another installation
    kin = [card for card in all_cards() if card.architecture.runtime == runtime and not card.note]
    for card in sorted(kin, key=lambda card: card.free_bytes):
        usable = card.free_bytes >= least and (card.capability >= (8, 0) or not modern)
        usable &= card.is_observed and not card.unified
        if usable and _fits(vary, {"gpu": card.name}):
            return card.name
    return None
