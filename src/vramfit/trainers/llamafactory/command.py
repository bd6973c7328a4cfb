"""`llamafactory-cli train`."""

from vramfit.trainers.launch.program import Program

PROGRAM = Program(
    "llamafactory",
    ("llamafactory-cli", "lmf", "llamafactory.cli"),
    scripts=("src/train.py", "llamafactory/launcher.py"),
    takes_pairs=True,
)
