"""What a notebook does with the model once its training is over. That cannot change the training's peak."""

import re
from collections.abc import Sequence

from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.source import Source

_EXPORTS = re.compile(r"ollama|llama[.-](cpp|cli|server|quantize)|gguf|executorch|onnx|(convert|export)[\w-]*\.py")
_TRAINS = re.compile(r"(?i)train(?!ed)|tun(e(?!d)|ing)|torchrun|launch|deepspeed")
_STARTS_A_PROCESS = re.compile(r"!|subprocess\.|os\.(system|popen)")


def excuse_exports(run: Found, later: Sequence[Source]) -> None:
    """Turns the doubt about each command that exports or serves the model into a note.

    `later` are the cells after the last training. Other commands stay in doubt, since they could be a run too.
    """
    lines = [line for cell in later for line in cell.text.replace("\\\n", " ").splitlines()]
    commands = [line for line in map(str.strip, lines) if _STARTS_A_PROCESS.search(line) and line[0] != "#"]
    names = []
    for name, (spot, _) in run.unknowns.items():
        # One doubt stands for every use of its name.
        uses = [each for each in commands if re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", each)]
        if spot.source in later and uses and all(_EXPORTS.search(each) and not _TRAINS.search(each) for each in uses):
            names.append(name)
    for name in names:
        del run.unknowns[name]
    if names:
        run.warnings.append(f"The model is exported or served after training, which is not sized: {', '.join(names)}.")
