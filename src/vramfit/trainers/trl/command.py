"""`trl sft` and its like."""

from vramfit.options.objectives import OBJECTIVES
from vramfit.trainers.launch.program import Program

PROGRAM = Program("trl", ("trl",), tuple(OBJECTIVES), refused=("rloo", "distillation"), file_option="config")
