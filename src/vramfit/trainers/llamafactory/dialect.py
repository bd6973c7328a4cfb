"""LLaMA-Factory's training files."""

from vramfit.trainers.common.language import Dialect
from vramfit.trainers.llamafactory.data import boilerplate, data_steps, local_data
from vramfit.trainers.llamafactory.reader import finish, read, refuse_task
from vramfit.trainers.llamafactory.rows import read_rows
from vramfit.trainers.llamafactory.table import KEYS
from vramfit.trainers.llamafactory.writer import write

DIALECT = Dialect(
    name="llamafactory",
    title="LLaMA-Factory",
    conversion="none",
    keys=KEYS,
    model_key="model_name_or_path",
    key_lists=("llamafactory",),
    hosts=("unsloth",),
    read=read,
    write=write,
    refuse_task=refuse_task,
    finish=finish,
    boilerplate=boilerplate,
    data_steps=data_steps,
    local_data=local_data,
    read_rows=read_rows,
    command=lambda run: "FORCE_TORCHRUN=1 " * run.strategy.startswith("zero") + "llamafactory-cli train",
)
