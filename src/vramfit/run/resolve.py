"""From the options that a user gave to a whole `Run`: defaults, and options that contradict each other."""

from collections.abc import Iterator, Mapping
from typing import Any

from vramfit.errors import VramfitError, either
from vramfit.gpus.capacity import Capacity
from vramfit.models.model import Model
from vramfit.models.weights.modules import Module, modules_of
from vramfit.options.declared import (
    RUN_OPTIONS,
    SHARDS_WEIGHTS,
    TRAINER_NAMES,
    Run,
    fixed_defaults,
    parse_options,
)
from vramfit.options.draft import Draft
from vramfit.options.formats import FORMATS
from vramfit.options.objectives import OBJECTIVES
from vramfit.options.quantization import over_checkpoint, resolve_quantization
from vramfit.options.targets import SWITCHES, modules_for, require_module, resolve_targets
from vramfit.releases.behaviours import Behaviours
from vramfit.releases.versions import versions_for
from vramfit.run.architecture import fit_to_architecture
from vramfit.run.collation import resolve_collation
from vramfit.run.fsdp import resolve_fsdp
from vramfit.run.images import resolve_images
from vramfit.run.job import Job, leaves_cache_on
from vramfit.run.refusals import require_a_start
from vramfit.run.sampling import resolve_lengths, resolve_sampling
from vramfit.run.savers import resolve_kernels
from vramfit.run.zero import resolve_zero
from vramfit.trainers import trainer_named
from vramfit.trainers.record import Trainer

_USUAL_NODE_GPUS = 8
_TEXT_HEADS = ("lm", "mlm", "classification")
_DEFAULTS = fixed_defaults(RUN_OPTIONS)


def applies(name: str, method: str) -> bool:
    methods = RUN_OPTIONS[name].methods
    return not methods or method in methods


