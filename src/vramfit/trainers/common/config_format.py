"""The record of a trainer's config format. Each trainer that has one fills it in, in its keys.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vramfit.documents.keys import Conversion, Keys
from vramfit.options.declared import Run
from vramfit.options.workload import Workload
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.named_data import NamedData
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.table import Table
from vramfit.trainers.launch.fsdp import TRAINERS_FSDP, FsdpSpelling


@dataclass(frozen=True, kw_only=True)
class ConfigFormat:
    name: str
    title: str
    conversion: Conversion
    keys: Table
    model_key: str
    revision_keys: tuple[str, ...] = ("model_revision",)
    parameters_key: str = ""  # its name for peft's target_parameters
    tokenizer_key: str = ""  # names a tokenizer other than the model's
    config_key: str = ""  # names a config that the model is built from, whatever the checkpoint's own says
    key_lists: tuple[str, ...]  # its .ini files, by which a file is recognised
    could_be_own: Callable[[Mapping[str, Any]], bool] = lambda values: True  # where its model_key is a common word
    read: Callable[[Keys, Reading], None]
    # The keys that give these options their values, in the file as it stands. Others are left out.
    write: Callable[[Mapping[str, Any], Keys, Behaviours], dict[str, Any]]
    # Asked before the model is looked up, so that an objective that is not modelled is refused whatever the model.
    refuse_task: Callable[[Keys], None]
    # The rules that depend on the number of GPUs or the strategy, which are read after the rest.
    finish: Callable[[Keys, Reading], None] = lambda *_: None
    # What a new file needs besides, and the command that runs it.
    boilerplate: Callable[[Workload], dict[str, Any]] = lambda _: {}
    data_steps: Callable[[Workload], list[str]] = lambda _: []  # what the user must still do about the data
    command: Callable[[Run], str] = lambda _: ""
    # Its keys as options of that command, for a trainer whose runs are emitted so and not as a file.
    as_arguments: Callable[[Mapping[str, Any]], list[str]] | None = None
    # The data that a file names, where vramfit knows its columns. read_rows judges the rest.
    named_data: Callable[[Keys], NamedData] = lambda _: NamedData()
    read_rows: Callable[[Keys, Reading], None] = lambda *_: None  # runs last, and only with a data set
    hosts: tuple[str, ...] = ()  # the other trainers that one of its keys hands the run to
    describes_run: bool = True  # false for a file that has only the adapters
    gpu_count_keys: tuple[str, ...] = ()
    takes_launchers_precision: bool = True
    sets_environment: bool = False  # the file can hold environment variables
    # The DeepSpeed configs that come with the trainer, each by its name or by the end of its path.
    stock_deepspeed: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    launcher_expands_segments: bool = False  # its command sets PYTORCH_CUDA_ALLOC_CONF where it starts processes
    for_zero_on_one_gpu: str = ""  # what must be done before its command takes DeepSpeed there
    fsdp: FsdpSpelling = TRAINERS_FSDP
