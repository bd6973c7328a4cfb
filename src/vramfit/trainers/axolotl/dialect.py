"""Axolotl's training files."""

from vramfit.trainers.axolotl.data import boilerplate, data_steps, local_data
from vramfit.trainers.axolotl.fsdp import FSDP
from vramfit.trainers.axolotl.reader import finish, read, refuse_task
from vramfit.trainers.axolotl.rows import read_rows
from vramfit.trainers.axolotl.table import KEYS
from vramfit.trainers.axolotl.writer import write
from vramfit.trainers.common.language import Dialect

DIALECT = Dialect(
    name="axolotl",
    title="Axolotl",
    conversion="pydantic",
    keys=KEYS,
    model_key="base_model",
    parameters_key="lora_target_parameters",
    key_lists=("axolotl",),
    read=read,
    write=write,
    refuse_task=refuse_task,
    finish=finish,
    boilerplate=boilerplate,
    data_steps=data_steps,
    local_data=local_data,
    read_rows=read_rows,
    command=lambda run: "axolotl train",
    revision_keys=("revision_of_model", "model_revision"),
    config_key="base_model_config",
    gpu_count_keys=("dp_shard_size",),  # it must equal their number where nothing else divides them
    takes_launchers_precision=False,
    fsdp=FSDP,
)
