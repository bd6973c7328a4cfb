"""`axolotl train`."""

from vramfit.trainers.launch.program import Program

PROGRAM = Program("axolotl", ("axolotl", "axolotl.cli.main"), modules=("axolotl.cli.train",), separator="-")
