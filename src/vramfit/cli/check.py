"""`vramfit check FILE`, and `vramfit check -- COMMAND`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vramfit import values
from vramfit.cli.answer import Result, advice_for, print_data, print_report, print_run_heading, write_page
from vramfit.cli.command import (
    BAD_INPUT,
    FORMAT,
    HTML,
    MODEL,
    OUTPUT,
    SET,
    VERBOSE,
    Argument,
    Call,
    Command,
    exit_code,
    file_path,
)
from vramfit.cli.pasted import OOM, card_of, pasted
from vramfit.errors import VramfitError
from vramfit.files import refuse_input, refuse_other_than_page
from vramfit.options.declared import CARD, DATA, HARMLESS, RUN_OPTIONS, Option

if TYPE_CHECKING:
    from vramfit.oom.message import Message
    from vramfit.readers.training_file import TrainingFile
    from vramfit.search.fixes.advice import Advice

_FILE = "The file"
_SCRIPTS = (".py", ".ipynb", ".sh", ".bash", ".zsh", ".slurm", ".sbatch")
_WORST_FIRST = ("oom", "tight", "fits")
_trainer = values.choice("trl", "axolotl", "llamafactory", "peft", aliases={"llama_factory": "llamafactory"})
FROM = Option("from", _trainer, "NAME", "trl, axolotl, llamafactory or peft.", "recognised from the keys", _FILE)
OTHER_MODEL = Option("model", values.text, "MODEL", MODEL.help, "the file's", _FILE)
ACCELERATE = Option("accelerate", file_path, "FILE", "The accelerate config that launches it.", "", _FILE)
DEEPSPEED = Option("deepspeed", file_path, "FILE", "Its DeepSpeed config.", "the one that the file names", _FILE)
WRITE = Option("write", file_path, "OUT", "Save the file with the first fix applied.", "", OUTPUT)


def _write(out: Path, file: "TrainingFile", advice: "Advice") -> str:
    """Says what was done."""
    from vramfit.readers.changes import as_flags

    if not advice.searched:
        file.save(out, {})
        return f"Wrote {out}, with no fix, since none is needed."
    fix = next((each for each in advice.fixes if each.settings or "trainer" not in each.options), None)
    if fix is None:
        return f"{out} was not written, since there is no fix{' within this file' * bool(advice.fixes)}."
    file.save(out, fix.options)
    rest = f" It also needs: {'; '.join(fix.launch)}." if fix.launch else ""
    flags = f" Check it with {as_flags(fix.flags)}." if fix.flags else ""
    if "deepspeed" in fix.settings:
        rest += " It now holds its own DeepSpeed config."
    if file.reading.lacks_gpu_count and "gpus" not in fix.options:
        rest += " That is for one GPU: if the run has more, give --gpus N."
    return f"Wrote {out}: {fix.summary}{', which alters the result' * fix.alters_result}.{rest}{flags}"


def _files(call: Call, flags: dict[str, Any]) -> "Sequence[TrainingFile]":
    """One for each run."""
    from vramfit.readers.training_file import open_training_file

    launch = list(call.launch)
    if launch and call.argument:
        raise VramfitError(f"Give {call.argument} or a command after --, not both. A script's options follow it there.")
    model, accelerate, deepspeed = call.value(OTHER_MODEL), call.value(ACCELERATE), call.value(DEEPSPEED)
    is_one_file = len(launch) == 1 and os.path.isfile(launch[0])
    path = file_path(launch[0] if is_one_file else call.argument) if is_one_file or not launch else None
    if path and path.suffix.lower() not in _SCRIPTS:
        trainer = call.value(FROM)
        more: dict[str, Any] = {"overrides": call.overrides, "accelerate": accelerate, "deepspeed": deepspeed}
        return [open_training_file(path, flags, trainer=trainer, model=model, **more)]
    from vramfit.gpus.capacity import capacity_for
    from vramfit.readers.scripts.opening import open_script
    from vramfit.readers.scripts.script_file import Request

    capacity = capacity_for(flags.get("gpu"), flags.get("test_set_gpu_mem_capacity"))
    harmless = call.value(HARMLESS, ())
    request = Request(flags, capacity.half_dtype, model, call.overrides, harmless, accelerate, deepspeed)
    return open_script(path or launch, request, capacity)


def _examined(call: Call, file: "TrainingFile", message: "Message | None", notes: list[str]) -> "Result":
    from vramfit.estimator import assess
    from vramfit.report.advice import Findings
    from vramfit.search.fixes.advice import Advice
    from vramfit.search.recipe import known_capacity

    known_capacity(file.job)
    try:
        estimate, diagnosis = assess(file.job), None
    except VramfitError as error:
        raise file.in_own_words(error) from None
    if message:
        from vramfit.oom.diagnosis import diagnose
        from vramfit.oom.failed_run import held_to_the_failure

        estimate = held_to_the_failure(estimate, message, vars(estimate.run))
        diagnosis = diagnose(message, estimate)
    uncounted, advised = file.reading.lacks_gpu_count, call.format != "csv" or call.value(WRITE) or call.value(HTML)
    advice = advice_for(call, estimate, file.vary, diagnosis, lacks_gpu_count=uncounted) if advised else Advice()
    source = f"{file.document.path.name}, read as {file.trainer.title} reads it"
    findings = Findings(advice, notes, diagnosis, source, file.settings, uncounted)
    more = {"place": file.place, "settings": file.settings, "unmodelled": file.reading.too_low}
    estimate = replace(estimate, warnings=(*file.warnings, *estimate.warnings))
    return Result(estimate, findings, more | ({"oom": diagnosis} if diagnosis else {}))


def _worst(results: Sequence[Result]) -> Result:
    return min(results, key=lambda each: (_WORST_FIRST.index(str(each.estimate.verdict)), -each.estimate.peak_bytes))


def _print(call: Call, results: Sequence[Result]) -> None:
    if call.format != "table":
        return print_data(call, _worst(results), results)
    for number, each in enumerate(results, 1):
        if results[1:] or call.rest:
            print_run_heading(number, len(results), each.more["place"])
        print_report(call, each.estimate, each.findings)


def _check_each(call: Call) -> int:
    """A file that cannot be read does not hide the answers for the others."""
    from vramfit.report.streams import note

    if option := next((each for each in (WRITE, HTML, OOM) if call.raw.get(each.name)), None):
        raise VramfitError(f"{option.flag} is for one file, and {1 + len(call.rest)} were given.")
    given, results, errors = call.options(), [], []
    for one in (replace(call, argument=name) for name in (call.argument, *call.rest)):
        try:
            results += [_examined(one, file, None, []) for file in _files(one, given)]
        except VramfitError as error:
            errors.append(f"Error: {error}")
    if results:
        _print(call, results)
    note(*dict.fromkeys(errors))
    return BAD_INPUT if errors else exit_code(_worst(results).estimate.verdict)


def check(call: Call) -> int:
    from vramfit.report.streams import note

    if call.rest:
        return _check_each(call)
    given, out, page = call.options(), call.value(WRITE), call.value(HTML)
    message = pasted(call)
    implied, notes = card_of(message, given) if message else ({}, [])
    files = _files(call, given | implied)
    if out:
        refuse_input(out)
    if page:  # now, so that this refusal does not follow the writing of the other file
        refuse_other_than_page(page)
    if out and page and out.resolve() == page.resolve():
        raise VramfitError(f"--write and --html both name {out}. Give each its own file.")
    results = [_examined(call, file, message, notes) for file in files]
    worst = _worst(results)
    written = _write(out, files[results.index(worst)], worst.findings.advice) if out else None
    write_page(call, worst.estimate, worst.findings)
    _print(call, results)
    note(*filter(None, [written]))
    return exit_code(worst.estimate.verdict)


COMMAND = Command(
    check,
    Argument(
        "FILE",
        "A TRL, Axolotl or LLaMA-Factory file, a peft adapter_config.json, a Python script, a notebook or a shell "
        "script. Or put a launch command after --. Several files are each checked.",
        repeats=True,
    ),
    (
        *(FROM, OTHER_MODEL, ACCELERATE, DEEPSPEED, HARMLESS),
        # What has no default of its own here takes the file's value, or its trainer's default.
        *(replace(each, default="") if each.group not in (CARD, DATA) else each for each in RUN_OPTIONS.values()),
        *(OOM, SET, FORMAT, VERBOSE, HTML, WRITE),
    ),
    examples=(
        "vramfit check train.yaml --gpu L4 && axolotl train train.yaml",
        "vramfit check train.py --gpu T4 --write fixed.py",
        "vramfit check --gpu H100 -- accelerate launch --num_processes 2 sft.py --max_length 4096",
    ),
    takes_launch=True,
)
