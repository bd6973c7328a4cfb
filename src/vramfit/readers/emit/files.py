"""A run as a file for its trainer or launcher. What is written is read back, and must give the same run."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vramfit.documents.document import parse_document
from vramfit.documents.edit import edited_values
from vramfit.documents.yaml_text import as_comment, as_yaml_lines
from vramfit.errors import VramfitError
from vramfit.models.media import has_tower
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.module import Module
from vramfit.options.declared import CARD, DATA_SETS, ONE_PROCESS, RUN_OPTIONS, TRAINER_NAMES, Run, flag
from vramfit.options.objectives import ON_THE_CARD, RUN_LENGTH
from vramfit.options.quantization import saved_quantization
from vramfit.options.targets import SWITCHES, adapted_modules, for_peft
from vramfit.readers.changes import as_flags, keys_for
from vramfit.readers.emit.checkpoint import checkpoint_name, other_tokenizer, refuse_larger_tokenizer
from vramfit.readers.emit.launcher import beyond_accelerate
from vramfit.readers.emit.refusals import refuse_other_rows, refuse_other_weights
from vramfit.readers.emit.script import python_script
from vramfit.readers.training_file import TrainingFile
from vramfit.run.doubts import unbounded
from vramfit.run.job import Job
from vramfit.run.sampling import VLLM_OPTIONS, generation_of
from vramfit.trainers import CONFIG_FORMATS, config_format_named
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.launch.accelerate import accelerate_config
from vramfit.trainers.launch.configs import LauncherConfigs
from vramfit.trainers.launch.deepspeed import deepspeed_config
from vramfit.trainers.launch.parallelism import parallelism_variables

# These describe the machine and the data, so `check` is told of them by flags.
_CIRCUMSTANCES = (
    *(name for name, option in RUN_OPTIONS.items() if option.group == CARD),
    *("versions", "padded", "gpus", "gpus_per_node", "engine", "trust_remote_code", "tokenizer"),
    *("images", "image_size", "scan_kernels", "harmless", "context_parallel"),
)


def under(target: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with those that follow from what is to be emitted."""
    if target in TRAINER_NAMES:
        trainers = [target]
    elif target == "python":
        # Only TRL's collator pads to a multiple and gives position ids, as context parallelism needs.
        needs_trl = given.get("task", "sft") != "sft" or given.get("context_parallel", 1) > 1
        trainers = ["trl"] if needs_trl else ["transformers", "trl"]
        trainers = trainers[::-1] if "dataset" in given else trainers  # only TRL prepares the data by itself
    elif target == "deepspeed" and not given.get("strategy", "zero3").startswith("zero"):
        raise VramfitError(f"--emit deepspeed contradicts --strategy {given['strategy']}. Use zero1, zero2 or zero3.")
    else:
        return {"strategy": "zero3", **given} if target == "deepspeed" else dict(given)
    if given.get("trainer", trainers[0]) not in trainers:
        raise VramfitError(
            f"--emit {target} contradicts --trainer {given['trainer']}. Drop it, or use {' or '.join(trainers)}."
        )
    launched = given.get("gpus", 1) > 1 or given.get("strategy", "").startswith("zero")
    expands = target in CONFIG_FORMATS and config_format_named(target).launcher_expands_segments
    if expands and launched and given.get("platform", "linux") == "linux":
        given = {"expandable_segments": True, **given}
    if generation_of(given) in ON_THE_CARD:
        given = {"vllm_max_model_length": RUN_LENGTH, **given}  # or vLLM wants cache for the model's whole context
    return {"trainer": trainers[0], **given}


def _targets(trainer: ConfigFormat, job: Job) -> dict[str, Any]:
    """Where the names alone would not do, for a trainer that hands its keys to peft as they are."""
    modules, parameters = for_peft(job.model.spec, job.run)
    if not trainer.parameters_key or job.run.method == "full" or not job.run.lora_targets:
        return {}
    edits = {trainer.keys["lora_targets"].name: modules} if modules != list(job.run.lora_targets) else {}
    return edits | ({trainer.parameters_key: parameters} if parameters else {})


def _adapted(spec: ModelSpec, run: Run) -> set[Module]:
    return {module for module in adapted_modules(spec, run) if run.images or not module.in_tower}


def cannot_say(title: str, run: Run, names: Sequence[str], given: Mapping[str, Any]) -> VramfitError:
    blamed = [name for name in names if name in given] or names
    return VramfitError(
        f"{title} has no setting for {as_flags({name: getattr(run, name) for name in blamed})} in this run, "
        "so it would not be the one that was estimated. Change that, or emit for another trainer."
    )


def _about_shards(run: Run) -> str:
    """What a run that saves shards leaves, since Trainer.save_model then writes no model."""
    tool = "zero_to_fp32.py" if run.strategy.startswith("zero") else "accelerate merge-weights"
    return f"The last checkpoint holds the weights as shards, which {tool} joins. --saving full saves a model."


def _names(trainer: ConfigFormat, job: Job, checkpoint: str) -> dict[str, Any]:
    names = {trainer.model_key: checkpoint}
    if job.model.revision:
        names[trainer.revision_keys[0]] = job.model.revision
    if tokenizer := other_tokenizer(job):
        if not trainer.tokenizer_key:
            raise VramfitError(
                f"{trainer.title}'s file always takes the model's own tokenizer, so its rows would not be those of "
                f"--tokenizer {tokenizer}. Drop that, or use --emit python."
            )
        names[trainer.tokenizer_key] = tokenizer
    return names


