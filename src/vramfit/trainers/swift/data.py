"""What an emitted command needs beside its settings: its data, its schedule and its launch."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from vramfit.options.declared import Run
from vramfit.options.workload import Workload
from vramfit.trainers.common.data_file import DataFile, data_files
from vramfit.trainers.common.schedule import saving, schedule
from vramfit.trainers.swift.rules import TITLE


def _name(job: Workload, file: DataFile) -> str:
    """Its preprocessors find a chat, or a prompt with its answer, by the columns' names. The rest want its own."""
    file.require_plain(TITLE)
    is_sft = job.run.task == "sft" and any(file.has(*each) for each in _FOUND)
    if file.hub or file.renames or not is_sft:
        raise file.unfit(TITLE, "a local file for SFT, with messages, or instruction and output. Drop --dataset")
    return str(file.path)


_FOUND = (("messages",), ("instruction", "output"))


def boilerplate(job: Workload) -> dict[str, Any]:
    sets = {"dataset": data_files(job), "val_dataset": data_files(job, evaluation=True)}
    named: dict[str, Any] = {key: [_name(job, file) for file in files] for key, files in sets.items() if files}
    named |= {"split_dataset_ratio": 0} if "val_dataset" in named else {}
    # By default it asks ModelScope for the model and about its updates, and drops every sample that is too long.
    usual = {"use_hf": True, "check_model": False, "truncation_strategy": "right", "dataset": "YOUR_DATASET"}
    if job.objective.generates:  # only deleting bounds the prompts that it trains on
        usual |= {"truncation_strategy": "delete", "reward_funcs": "YOUR_REWARD"}
    return usual | named | schedule(job) | saving(job)


def data_steps(job: Workload) -> list[str]:
    """get_matched_model_meta knows a model by its name alone."""
    return [f"If {TITLE} does not know this model's name, it stops and asks for --model_type and --template."]


def command(run: Run) -> str:
    """Without NPROC_PER_NODE, it starts one process and spreads the layers over the cards."""
    per_node = min(run.gpus, run.gpus_per_node or run.gpus)
    nodes = f"NNODES={-(-run.gpus // per_node)} " * (per_node < run.gpus)
    processes = f"{nodes}NPROC_PER_NODE={per_node} " * (run.strategy != "single")
    allocator = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True " * run.expandable_segments
    return f"{allocator}{processes}swift {'sft' if run.task == 'sft' else 'rlhf'}"


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """parse_yaml_args, for a shell."""

    def words(value: object) -> str:
        members = value if isinstance(value, list) else [value]
        return shlex.join(each if isinstance(each, str) else json.dumps(each) for each in members)

    return [f"--{key} {words(value)}" for key, value in values.items() if value is not None]
