"""TRL's training files."""

from vramfit.options.objectives import OBJECTIVES
from vramfit.trainers.common.language import Dialect
from vramfit.trainers.trl.data import boilerplate, data_steps, local_data
from vramfit.trainers.trl.reader import finish, read
from vramfit.trainers.trl.rows import read_rows
from vramfit.trainers.trl.table import KEYS
from vramfit.trainers.trl.task import refuse_task
from vramfit.trainers.trl.writer import write

DIALECT = Dialect(
    name="trl",
    title="TRL",
    conversion="argparse",
    keys=KEYS,
    model_key="model_name_or_path",
    parameters_key="lora_target_parameters",
    key_lists=("trl", *(f"trl_{task}" for task in OBJECTIVES)),
    read=read,
    write=write,
    refuse_task=refuse_task,
    finish=finish,
    boilerplate=boilerplate,
    data_steps=data_steps,
    local_data=local_data,
    read_rows=read_rows,
    command=lambda run: f"trl {run.task} --config",
    gpu_count_keys=("nproc_per_node", "num_processes"),  # it hands these to its launcher
    sets_environment=True,
)