def layered(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Parsed options over weaker ones, less the weaker ones that they make meaningless."""
    method = given.get("method", defaults.get("method", _DEFAULTS["method"]))
    if "method" not in given:  # asking for a rank asks for a method that has one
        needs = [RUN_OPTIONS[name].methods for name in given if not applies(name, method)]
        if needs and "method" in defaults:
            method = min(needs, key=len)[-1]
            given = {**given, "method": method}
    dropped = {name for name in defaults if not applies(name, method)}
    if "lora_targets" in given:
        dropped.update(SWITCHES)
    if any(name in given for name in SWITCHES):
        dropped.add("lora_targets")
    if "quant" in given and not FORMATS[given["quant"]].has_blocks:
        dropped.update(("double_quant", "compute_dtype"))
    if given.get("head", "classification") != "classification":
        dropped.add("num_labels")
    if "completion_len" in given and "sequence_len" not in given:
        dropped.add("sequence_len")
    if "gpu" in given:
        dropped.add("test_set_gpu_mem_capacity")
    return {name: value for name, value in defaults.items() if name not in dropped} | dict(given)


def with_model_defaults(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        defaults = parse_options(model.defaults)
    except VramfitError as error:
        raise VramfitError(f"In the run options that {model.name}'s file carries: {error}") from None
    return layered(defaults, over_checkpoint(model, defaults, given))


def resolve(model: Model, given: Mapping[str, Any], capacity: Capacity) -> Job:
    """`given` holds parsed options, the model's own defaults included."""
    run: dict[str, Any] = dict.fromkeys(RUN_OPTIONS) | _DEFAULTS | dict(given)
    for name in given:
        if not applies(name, run["method"]):
            option = RUN_OPTIONS[name]
            raise VramfitError(
                f"{option.flag} does not apply to --method {run['method']}. "
                f"Drop it, or use --method {' or '.join(option.methods)}."
            )
    _default(run, trainer=OBJECTIVES[run["task"]].usual_trainer)
    trainer = trainer_named(run["trainer"])
    _refuse_what_it_lacks(trainer, run)
    run["versions"] = versions_for(run["versions"], run["trainer"])
    model = trainer.checkpoint_for(model.stands_for or model, run)
    draft = Draft(run, frozenset(given), model, capacity)
    behaviours = draft.behaviours
    run["gpu"] = capacity.card
    resolve_lengths(draft)
    _default(run, sequence_len=min(1024, model.spec.max_length) if model.spec else 1024)
    _resolve_sharding(draft)
    if run["effective_batch"] and "grad_accum" not in given:
        run["grad_accum"] = -(-run["effective_batch"] // (run["batch_size"] * run["gpus"]))
    _default(run, platform=capacity.platform or "linux")
    _resolve_head(run, model)
    _resolve_precision(run, capacity)
    if run["method"] == "qlora":
        resolve_quantization(draft)
    resolve_images(draft)
    trainer.set_defaults(draft)
    resolve_sampling(draft)
    resolve_fsdp(draft)
    resolve_zero(draft)
    _default(run, expandable_segments=False, async_load=True, padding_free=False)
    _default(run, kbit_prep="all" if run["method"] == "qlora" else None)
    if run["method"] != "full":
        settled = {name: run[name] for name in ("versions", "trainer", "images")}
        run |= resolve_targets(model.spec, {**given, **settled}, bare_weights=trainer.adapts_bare_weights)
        _resolve_adapters(run, model, behaviours)
    if run["images"]:
        _default(run, train_vision=run["method"] == "full")
    _resolve_loop(run, behaviours)
    resolve_kernels(draft, trainer)
    resolve_collation(draft)
    _resolve_attention(run, model, behaviours)
    _resolve_cache(draft, trainer)
    _resolve_task(run)
    _resolve_engine(run, model)
    trainer.finish(draft)
    job = Job(model, Run(**run), capacity, notes=tuple(draft.notes))
    require_a_start(job)
    return job


def _default(run: dict[str, Any], **defaults: object) -> None:
    run.update({name: value for name, value in defaults.items() if run[name] is None})


def _refuse_what_it_lacks(trainer: Trainer, run: dict[str, Any]) -> None:
    def others() -> Iterator[Trainer]:
        return map(trainer_named, TRAINER_NAMES)

    if run["task"] not in trainer.objectives:
        able = either(each.name for each in others() if run["task"] in each.objectives)
        raise VramfitError(f"{trainer.title} cannot run --task {run['task']}. Use --trainer {able}.")
    for name in ("upcast_embeddings", "upcast_linears", "quantize_experts"):
        if run[name] is not None and name not in trainer.own_options:
            owner = either(each.name for each in others() if name in each.own_options)
            raise VramfitError(f"{RUN_OPTIONS[name].flag} applies to --trainer {owner}. Drop it.")


def _resolve_head(run: dict[str, Any], model: Model) -> None:
    if model.spec:
        architecture = model.spec.architecture
        fit_to_architecture(run, model.spec)
    elif model.config and model.config.get("is_encoder_decoder"):
        architecture = "encoder_decoder"
    else:  # only the tracer knows
        architecture = "encoder" if run["head"] in ("mlm", "classification") else "decoder"
    heads = ("mlm", "classification") if architecture == "encoder" else ("lm",)
    if OBJECTIVES[run["task"]].scores and not trainer_named(run["trainer"]).scores_whole_logits:
        heads = ("score",)
    if model.saved_as and run["head"] is None and not OBJECTIVES[run["task"]].scores:
        raise VramfitError(
            f"{model.name} is {model.saved_as}, and vramfit does not size that. If you train it with a language or "
            f"classification head in its place, say so with --head {either(heads if model.spec else _TEXT_HEADS)}."
        )
    _default(run, head=heads[0])
    if run["head"] not in heads:
        raise VramfitError(f"--head {run['head']} does not apply to {model.name}. Use {' or '.join(heads)}.")
    if run["head"] == "classification":
        _default(run, num_labels=2)
    elif run["num_labels"]:
        raise VramfitError("--num-labels applies to --head classification. Drop it, or add that.")
    # Left as None, the target is as long as the input, at every length of a sweep.
    if run["target_len"] and architecture != "encoder_decoder":
        raise VramfitError(f"--target-len applies to an encoder-decoder, and {model.name} is not one. Drop it.")
    supervised = OBJECTIVES[run["task"]].supervised
    if architecture != "decoder" and not (supervised and run["loss"] in (None, "full")):
        given = f"--loss {run['loss']}" if supervised else f"--task {run['task']}"
        raise VramfitError(f"{given} is modelled for causal language models, and {model.name} is not one. Drop it.")
    if architecture != "decoder":
        _default(run, loss="full")


def _resolve_precision(run: dict[str, Any], capacity: Capacity) -> None:
    half = capacity.half_dtype
    _default(run, autocast="none" if run["dtype"] == "fp32" else half)
    # DeepSpeed keeps fp32 master weights and a scaler of its own.
    scales_gradients = run["method"] == "full" and run["autocast"] == "fp16" and not run["strategy"].startswith("zero")
    _default(run, dtype="fp32" if scales_gradients else half)


def _resolve_adapters(run: dict[str, Any], model: Model, behaviours: Behaviours) -> None:
    _default(run, lora_r=16, lora_dropout=0.0, dora=False, modules_to_save=())
    quantized = run["method"] == "qlora"
    _default(run, adapter_dtype="fp32" if behaviours.adapters_are_upcast or quantized else run["dtype"])
    if model.spec is None:
        return

    def is_savable(module: Module) -> bool:
        return not quantized or module.kind != "linear" or module.group == "head"

    savable = [module for module, _ in modules_of(model.spec).counted() if is_savable(module)]
    for name in run["modules_to_save"]:
        require_module("modules_to_save", name, model.spec, savable)
        if packed := next((m for m in modules_for(model.spec, run) if not is_savable(m) and m.matches(name)), None):
            raise VramfitError(
                f"--modules-to-save {name} reaches {packed.path}, which is quantized and so cannot be trained. "
                "Drop it, or use --method lora."
            )


def _resolve_loop(run: dict[str, Any], behaviours: Behaviours) -> None:
    if run["checkpointing"] in (None, True):
        run["checkpointing"] = "nonreentrant" if behaviours.checkpointing_is_nonreentrant else "reentrant"
    fused = behaviours.trainer_prefers_fused_adamw and behaviours.fused_adamw_is_stable
    _default(run, optimizer="adamw_torch_fused" if fused else "adamw_torch")
    if run["optimizer"] == "adamw_torch":
        _default(run, optimizer_foreach=True)
    else:
        run["optimizer_foreach"] = None
    _default(run, keep_logits=False)
    _default(run, loss="liger" if run["liger"] and "liger" in OBJECTIVES[run["task"]].losses else "full")
    _default(run, liger=run["loss"] == "liger")
    if run["loss"] != "full" and "lm_head" in (run["lora_targets"] or ()):
        raise VramfitError(
            f"The {run['loss']} loss reads the head's weight directly, so lm_head cannot be a LoRA target. "
            "Use --modules-to-save lm_head, or --loss full."
        )


def _resolve_attention(run: dict[str, Any], model: Model, behaviours: Behaviours) -> None:
    spec = model.spec
    has_sdpa = (
        not spec or spec.supports_sdpa or (spec.attention_softcap and behaviours.soft_capped_attention_takes_sdpa)
    )
    _default(run, attention="sdpa" if has_sdpa else "eager")


def _resolve_cache(draft: Draft, trainer: Trainer) -> None:
    run, behaviours = draft.run, draft.behaviours
    if run["checkpointing"]:  # transformers turns the cache off
        run["use_cache"] = False
    elif trainer.bare_loop and behaviours.bare_calls_get_a_mask and not run["padded"]:
        _default(run, use_cache=False)  # a loop may do either, and here the worse is the mask that no cache brings
    _default(run, use_cache=leaves_cache_on(draft.model, trainer, draft.objective, behaviours))


def _resolve_task(run: dict[str, Any]) -> None:
    if run["eval_samples"] and not run["eval_batch_size"]:
        raise VramfitError("--eval-samples needs --eval-batch-size, which turns evaluation on.")
    objective = OBJECTIVES[run["task"]]
    if run["loss"] not in objective.losses:
        raise VramfitError(
            f"--loss {run['loss']} is not modelled for --task {objective.name}. Use --loss {either(objective.losses)}."
        )
    if objective.generates and not run["kl"]:
        run["dpo_reference"] = None
        return
    if not objective.has_reference:
        if run["dpo_reference"]:
            raise VramfitError("--dpo-reference applies to a task with a reference. Drop it, or add --task dpo.")
        return
    _default(run, dpo_reference="model" if run["method"] == "full" else "adapters")
    if run["dpo_reference"] == "adapters" and run["method"] == "full":
        raise VramfitError("--method full has no adapters to turn off. Use --dpo-reference model or precomputed.")


def _resolve_sharding(draft: Draft) -> None:
    run = draft.run
    _default(run, gpus_per_node=min(run["gpus"], _USUAL_NODE_GPUS))
    _default(run, strategy="single" if run["gpus"] == 1 else "ddp")
    if run["strategy"] == "single" and run["gpus"] > 1:
        raise VramfitError(f"--strategy single contradicts --gpus {run['gpus']}. Use ddp, fsdp2 or zero3.")
    if run["cpu_offload"] != "none" and run["strategy"] in ("single", "ddp", "zero0"):
        raise VramfitError(
            f"--cpu-offload {run['cpu_offload']} needs an engine that offloads. "
            "Use --strategy fsdp, fsdp2, zero2 or zero3."
        )
    if run["cpu_offload"] == "all" and run["strategy"] not in SHARDS_WEIGHTS:
        raise VramfitError(f"{run['strategy']} keeps the weights on the GPU. Use --cpu-offload optimizer, or zero3.")
    if run["reduce_dtype"] and run["strategy"] in ("single", "ddp"):
        raise VramfitError("--reduce-dtype applies to FSDP and ZeRO. Drop it.")
    if run["strategy"] not in SHARDS_WEIGHTS:  # every GPU loads and saves the whole model
        run["efficient_loading"] = run["saving"] = None


def _resolve_engine(run: dict[str, Any], model: Model) -> None:
    if run["engine"] == "auto":
        run["engine"] = "model" if model.spec else "trace"
    if run["engine"] == "model" and model.spec is None:
        raise VramfitError(f"{model.unmodelled} Use --engine trace.")
