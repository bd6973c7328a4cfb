"""`vramfit check FILE`, and `vramfit check -- COMMAND`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vramfit import values
from vramfit.cli.answer import Result, advice_for, print_report, print_run_heading, print_runs, write_page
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
from vramfit.errors import NoTraining, VramfitError, either
from vramfit.files import refuse_input, refuse_other_than_page
from vramfit.options.declared import CARD, DATA, RUN_OPTIONS, Option
from vramfit.readers.folder import PYTHON, SHELL, candidates_in
from vramfit.trainers import CONFIG_FORMATS

if TYPE_CHECKING:
    from vramfit.oom.message import Message
    from vramfit.readers.training_file import TrainingFile
    from vramfit.search.fixes.advice import Advice

_FILE = "The file"
_WORST_FIRST = ("oom", "tight", "fits")
_trainer = values.choice(*CONFIG_FORMATS)
FROM = Option("from", _trainer, "NAME", f"{either(CONFIG_FORMATS)}.", "recognised from the keys", _FILE)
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
    if path and path.suffix.lower() not in (*PYTHON, *SHELL):
        trainer = call.value(FROM)
        more: dict[str, Any] = {"overrides": call.overrides, "accelerate": accelerate, "deepspeed": deepspeed}
        return [open_training_file(path, flags, trainer=trainer, model=model, **more)]
    from vramfit.gpus.capacity import capacity_for
    from vramfit.readers.scripts.opening import open_script
    from vramfit.readers.scripts.script_file import Request

    capacity = capacity_for(flags.get("gpu"), flags.get("test_set_gpu_mem_capacity"))
    request = Request(flags, capacity.half_dtype, model, call.overrides, accelerate, deepspeed)
    return open_script(path or launch, request, capacity)


def _examined(call: Call, file: "TrainingFile", message: "Message | None", notes: list[str]) -> "Result":
    from vramfit.estimator import assess
    from vramfit.report.advice import Findings
    from vramfit.search.fixes.advice import Advice
    from vramfit.search.recipe import known_capacity, with_longest_fitting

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
    elif estimate.verdict != "fits" and not file.fills_rows:
        estimate = with_longest_fitting(estimate)
    uncounted, advised = file.reading.lacks_gpu_count, call.format != "csv" or call.value(WRITE) or call.value(HTML)
    advice = advice_for(call, estimate, file.vary, diagnosis, lacks_gpu_count=uncounted) if advised else Advice()
    source = f"{file.document.path.name}, read as {file.trainer.title} reads it"
    findings = Findings(advice, notes, diagnosis, source, file.settings, uncounted)
    more = {
        "file": call.argument or None,
        "place": file.place,
        "settings": file.settings,
        "unmodelled": file.reading.too_low,
    }
    estimate = replace(estimate, warnings=(*file.warnings, *estimate.warnings))
    return Result(estimate, findings, more | ({"oom": diagnosis} if diagnosis else {}))


def _worst(results: Sequence[Result]) -> Result:
    return min(results, key=lambda each: (_WORST_FIRST.index(str(each.estimate.verdict)), -each.estimate.peak_bytes))


def _print_reports(call: Call, results: Sequence[Result], *, named: bool) -> None:
    for number, each in enumerate(results, 1):
        if named:
            print_run_heading(number, len(results), each.more["place"])
        print_report(call, each.estimate, each.findings)


def _is_folder(name: str) -> bool:
    """A saved adapter's folder stands for its config."""
    return os.path.isdir(path := file_path(name)) and not os.path.exists(path / "adapter_config.json")


def _answers_by_file(call: Call) -> dict[str, list[Result] | VramfitError]:
    """A file that cannot be read does not hide the answers for the others."""
    given, answers = call.options(), dict[str, list[Result] | VramfitError]()
    for named in (call.argument, *call.rest):
        is_folder, before = _is_folder(named), len(answers)
        for name in map(str, candidates_in(file_path(named))) if is_folder else [named]:
            one = replace(call, argument=name)
            try:
                answers[name] = [_examined(one, file, None, []) for file in _files(one, given)]
            except VramfitError as error:
                if not (is_folder and isinstance(error, NoTraining)):
                    answers[name] = error
        if is_folder and len(answers) == before:
            answers[named] = VramfitError(f"{named} holds no file that starts training, as far as vramfit can read.")
    return answers


def worst_of_files(call: Call) -> Result:
    """For the Python API, where the first file that cannot be read is an error."""
    results = []
    for answer in _answers_by_file(call).values():
        if isinstance(answer, VramfitError):
            raise answer
        results += answer
    return _worst(results)


def of_live_trainer(call: Call, trainer: object) -> Result:
    from vramfit.readers.live.gathered import kind_of
    from vramfit.readers.live.state import seeds_kept
    from vramfit.readers.live.trainer import LiveTrainer

    kind_of(trainer)  # refuses anything else before torch is imported
    if option := next((each for each in (FROM, OTHER_MODEL, ACCELERATE, DEEPSPEED) if call.value(each)), None):
        raise VramfitError(f"{option.name} is for a file. A trainer already holds its model and its launch.")
    with seeds_kept():
        return _examined(call, LiveTrainer(trainer, call.options(), call.overrides), None, [])


def _check_each(call: Call) -> int:
    from vramfit.report.streams import note
    from vramfit.report.summary import print_summary

    if option := next((each for each in (WRITE, HTML, OOM) if call.raw.get(each.name)), None):
        raise VramfitError(f"{option.flag} is for one file, and not for several or a folder.")
    answers = _answers_by_file(call)
    errors = {name: str(each) for name, each in answers.items() if isinstance(each, VramfitError)}
    runs = {name: each for name, each in answers.items() if isinstance(each, list)}
    results = [each for found in runs.values() for each in found]
    if call.format != "table":
        print_runs(call, _worst(results) if results else None, results, errors)
    else:
        shown = [each for each in results if each.estimate.verdict != "fits" or call.value(VERBOSE) or not results[1:]]
        _print_reports(call, shown, named=True)
        print(end="\n" * bool(shown))
        print_summary([(name, _worst(runs[name]).estimate if name in runs else None) for name in answers])
    note(*dict.fromkeys(f"Error: {each}" for each in errors.values()))
    return BAD_INPUT if errors else exit_code(_worst(results).estimate.verdict)


def check(call: Call) -> int:
    from vramfit.report.streams import note

    if call.rest or (call.argument and _is_folder(call.argument)):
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
    if call.format == "table":
        _print_reports(call, results, named=len(results) > 1)
    else:
        print_runs(call, worst, results)
    note(*filter(None, [written]))
    return exit_code(worst.estimate.verdict)


COMMAND = Command(
    check,
    Argument(
        "FILE",
        f"A file of {either(CONFIG_FORMATS)}, a Python script, a notebook or a shell "
        "script. Or put a launch command after --. Several files, or a folder's, are each checked.",
        repeats=True,
    ),
    (
        *(FROM, OTHER_MODEL, ACCELERATE, DEEPSPEED),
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
