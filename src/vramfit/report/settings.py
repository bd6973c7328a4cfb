"""The settings that a verdict holds for, in the trainer's own words."""

from contextlib import suppress
from dataclasses import replace

from vramfit.errors import VramfitError
from vramfit.options.declared import Run
from vramfit.report import wording
from vramfit.result import Estimate
from vramfit.run.adapters import resolve_targets
from vramfit.run.job import Job
from vramfit.run.packages import packages_of
from vramfit.trainers import CONFIG_FORMATS, config_format_named, trainer_named
from vramfit.trainers.python.keywords import PYTHON
from vramfit.units import TORCH_DTYPES

_KERNELS = {"sdpa_efficient": "sdpa (memory-efficient kernel)", "sdpa_math": "sdpa (math kernel)"}
_KBIT_PREP = {"all": "prepare_model_for_kbit_training", "norms": "fp32 norms", "none": "no fp32 upcast"}
_REFERENCES = {
    "model": "a frozen copy as reference",
    "adapters": "disabled adapters as reference",
    "precomputed": "precomputed reference scores",
}

# A trainer's key and its value; a key of "" marks words that are ours, and a value of None a key that is left out.
Setting = tuple[str, object]


def _python(run: Run) -> list[Setting]:
    """from_pretrained, BitsAndBytesConfig, LoraConfig and TrainingArguments."""
    options = {name: value for name, value in vars(run).items() if value is not False or name == "double_quant"}
    options |= {
        "checkpointing": bool(run.checkpointing),
        "liger": True,
        "attention": _KERNELS.get(run.attention, run.attention),
    }

    def said(*names: str) -> list[Setting]:
        return list(PYTHON.write(options, *names).items())

    losses: dict[str, list[Setting]] = {"chunked": [("loss_type", "chunked_nll")], "liger": said("liger")}
    is_manual = trainer_named(run.trainer).bare_loop
    autocast: Setting = ("autocast", TORCH_DTYPES.get(run.autocast)) if is_manual else (run.autocast, True)
    return [
        *said("dtype"),
        ("", "no autocast") if run.autocast == "none" else autocast,
        *said("method", "double_quant", "compute_dtype", "dora", "checkpointing"),
        ("use_reentrant", run.checkpointing == "reentrant" or None),
        ("", "checkpoints in host RAM" if run.checkpointing == "offloaded" else None),
        ("", "fused LoRA kernels" if run.lora_kernels else None),
        ("", "the MLP in slices" if run.tiled_mlp else None),
        *said("optimizer", "attention"),
        *losses.get(run.loss, [("", None if run.loss == "full" else f"the {run.loss} loss")]),
        *said("eval_batch_size"),
    ]


def _in_its_file(run: Run) -> list[Setting]:
    """The keys that --emit would write, less the sizes, which the heading has."""
    from vramfit.readers.changes import keys_for

    config_format = config_format_named(run.trainer)
    sizes = ("task", "lora_r", "lora_targets", "lora_dropout", "sequence_len", "batch_size", "grad_accum")
    left_out = {config_format.keys[name].name for name in sizes if name in config_format.keys} | {"max_length"}
    written = keys_for(config_format, replace(run, strategy="single", cpu_offload="none"))
    return [
        *(
            (key.rpartition(".")[2], value)
            for key, value in written.items()
            if key not in left_out and not isinstance(value, list)
        ),
        ("", f"{run.dtype} weights"),
        ("", _KERNELS.get(run.attention)),
        ("", None if run.loss == "full" else f"the {run.loss} loss"),
    ]


def trainer_settings(run: Run) -> str:
    in_yaml = run.trainer in CONFIG_FORMATS
    settings = _in_its_file(run) if in_yaml else _python(run)
    settings += [
        ("lora_dropout", run.lora_dropout or None),
        ("gradient_accumulation_steps", run.grad_accum if run.grad_accum > 1 else None),
        ("", _KBIT_PREP.get(run.kbit_prep or "")),
        ("", run.adapter_dtype and f"{run.adapter_dtype} adapters"),
        ("", f"{' and '.join(run.modules_to_save)} trained in full" if run.modules_to_save else None),
        ("", "Liger's kernels" if run.liger and run.loss != "liger" else None),
        ("", _REFERENCES.get(run.dpo_reference or "")),
        ("", run.eval_samples and f"the logits of {run.eval_samples:,} samples gathered for metrics"),
        ("sync_each_batch", run.sync_each_batch if run.grad_accum > 1 else None),
        ("", "logits kept through backward" if run.keep_logits else None),
        ("", None if run.cpu_offload == "none" else f"CPU offload of {run.cpu_offload}"),
        ("", "expandable_segments:True" if run.expandable_segments else None),
        ("", "on Windows" if run.platform == "windows" else None),
    ]
    words = (
        str(value) if not key else f"{key}: {str(value).lower()}" if in_yaml else f"{key}={value}"
        for key, value in settings
        if value is not None
    )
    return f"{trainer_named(run.trainer).title} with {', '.join(words)}."


def libraries(run: Run) -> str:
    used = packages_of(run)
    named = " ".join(f"{name}={version}" for name, version in run.versions.packages().items() if name in used)
    return f"{named} ({run.versions.reason})"


def narrowed(job: Job) -> bool:
    """Whether the adapters leave out part of a group, where `attn+mlp` would promise more."""
    run, whole_groups = job.run, None
    if not (run.lora_targets and job.model.spec):
        return False
    with suppress(VramfitError):  # the names are of no group, or a whole group could not be adapted
        switches = vars(run) | {"lora_targets": None}
        whole_groups = resolve_targets(job.model.spec, switches)["lora_targets"]
    return set(run.lora_targets) != set(whole_groups or ())


def _provisos(job: Job) -> str:
    run = job.run
    words = f" Adapters only on {', '.join(run.lora_targets or ())}." if narrowed(job) else ""
    if run.padded is not None:
        words += " Every batch has padding." if run.padded else " Every batch has the full length, without padding."
    return words


def assumptions(estimate: Estimate) -> list[tuple[str, str]]:
    """What stands under every verdict: each line's title and its words."""
    return [
        ("Holds for", trainer_settings(estimate.run) + _provisos(estimate.workings.job)),
        ("Versions", libraries(estimate.run)),
        ("Capacity", wording.capacity(estimate.workings.job)),
        *([("Data", wording.data(estimate.dataset))] if estimate.dataset else []),
        *([("Time", words)] if (words := wording.time_and_cost(estimate)) else []),
    ]


def in_short(estimate: Estimate) -> str:
    """The assumptions that change the answer most."""
    run = estimate.run
    used = [name for name in (run.trainer, "transformers", "torch") if name in run.versions.packages()]
    releases = ", ".join(f"{name}={run.versions.packages()[name]}" for name in dict.fromkeys(used))
    words = (
        trainer_named(run.trainer).title,
        run.dtype if run.autocast in (run.dtype, "none") else f"{run.dtype} weights, {run.autocast} autocast",
        {False: "no ", "offloaded": "offloaded "}.get(run.checkpointing, "") + "gradient checkpointing",
        *[f"sampling by {run.generation}"] * bool(run.generation),
        run.optimizer,
        run.attention,
    )
    return f"{', '.join(words)}; {releases} ({run.versions.reason}).{_provisos(estimate.workings.job)}"
