"""A run's LoRA options in peft's terms."""

from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import peft
import torch

from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.models.media import TOWER_PATH
from vramfit.options.declared import Run, flag
from vramfit.options.targets import ALL_LINEAR, SWITCHES, excluded_paths
from vramfit.run.job import Job
from vramfit.trace.anatomy import is_linear, paths_by_group, short_name
from vramfit.trace.fake.storage import DTYPES
from vramfit.trace.recipe import is_encoder_decoder
from vramfit.trainers.record import Cast, Parameter

_CONVERSION = "peft.utils.transformers_weight_conversion"
_ROUTER = "gate"
# Their kernels read out_proj's weight directly, so _check_lora_target_modules_mamba refuses it.
_MAMBAS = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


def _former_names(model: Any) -> list[str]:
    """What the experts' projections and the router were called as linear layers. peft still takes those names."""
    if not find_spec(_CONVERSION):
        return []
    tables = vars(import_module(_CONVERSION))
    pattern = tables.get("_MODEL_TO_CONVERSION_PATTERN", {}).get(model.config.model_type)
    return list(tables.get("_MOE_TARGET_MODULE_MAPPING", {}).get(pattern, ()))


def _switched_on(model: Any, job: Job) -> list[str]:
    groups = paths_by_group(model)
    groups["mlp"] += [name for name in _former_names(model) if name != _ROUTER]
    paths = [path for name, group in SWITCHES.items() if getattr(job.run, name) for path in groups[group]]
    if model.config.model_type in _MAMBAS:
        paths = [path for path in paths if not path.endswith(".out_proj")]
    if not paths:
        raise VramfitError(f"{job.model.name} has no layer that the LoRA switches select. Use --lora-targets.")
    return paths


def _all_linear(model: Any, run: Run) -> list[str]:
    """_maybe_include_all_linear_layers, and _resolve_string_target_modules for experts."""
    head = getattr(model, "classifier", None) if run.head == "classification" else model.get_output_embeddings()
    heads = set(head.modules()) if head is not None else set()
    paths = [path for path, module in model.named_modules() if is_linear(module) and module not in heads]
    return paths + _former_names(model)


def _targets(model: Any, job: Job) -> list[str]:
    if job.run.lora_targets is None:
        return _switched_on(model, job)
    targets = []
    for name in job.run.lora_targets:
        if name.lower().replace("_", "-") == ALL_LINEAR:
            targets += _all_linear(model, job.run)
        elif name.rpartition(".")[2] in _former_names(model):
            targets.append(name)
        else:
            targets.append(_require_module(model, job, "lora_targets", name))
    return targets


def _is_among(name: str, paths: Iterable[str]) -> bool:
    ending = f".{name}"
    return any(path == name or path.endswith(ending) for path in paths)


def _require_module(model: Any, job: Job, option: str, name: str) -> str:
    """peft passes over a name that matches nothing, as long as another does."""
    paths = [path for path, _ in (*model.named_modules(), *model.named_parameters())]
    if not _is_among(name, paths):
        holders = (path for path, module in model.named_modules() if hasattr(module, "weight"))
        known = list(dict.fromkeys(path.rpartition(".")[2] for path in holders))
        raise VramfitError(
            f"{flag(option)}: {job.model.name} has no module {quoted(name)}. "
            f"It has {', '.join(known)}.{did_you_mean(name, known)}"
        )
    return name


def _task_type(model: Any, run: Run) -> str | None:
    if run.head == "classification":
        return "SEQ_CLS"  # which trains a copy of the classifier
    if run.head == "mlm" or not hasattr(model, "prepare_inputs_for_generation"):
        return None
    return "SEQ_2_SEQ_LM" if is_encoder_decoder(model.config) else "CAUSAL_LM"


def lora_config(model: Any, job: Job) -> Any:
    run = job.run
    saved = [_require_module(model, job, "modules_to_save", name) for name in run.modules_to_save or ()]
    targets = _targets(model, job)
    # peft finds a bare weight, such as a bank of experts, only by a former name or through target_parameters.
    weights = [path for path, weight in model.named_parameters() if weight.dim() > 1]
    former = _former_names(model)
    linears = dict(model.named_modules())
    bare = [
        name
        for name in targets
        if name.rpartition(".")[2] not in former and _is_among(name, weights) and not _is_among(name, linears)
    ]
    spared = excluded_paths(job.model.spec, run.lora_targets, run.lora_attn) if job.model.spec else []
    spared += [path for path, module in model.named_modules() if "ClippableLinear" in type(module).__name__]
    if run.train_vision is False:
        spared += [path for path, _ in model.named_modules() if TOWER_PATH.search(path)]
    return peft.LoraConfig(
        **({"exclude_modules": spared} if spared else {}),
        **({"target_parameters": bare} if bare else {}),
        task_type=_task_type(model, run),
        r=run.lora_r,
        target_modules=[name for name in targets if name not in bare],
        lora_dropout=run.lora_dropout,
        use_dora=run.dora,
        modules_to_save=saved or None,
    )


def cast_adapters(model: Any, job: Job) -> None:
    """TRL's trainers narrow every trainable weight of a quantized model, except DoRA's magnitudes."""
    run = job.run
    by_trl = job.trainer.undoes_kbit_upcast and run.method == "qlora" and run.adapter_dtype == "bf16"
    for name, weight in model.named_parameters():
        if weight.requires_grad and ("lora_magnitude_vector" not in name if by_trl else "lora_" in name):
            weight.data = weight.data.to(DTYPES[run.adapter_dtype or run.dtype])


def _described(model: Any, path: str, weight: Any) -> Parameter:
    holder, trained = model.get_submodule(path.rpartition(".")[0]), weight.requires_grad
    name = short_name(path.partition(".lora_")[0] if ".lora_" in path else path.rpartition(".")[0]).rpartition(".")[2]
    if ".lora_" in path:
        return Parameter(name, "magnitude" if "lora_magnitude_vector" in path else "adapter", trained)
    if "norm" in type(holder).__name__.lower():
        return Parameter(name, "norm", trained)
    if isinstance(holder, torch.nn.Embedding):
        return Parameter(name, "embedding", trained)
    head = model.get_output_embeddings()
    return Parameter(name, "head" if head is not None and holder in set(head.modules()) else "other", trained)


def apply_casts(model: Any, casts: Iterable[Cast]) -> None:
    for cast in casts:
        for path, weight in model.named_parameters():
            if weight.is_floating_point() and cast.selects(_described(model, path, weight)):
                weight.data = weight.data.to(DTYPES[cast.dtype])
