"""The options that belong to FSDP, and how each trainer and release sets it up."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from vramfit.doubt import Doubt
from vramfit.errors import VramfitError
from vramfit.models.weights.modules import modules_of
from vramfit.options.declared import Run, flag
from vramfit.options.draft import Draft
from vramfit.releases.behaviours import behaviours_of
from vramfit.trainers import trainer_named
from vramfit.units import ITEM_BYTES

if TYPE_CHECKING:
    from vramfit.run.job import Job

_OWN = (
    *("sync_each_batch", "fsdp_wrap", "fsdp_reshard"),
    *("fsdp_hybrid", "fsdp_forward_prefetch", "fsdp_shard_quantized"),
)


@dataclass(frozen=True)
class Setup:
    """What the code that wraps the model decides, and no option does."""

    # Which shards are fp32 under mixed precision.
    widens: Literal["all", "trained", "none"]
    widens_before_sharding: bool
    # The embedding is one unit, and the final norm and head another. Otherwise they are all in the root unit.
    splits_root: bool
    wraps_reference_by_layer: bool
    # accelerate shards the reference model as it does the policy.
    prepares_reference: bool
    # The whole model is on the card before it is sharded. Otherwise it waits in host RAM.
    loads_on_card: bool
    # Every process of a node holds the model in host RAM, and not only the first.
    loads_in_every_process: bool


def setup_of(run: Run) -> Setup:
    """After accelerate's prepare_model and fsdp2_prepare_model, Axolotl's copy of the latter, and TRL's prepare_fsdp.

    A loop of your own is taken to build the model on the card and to call fully_shard on each layer and the root.
    """
    second, behaviours = run.strategy == "fsdp2", behaviours_of(run.versions)
    habits = trainer_named(run.trainer).fsdp
    by_accelerate = second and not habits.shards_by_itself
    widens: Literal["all", "trained", "none"] = "trained"
    if second and not habits.widens_shards:
        widens = "none"
    elif by_accelerate and behaviours.fsdp2_upcasts_frozen_weights:
        widens = "all"
    prepares_reference = (
        by_accelerate and behaviours.trl_has_accelerate_shard_reference and not behaviours.fsdp2_upcasts_frozen_weights
    )
    return Setup(
        widens=widens,
        widens_before_sharding=by_accelerate and behaviours.fsdp2_upcasts_before_sharding,
        splits_root=by_accelerate and behaviours.fsdp2_splits_root,
        wraps_reference_by_layer=not second or habits.wraps_reference_by_layer or prepares_reference,
        prepares_reference=prepares_reference,
        loads_on_card=not run.efficient_loading and (run.method == "qlora" or habits.places_model),
        loads_in_every_process=not run.efficient_loading or behaviours.placeholders_take_memory,
    )


def resolve_fsdp(draft: Draft) -> None:
    run = draft.run
    if not run["strategy"].startswith("fsdp"):
        if given := [name for name in _OWN if run[name] is not None]:
            raise VramfitError(f"{flag(given[0])} applies to --strategy fsdp and fsdp2. Drop it.")
        return
    first, trainer = run["strategy"] == "fsdp", trainer_named(run["trainer"])
    if run["cpu_offload"] == "optimizer":
        raise VramfitError("FSDP offloads weights, gradients and optimizer together. Use --cpu-offload all, or zero3.")
    if run["fsdp_forward_prefetch"] and not first:
        raise VramfitError("--fsdp-forward-prefetch applies to FSDP1, and accelerate refuses it for FSDP2. Drop it.")
    if run["method"] == "qlora":
        _resolve_quantized(draft)
    else:
        run["fsdp_shard_quantized"] = None
    if first and run["method"] != "full" and not trainer.bare_loop:
        run["fsdp_wrap"] = "layers"  # Trainer puts peft's fsdp_auto_wrap_policy in place of the one that was asked for
    draft.default(efficient_loading=trainer.fsdp.loads_efficiently(draft.behaviours))
    draft.default(sync_each_batch=False, fsdp_wrap="layers", fsdp_reshard=True)
    draft.default(fsdp_hybrid=False, fsdp_forward_prefetch=False, saving="full" if first else "sharded")


def _resolve_quantized(draft: Draft) -> None:
    run = draft.run
    draft.default(fsdp_shard_quantized=True)
    if run["strategy"] == "fsdp" and not run["fsdp_shard_quantized"]:
        raise VramfitError(
            "FSDP1 cannot flatten 4-bit weights that are stored as integers (--fsdp-shard-quantized false). "
            "Set bnb_4bit_quant_storage to the model's dtype."
        )
    # transformers 4 sent each weight back to the host once it was quantized. Axolotl has a loader of its own for that.
    staged = trainer_named(run["trainer"]).fsdp.stages_quantized(run["versions"])
    if not (draft.behaviours.quantized_weights_return_to_host or staged):
        run["efficient_loading"] = False


def fsdp_doubts(job: "Job") -> Iterator[Doubt]:
    """A public run (hiyouga/LlamaFactory#4710) failed on resuming although every tensor that is known of fits.

    So such a run is judged by a bound: the whole checkpoint, which is fp32 weights and two moments.
    """
    run, spec, capacity = job.run, job.model.spec, job.capacity.free_bytes
    if not (run.strategy == "fsdp" and run.resume and run.saving == "full" and run.method == "full" and spec):
        return
    parameters = sum(module.parameters * count for module, count in modules_of(spec).counted())
    if capacity is not None and 3 * ITEM_BYTES["fp32"] * parameters > capacity:
        yield Doubt(
            "resume",
            "FSDP1 resumes from a full state dict by passing all of it through each GPU. It is larger than the card, "
            "and such runs have run out of memory there for a reason that is not modelled.",
        )
