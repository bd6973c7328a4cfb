"""Finds each training run in a script or a command, and subtracts the GPU memory that the script already holds."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vramfit.doubt import Doubt
from vramfit.errors import LacksAdapters, NoTraining, TrainerRefuses, VramfitError, either
from vramfit.estimator import worst_case, worst_trial
from vramfit.gpus.capacity import Capacity
from vramfit.readers.folder import PYTHON
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.launch import read_python, read_shell
from vramfit.readers.scripts.room import room_doubts
from vramfit.readers.scripts.script_file import ASK_THE_TRAINER, Request, ScriptFile
from vramfit.readers.scripts.signatures import Signatures
from vramfit.readers.scripts.source import Source, sources_of
from vramfit.releases.written_for import written_for
from vramfit.run.images import image_tokens
from vramfit.trainers.launch.commands import PROGRAMS

MOST_RUNS = 16
_OWN_ADAPTERS = "Only peft's adapters are modelled. The nearest run is `vramfit explain MODEL --method qlora`."
# For a default system prompt. Of the templates that TRL 1.21 ships, Qwen's add up to about 50 tokens, and others 400.
_QWEN_TEMPLATE_TOKENS, _TEMPLATE_TOKENS = 64, 1024
_COMMAND = Path("the command")
_EMULATION = (
    "torch answers is_bf16_supported() with true on this card too, unless it is given including_emulation=False. "
    "The run would then be in emulated bf16, which {}."
)


def _found_in(target: Path | Sequence[str], circumstances: Circumstances) -> list[list[Found]]:
    """For each run, what the paths through the script make of it."""
    if not isinstance(target, Path):
        source = Source(_COMMAND, circumstances.texts.get(_COMMAND) or shlex.join(target) + "\n")
        runs, name = read_shell(source, circumstances), "The command"
    elif target.suffix.lower() in PYTHON:
        runs, name = read_python(target, circumstances), str(target)
    else:
        runs, name = read_shell(sources_of(target, circumstances.texts)[0], circumstances), str(target)
    if not runs:
        raise NoTraining(
            f"{name} starts no training that vramfit knows: a Trainer, a loop that calls backward on a loaded model, "
            f"or {either(f'`{each.usage}`' for each in PROGRAMS)}. Describe the run to `vramfit explain`. "
            f"{ASK_THE_TRAINER}"
        )
    stages: dict[object, list[Found]] = {}
    for each in runs:
        stages.setdefault(each.stage or each, []).append(each)
    if len(stages) > MOST_RUNS:
        raise VramfitError(f"{name} has over {MOST_RUNS} runs.")
    return list(stages.values())


def _at_worst_split(file: ScriptFile) -> ScriptFile:
    """Where only the sum of a prompt's and a completion's lengths is known, takes the split with the higher peak."""
    run, request = file.job.run, file.request
    if run.prompt_len != 1 or "prompt_len" in request.flags or run.generation != "transformers":
        return file
    flags = {**request.flags, "prompt_len": run.sequence_len - 1}
    other = ScriptFile(file.found, replace(request, flags=flags), file.reread)
    return max(file, other, key=lambda each: worst_trial(each.job).peak_bytes)


def _with_images(file: ScriptFile) -> ScriptFile:
    """Only the model says how many tokens the images of a sample take."""
    job, request, text = file.job, file.request, file.found.get("max_length")
    tower = job.model.spec and job.model.spec.vision_tower
    if not (file.found.has_written_sample and tower and text) or "sequence_len" in request.flags:
        return file
    own = _QWEN_TEMPLATE_TOKENS if tower.kind.startswith("qwen") else _TEMPLATE_TOKENS
    flags = {**request.flags, "sequence_len": text + own + image_tokens(job)}
    file = ScriptFile(file.found, replace(request, flags=flags), file.reread)
    file.reading.warnings.append(f"The chat template is taken to add at most {own:,} tokens of its own.")
    return file


def _deciding_place(worst: Found, other: Found) -> str:
    differing = (spot for key, (way, spot) in worst.choices.items() if other.choices.get(key, (way,))[0] != way)
    return next(differing, worst.start).place


def _worst_path(runs: Sequence[Found], opened: Callable[[Found], ScriptFile]) -> ScriptFile:
    """Of the runs that one place in a script could start. One that its trainer would refuse is taken not to happen."""
    files, errors = list[ScriptFile](), list[VramfitError]()
    for found in runs:
        try:
            files.append(opened(found))
        except VramfitError as error:
            changed = (spot for spot, cause in found.unknowns.values() if cause.startswith("can change the model"))
            if isinstance(error, LacksAdapters) and (spot := next(changed, None)):
                error = VramfitError(f"{spot.place} changes a quantized model by hand. {_OWN_ADAPTERS}")
            errors.append(error)
    if not files:
        raise errors[0]
    unread = [Doubt("path", f"On another path, {each}") for each in errors if not isinstance(each, TrainerRefuses)]
    worst = files[0]
    if files[1:]:
        fitting = [each for each in files if worst_case(each.job).survives]
        failing = [each for each in files if each not in fitting]
        worst = max(failing or files, key=lambda each: worst_trial(each.job).peak_bytes)
        unread += [doubt for each in files for doubt in each.job.doubts if not doubt.worst]
        place = _deciding_place(worst.found, next(each for each in (*fitting, *files) if each is not worst).found)
        others = "The run fits on another, so that line decides" if failing and fitting else "This is the worst way"
        worst.reading.warnings.append(f"{place} could go more than one way. {others}.")
    worst.job = replace(worst.job, doubts=(*worst.job.doubts, *unread))
    return worst


def open_script(target: Path | Sequence[str], request: Request, capacity: Capacity) -> list[ScriptFile]:
    """`target` is a file, or the words of a command."""
    folders = (Path(), target.parent) if isinstance(target, Path) else (Path(),)
    circumstances = Circumstances(capacity, request.flags.get("gpus", 1), folders=folders)
    signatures = Signatures(lambda path: written_for(request.flags.get("versions"), "trl", path).versions)
    for _ in range(2):  # the keywords that the script goes on to use can show other releases than its project does
        files = _open(target, request, replace(circumstances, signatures=signatures))
        if all(signatures.hold_under(each.job.run.versions) for each in files):
            return files
        signatures = Signatures.under(files[0].job.run.versions)
    return _open(target, request, circumstances)


def _open(target: Path | Sequence[str], request: Request, circumstances: Circumstances) -> list[ScriptFile]:
    def again(index: int, path: Path | None = None, text: str = "", emulated: bool = False) -> ScriptFile:
        texts = {path: text} if path else {}
        stages = _found_in(target, replace(circumstances, texts=texts, counts_emulated_bf16=emulated))
        runs = stages[min(index, len(stages) - 1)]
        return _worst_path(runs, lambda found: _with_images(ScriptFile(found, request, partial(again, index))))

    def opened(index: int, found: Found) -> ScriptFile:
        file = files[found] = _at_worst_split(_with_images(ScriptFile(found, request, partial(again, index))))
        doubts = room_doubts(file, files)
        file.job = replace(file.job, doubts=(*file.job.doubts, *doubts))
        file.beside = tuple(doubt for doubt in doubts if doubt.worst)
        return file

    files: dict[Found, ScriptFile] = {}
    worst = [_worst_path(runs, partial(opened, at)) for at, runs in enumerate(_found_in(target, circumstances))]
    for index, file in enumerate(worst):
        if file.found.asks_for_emulated_bf16 and not {"dtype", "autocast"} & {*request.flags}:
            if worst_case(again(index, emulated=True).job).survives:
                file.reading.warnings.append(_EMULATION.format("fits too"))
            else:
                file.job = replace(
                    file.job, doubts=(*file.job.doubts, Doubt("bf16", _EMULATION.format("does not fit")))
                )
        if spot := file.found.evaluation:
            peaks = worst_trial(file.job).peaks
            if max(peaks, key=peaks.__getitem__) == "evaluation":
                file.reading.warnings.append(f"The peak is in the evaluation at {spot.place}.")
    return worst
