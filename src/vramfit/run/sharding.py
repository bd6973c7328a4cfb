"""The options of several GPUs: the strategy, FSDP and ZeRO."""

from vramfit.errors import TrainerRefuses, VramfitError
from vramfit.models.model import is_saved_quantized
from vramfit.options.declared import SHARDS_WEIGHTS, WITHOUT_ENGINE, flag
from vramfit.options.draft import Draft
from vramfit.trainers import trainer_named

_USUAL_NODE_GPUS = 8
_FSDP_OPTIONS = (
    *("sync_each_batch", "fsdp_wrap", "fsdp_reshard"),
    *("fsdp_hybrid", "fsdp_forward_prefetch", "fsdp_shard_quantized"),
)
# DeepSpeed's defaults.
ZERO_SIZES = {
    "zero_bucket_size": 500_000_000,
    "zero_sub_group_size": 1_000_000_000,
    "zero_persistence_threshold": 100_000,
    "zero_prefetch_size": 50_000_000,
    "zero_max_live": 1_000_000_000,
    "zero_reuse_distance": 1_000_000_000,
}


def resolve_sharding(draft: Draft) -> None:
    run = draft.run
    draft.default(gpus_per_node=min(run.gpus, _USUAL_NODE_GPUS))
    if run.strategy == "single" and run.gpus > 1:
        raise VramfitError(f"--strategy single contradicts --gpus {run.gpus}. Use ddp, fsdp2 or zero3.")
    if run.cpu_offload != "none" and run.strategy in (*WITHOUT_ENGINE, "zero0"):
        raise VramfitError(
            f"--cpu-offload {run.cpu_offload} needs an engine that offloads. "
            "Use --strategy fsdp, fsdp2, zero2 or zero3."
        )
    if run.cpu_offload == "all" and run.strategy not in SHARDS_WEIGHTS:
        raise VramfitError(f"{run.strategy} keeps the weights on the GPU. Use --cpu-offload optimizer, or zero3.")
    if run.reduce_dtype and run.strategy in WITHOUT_ENGINE:
        raise VramfitError("--reduce-dtype applies to FSDP and ZeRO. Drop it.")
    if run.strategy not in SHARDS_WEIGHTS:  # every GPU loads and saves the whole model
        run.efficient_loading = run.saving = None


def resolve_fsdp(draft: Draft) -> None:
    run = draft.run
    if not run.strategy.startswith("fsdp"):
        if given := [name for name in _FSDP_OPTIONS if getattr(run, name) is not None]:
            raise VramfitError(f"{flag(given[0])} applies to --strategy fsdp and fsdp2. Drop it.")
        return
    first, trainer = run.strategy == "fsdp", trainer_named(run.trainer)
    if run.cpu_offload == "optimizer":
        raise VramfitError("FSDP offloads weights, gradients and optimizer together. Use --cpu-offload all, or zero3.")
    if run.fsdp_forward_prefetch and not first:
        raise TrainerRefuses("--fsdp-forward-prefetch applies to FSDP1, and accelerate refuses it for FSDP2. Drop it.")
    if run.method == "qlora":
        _resolve_quantized(draft)
    else:
        run.fsdp_shard_quantized = None
    if first and run.method != "full" and not trainer.bare_loop:
        run.fsdp_wrap = "layers"  # Trainer puts peft's fsdp_auto_wrap_policy in place of the one that was asked for
    draft.default(efficient_loading=trainer.fsdp.loads_efficiently(draft.behaviours))
    draft.default(sync_each_batch=False, fsdp_wrap="layers", fsdp_reshard=True)
    draft.default(fsdp_hybrid=False, fsdp_forward_prefetch=False, saving="full" if first else "sharded")


def _resolve_quantized(draft: Draft) -> None:
    run = draft.run
    draft.default(fsdp_shard_quantized=True)
    if run.strategy == "fsdp" and not run.fsdp_shard_quantized:
        raise VramfitError(
            "FSDP1 cannot flatten 4-bit weights that are stored as integers (--fsdp-shard-quantized false). "
            "Set bnb_4bit_quant_storage to the model's dtype."
        )
    # transformers 4 sent each weight back to the host once it was quantized. Axolotl has a loader of its own for that.
    staged = trainer_named(run.trainer).fsdp.stages_quantized(run.versions)
    if not (draft.behaviours.quantized_weights_return_to_host or staged):
        run.efficient_loading = False


def resolve_zero(draft: Draft) -> None:
    run = draft.run
    if not run.strategy.startswith("zero"):
        if given := [name for name, value in vars(run).items() if name.startswith("zero_") and value is not None]:
            raise VramfitError(f"{flag(given[0])} applies to --strategy zero0 to zero3. Drop it.")
        return
    draft.default(zero_overlap=run.strategy == "zero3")
    vars(run).update({name: size for name, size in ZERO_SIZES.items() if name not in draft.given})
    if run.strategy == "zero3":
        draft.default(efficient_loading=True, saving="full")
        # get_init_context leaves out zero.Init wherever there is a quantizer, even one that only dequantizes.
        if run.method == "qlora" or is_saved_quantized(draft.model):
            run.efficient_loading = False