def _trainer_file(
    trainer: ConfigFormat, job: Job, given: Mapping[str, Any], name: str, model_flags: Sequence[str]
) -> str:
    if job.run.saving and "saving" not in given:  # the peak is the same, and only this leaves a model that loads
        job = replace(job, run=replace(job.run, saving="full"))
    run = job.run
    alpha = {"lora_alpha": 2 * run.lora_r} if run.lora_r else {}
    named = _names(trainer, job, name)
    values = edited_values(named, keys_for(trainer, run) | _targets(trainer, job) | alpha | trainer.boilerplate(job))
    body = "\n".join(as_yaml_lines(values)) + "\n"
    flags = {each: given[each] for each in _CIRCUMSTANCES if each in given}
    flags |= {"images": run.images} if has_tower(job.model) else {}
    flags |= {each: getattr(run, each) for each in VLLM_OPTIONS if each in given and run.generation == "server"}
    flags |= {"prompt_len": run.prompt_len} if run.prompt_len else {}
    document = parse_document(Path(f"the file for {trainer.title}"), body)
    model = replace(job.model, defaults=saved_quantization(job.model))
    file = TrainingFile(document, trainer, model, flags, LauncherConfigs(), {}, reads_data=False)
    read = file.job.run
    # The allocator's setting does not change the tensors, and the switches follow from the targets.
    passed = {"expandable_segments", *SWITCHES, "effective_batch", *DATA_SETS, "columns", "epochs", "price"}
    if run.lora_targets is None and (run.lora_embed, run.lora_attn, run.lora_mlp) == (False, True, True):
        passed.add("lora_targets")
    passed |= set() if run.images else {"train_vision"}
    if job.model.spec and _adapted(job.model.spec, run) == _adapted(job.model.spec, read):
        passed.add("lora_targets")
    if differing := [each for each in RUN_OPTIONS if each not in passed and getattr(read, each) != getattr(run, each)]:
        raise cannot_say(f"{trainer.title}'s file", run, differing, given)
    check = " ".join(filter(None, ("vramfit check FILE", as_flags(flags), *model_flags)))
    one_card = "CUDA_VISIBLE_DEVICES=0 " * (run.gpus == 1)  # each trainer takes every card that it sees
    command = f"{one_card}{parallelism_variables(run)}{trainer.command(run)}"
    if trainer.as_arguments:
        command, body = "bash", " \\\n    ".join((command, *trainer.as_arguments(values))) + "\n"
    launch = f"{'Launch it' if job.data else 'Name your data below, then'}: {command} FILE"
    header = [launch, *trainer.data_steps(job), f"After a change: {check}"]
    if "async_load" in given and not run.async_load:
        header.append("First: export HF_DEACTIVATE_ASYNC_LOAD=1")
    header += [_about_shards(run)] * (run.saving == "sharded")
    header += [doubt.words for doubt in unbounded(file.job)]
    return "".join(as_comment(line) + "\n" for line in header) + body


def _accelerate_file(run: Run) -> str:
    if differing := beyond_accelerate(run):
        raise VramfitError(f"accelerate's file has no setting for {flag(differing[0])}. Use --emit deepspeed.")
    header = ["accelerate launch --config_file FILE YOUR_SCRIPT", *[_about_shards(run)] * (run.saving == "sharded")]
    return "\n".join((*map(as_comment, header), *as_yaml_lines(accelerate_config(run)))) + "\n"


def takes_launcher(target: str) -> bool:
    return target in ("accelerate", *CONFIG_FORMATS)


def emitted(target: str, job: Job, given: Mapping[str, Any], argument: str, overrides: Sequence[str] = ()) -> str:
    """`argument` is the MODEL that was typed."""
    run = job.run
    if run.strategy in ONE_PROCESS and takes_launcher(target):
        raise VramfitError(f"--strategy {run.strategy} is a script's, and takes no launcher. Use --emit python.")
    if target == "deepspeed":
        return json.dumps(deepspeed_config(run), indent=2) + "\n"
    if target == "accelerate":
        return _accelerate_file(run)
    if job.run.head not in ("lm", "score") or (job.model.spec and job.model.spec.architecture != "decoder"):
        raise VramfitError(
            f"--emit {target} writes a causal language model's training, and {job.model.name} is not one."
        )
    if (target, run.task) == ("trl", "orpo"):
        raise VramfitError("TRL has no command for --task orpo, so it takes no file. Use --emit python.")
    name = checkpoint_name(job.model, argument, overrides)
    refuse_larger_tokenizer(job)
    refuse_other_weights(job)
    refuse_other_rows(job)
    if target in CONFIG_FORMATS:
        is_described = overrides or (os.path.exists(argument) and not job.model.origin)  # `name` may not be known
        described = [{"model": argument}, *({"set": each} for each in overrides)] if is_described else []
        return _trainer_file(config_format_named(target), job, given, name, list(map(as_flags, described)))
    script, unsaid = python_script(job, name)
    if unsaid:
        raise cannot_say("The script", run, unsaid, given)
    return script
