"""How each trainer and release sets FSDP up."""

from dataclasses import dataclass
from typing import Literal

from vramfit.options.declared import Run
from vramfit.releases.behaviours import behaviours_of
from vramfit.trainers import trainer_named


@dataclass(frozen=True)
class Setup:
    """The details of FSDP that the trainer's code fixes, and that no option sets."""

    # Which shards are fp32 under mixed precision.
    upcasts: Literal["all", "trained", "none"]
    upcasts_before_sharding: bool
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
    rules = trainer_named(run.trainer).fsdp
    by_accelerate = second and not rules.shards_by_itself
    upcasts: Literal["all", "trained", "none"] = "trained"
    if second and not rules.upcasts_shards:
        upcasts = "none"
    elif by_accelerate and behaviours.fsdp2_upcasts_frozen_weights:
        upcasts = "all"
    prepares_reference = (
        by_accelerate and behaviours.trl_has_accelerate_shard_reference and not behaviours.fsdp2_upcasts_frozen_weights
    )
    return Setup(
        upcasts=upcasts,
        upcasts_before_sharding=by_accelerate and behaviours.fsdp2_upcasts_before_sharding,
        splits_root=by_accelerate and behaviours.fsdp2_splits_root,
        wraps_reference_by_layer=not second or rules.wraps_reference_by_layer or prepares_reference,
        prepares_reference=prepares_reference,
        loads_on_card=not run.efficient_loading and (run.method == "qlora" or rules.places_model),
        loads_in_every_process=not run.efficient_loading or behaviours.placeholders_take_memory,
    )
