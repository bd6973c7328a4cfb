"""The options that belong to DeepSpeed's ZeRO, and what its releases do differently."""

from typing import NamedTuple

from vramfit.errors import VramfitError
from vramfit.models.model import is_saved_quantized
from vramfit.options.declared import Run, flag
from vramfit.options.draft import Draft
from vramfit.releases.behaviours import is_within

# DeepSpeed's defaults.
ZERO_SIZES = {
    "zero_bucket_size": 500_000_000,
    "zero_sub_group_size": 1_000_000_000,
    "zero_persistence_threshold": 100_000,
    "zero_prefetch_size": 50_000_000,
    "zero_max_live": 1_000_000_000,
    "zero_reuse_distance": 1_000_000_000,
}


class Habits(NamedTuple):
    """Where a change came between two releases that were read, the costlier way is taken in between."""

    makes_buckets_before_backward: bool  # rather than for the first gradient
    clones_shard_on_card: bool  # before it becomes the master shard, even one that is offloaded
    accumulates_shard_in_fp32: bool  # stages 1 and 2 heed grad_accum_dtype as they reduce
    shards_bf16_at_stage_0: bool  # with BF16_Optimizer


def habits_of(run: Run) -> Habits:
    version = run.versions.deepspeed
    return Habits(
        makes_buckets_before_backward=is_within(version, "0", "0.17.5"),
        clones_shard_on_card=not is_within(version, "0", "0.18.1"),
        accumulates_shard_in_fp32=not is_within(version, "0", "0.20"),
        shards_bf16_at_stage_0=is_within(version, "0", "0.18"),
    )


def resolve_zero(draft: Draft) -> None:
    run = draft.run
    if not run["strategy"].startswith("zero"):
        if given := [name for name in run if name.startswith("zero_") and run[name] is not None]:
            raise VramfitError(f"{flag(given[0])} applies to --strategy zero0 to zero3. Drop it.")
        return
    draft.default(**ZERO_SIZES, zero_overlap=run["strategy"] == "zero3")
    if run["strategy"] == "zero3":
        draft.default(efficient_loading=True, saving="full")
        # get_init_context leaves out zero.Init wherever there is a quantizer, even one that only dequantizes.
        if run["method"] == "qlora" or is_saved_quantized(draft.model):
            run["efficient_loading"] = False
