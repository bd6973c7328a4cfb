"""Finds each training run in a script or a command, and subtracts the GPU memory that the script already holds."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vramfit.doubt import Doubt
from vramfit.errors import VramfitError, either
from vramfit.estimator import assess, fits, worst_trial
from vramfit.gpus.capacity import Capacity
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.launch import read_python, read_shell
from vramfit.readers.scripts.library import MOST_RUNS
from vramfit.readers.scripts.script_file import Request, ScriptFile
from vramfit.readers.scripts.source import Source, sources_of
from vramfit.readers.training_file import resizing_doubts
from vramfit.run.checkpoint import stored_bytes
from vramfit.trainers.common.reading import Resizing
from vramfit.trainers.launch.commands import PROGRAMS
from vramfit.units import format_bytes

PYTHON = (".py", ".ipynb")
_COMMAND = Path("the command")
_EMULATION = (
    "torch answers is_bf16_supported() with true on this card too, unless it is given including_emulation=False. "
    "The run would then be in emulated bf16, which {}."
)


def _found_in(target: Path | Sequence[str], circumstances: Circumstances) -> list[Found]:
    if not isinstance(target, Path):
        source = Source(_COMMAND, circumstances.texts.get(_COMMAND, shlex.join(target) + "\n"))
        runs, name = read_shell(source, circumstances), "The command"
    elif target.suffix.lower() in PYTHON:
        runs, name = read_python(target, circumstances), str(target)
    else:
        runs, name = read_shell(sources_of(target, circumstances.texts)[0], circumstances), str(target)
    if not runs:
        raise VramfitError(
            f"{name} starts no training that vramfit knows: a Trainer, a loop that calls backward on a loaded model, "
            f"or {either(f'`{each.usage}`' for each in PROGRAMS)}. Describe the run to `vramfit explain`."
        )
    if len(runs) > MOST_RUNS:
        raise VramfitError(f"{name} has over {MOST_RUNS} runs.")
    return runs


def _held_beside(file: ScriptFile, files: Mapping[Found, ScriptFile]) -> dict[str, int]:
    """What the script keeps on the card that is no part of this run."""
    found, job, held = file.found, file.job, {}
    for earlier in filter(files.__contains__, found.earlier):
        same = earlier.model_identity == found.model_identity != 0
        kept = ("optimizer",) if same else ("optimizer", "weights", "adapters")
        live = assess(files[earlier].job).breakdown
        held[f"the trainer of {earlier.start.place}"] = sum(each.bytes for each in live if each.category in kept)
    share = file.script.idle_vllm_share(found.get)
    if share is not None and not job.objective.generates and job.model.spec:
        held["vLLM"] = max(0, int(share * (job.capacity.free_bytes or 0)) - stored_bytes(job, "bf16"))
    return held


def _lacks_room(file: ScriptFile, files: Mapping[Found, ScriptFile]) -> list[Doubt]:
    job, found, doubts = file.job, file.found, []
    if (held := _held_beside(file, files)) and job.capacity.free_bytes:
        left = replace(job.capacity, free_bytes=max(1, job.capacity.free_bytes - sum(held.values())))
        if not fits(replace(job, capacity=left, doubts=())) and fits(replace(job, doubts=())):
            words = " and ".join(f"{name} still holds {format_bytes(size)}" for name, size in held.items())
            doubts.append(Doubt("held", f"{words[0].upper()}{words[1:]}, and the run has no room for that. Free it."))
    resized = found.entries.get("words") or found.entries.get("added_words")
    if resized and resized.spot:
        doubts += resizing_doubts(job, Resizing("words", f"{resized.spot.place}:", "Pass mean_resizing=False."))
    return doubts


def _at_worst_split(file: ScriptFile) -> ScriptFile:
    """Where only the sum of a prompt's and a completion's lengths is known, takes the split with the higher peak."""
    run, request = file.job.run, file.request
    if run.prompt_len != 1 or "prompt_len" in request.flags or run.generation != "transformers":
        return file
    flags = {**request.flags, "prompt_len": run.sequence_len - 1}
    other = ScriptFile(file.found, replace(request, flags=flags), file.reread)
    return max(file, other, key=lambda each: worst_trial(each.job).peak_bytes)


def open_script(target: Path | Sequence[str], request: Request, capacity: Capacity) -> list[ScriptFile]:
    """`target` is a file, or the words of a command."""
    folders = (Path(), target.parent) if isinstance(target, Path) else (Path(),)
    circumstances = Circumstances(capacity, request.flags.get("gpus", 1), folders=folders)

    def again(index: int, path: Path | None = None, text: str = "", emulated: bool = False) -> ScriptFile:
        texts = {path: text} if path else {}
        runs = _found_in(target, replace(circumstances, texts=texts, counts_emulated_bf16=emulated))
        return ScriptFile(runs[min(index, len(runs) - 1)], request, partial(again, index))

    files: dict[Found, ScriptFile] = {}
    for index, found in enumerate(_found_in(target, circumstances)):
        file = files[found] = _at_worst_split(ScriptFile(found, request, partial(again, index)))
        doubts = _lacks_room(file, files)
        if found.asks_for_emulated_bf16 and not {"dtype", "autocast"} & {*request.flags}:
            is_safe = fits(replace(again(index, emulated=True).job, doubts=()))
            file.reading.warnings += [_EMULATION.format("fits too")] * is_safe
            doubts += [Doubt("bf16", _EMULATION.format("does not fit"))] * (not is_safe)
        file.job = replace(file.job, doubts=(*file.job.doubts, *doubts))
    return list(files.values())
