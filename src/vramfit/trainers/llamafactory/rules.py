"""What LLaMA-Factory does to a run."""

from vramfit.data.lengths import Preparation
from vramfit.errors import TrainerRefuses, VramfitError
from vramfit.models.model import Model
from vramfit.options.draft import Draft
from vramfit.options.workload import Workload
from vramfit.releases import liger
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.checkpoint import checkpoint_dtype
from vramfit.trainers.record import FsdpRules, Reference, Trainer


def _compute_dtype(model: Model, autocast: str | None, capability: tuple[int, int]) -> str:
    """get_train_args, and without mixed precision infer_optim_dtype."""
    if autocast and autocast != "none":
        return autocast
    return "bf16" if capability >= (8, 0) and checkpoint_dtype(model) in ("bf16", None) else "fp16"


def _loaded_dtype(model: Model, behaviours: Behaviours, compute_dtype: str) -> str:
    """From 0.9.4, load_model passes torch_dtype="auto". A checkpoint that names no type is counted at the widest."""
    return (checkpoint_dtype(model) or "fp32") if behaviours.llamafactory_loads_as_saved else compute_dtype


def _set_precision(draft: Draft) -> None:
    """init_adapter upcasts what is trained. A 16-bit type that is given for it stands for pure_bf16."""
    run, model = draft.run, draft.model
    compute_dtype = _compute_dtype(model, run.autocast, draft.capacity.capability)
    loaded = _loaded_dtype(model, draft.behaviours, compute_dtype)
    upcasts = run.strategy != "zero3" or run.method == "qlora"
    if run.strategy == "zero3" and run.autocast != "none":  # zero.Init builds the model in DeepSpeed's type
        loaded = compute_dtype
    if "dtype" not in draft.given:
        run.dtype = "fp32" if run.method == "full" and upcasts else loaded
        if run.method != "full" and loaded == "fp32" and not checkpoint_dtype(model):
            draft.notes.append(
                f"LLaMA-Factory loads weights in the type they were saved in. {model.name} names none, so fp32 is "
                "counted. If it is a 16-bit checkpoint, add --dtype bf16 or --dtype fp16."
            )
    elif run.dtype not in ("fp32", loaded) and checkpoint_dtype(model) and draft.behaviours.llamafactory_loads_as_saved:
        draft.notes.append(f"LLaMA-Factory loads {model.name} in {loaded}, not {run.dtype}, so that is counted.")
        run.dtype = loaded
    if run.compute_dtype and "compute_dtype" not in draft.given:
        run.compute_dtype = compute_dtype
    if run.method != "full" and upcasts:
        draft.default(adapter_dtype="fp32")
    if run.modules_to_save:
        stays = run.saved_modules_dtype in ("bf16", "fp16") or not (upcasts or run.saved_modules_dtype)
        run.saved_modules_dtype = run.dtype if stays else "fp32"


def _set_defaults(draft: Draft) -> None:
    run, spec = draft.run, draft.model.spec
    _set_precision(draft)
    if run.checkpointing in (None, True):
        run.checkpointing = "reentrant"
    if run.method == "qlora":
        draft.default(kbit_prep="none")
    if run.packing:  # every row is filled up; only neat_packing masks the filling
        draft.default(padded=False)
    if draft.model.family == "gemma2":  # configure_attn_implementation, unless flash-attn is installed
        draft.default(attention="eager")
    if draft.behaviours.llamafactory_expands_segments:
        by_torchrun = run.gpus > 1 or run.strategy.startswith("zero")
        draft.default(expandable_segments=by_torchrun and run.platform == "linux")
    elif run.task == "sft" and not draft.behaviours.trainer_disables_cache:  # before configure_kv_cache
        draft.default(use_cache=spec.use_cache if spec else True)


def _finish(draft: Draft) -> None:
    run, family = draft.run, draft.model.family
    if run.dora and run.method == "qlora" and draft.behaviours.llamafactory_refuses_quantized_dora:
        raise TrainerRefuses(f"LLaMA-Factory {run.versions.trainer} refuses --dora on quantized weights. Drop one.")
    has_fp32_weights = run.upcast_norms or (run.saved_modules_dtype == "fp32" and run.modules_to_save)
    if has_fp32_weights and run.autocast == "none" and run.dtype != "fp32" and not run.strategy.startswith("zero"):
        raise VramfitError("LLaMA-Factory mixes fp32 and 16-bit weights here, which fails without --autocast. Set it.")
    if run.liger and not liger.is_applied_by_llamafactory(family, run.versions):
        run.liger = False
        run.loss = "full" if run.loss == "liger" else run.loss
        draft.notes.append(
            f"LLaMA-Factory {run.versions.trainer} has no Liger kernels for {family} models, and only logs "
            "a warning. The model's own are counted."
        )


def _reference_dtype(job: Workload) -> str:
    """create_ref_model loads it as for inference, so it is never upcast."""
    if job.run.method != "full" or job.run.dtype != "fp32":
        return job.run.dtype
    compute_dtype = _compute_dtype(job.model, job.run.autocast, job.capacity.capability)
    return _loaded_dtype(job.model, job.behaviours, compute_dtype)


def _preparation(job: Workload) -> Preparation:
    from vramfit.trainers.llamafactory.data import preparation  # late, as it brings the readers with it

    return preparation(job)


TRAINER = Trainer(
    name="llamafactory",
    title="LLaMA-Factory",
    objectives=("sft", "dpo", "kto", "orpo", "reward"),
    optimizations=("checkpointing",),
    checkpoints_force_gradients=True,  # get_custom_gradient_checkpointing_func
    turns_cache_off=lambda behaviours: True,
    softmaxes_all_logits=True,
    reward_head="lm",
    masks_packed_rows=True,
    preparation=_preparation,
    # from_pretrained loads efficiently only if ACCELERATE_USE_FSDP is set, which TrainingArguments once did.
    fsdp=FsdpRules(
        places_model=True,
        wraps_reference_by_layer=True,
        loads_efficiently=lambda behaviours: behaviours.arguments_announce_fsdp,
    ),
    set_defaults=_set_defaults,
    finish=_finish,
    pads_to_multiple=lambda job: 8,
    loads_with_device_map=True,
    reference=lambda job: Reference(frozen_dtype=_reference_dtype(job)),
    takes_target_parameters=False,
)
