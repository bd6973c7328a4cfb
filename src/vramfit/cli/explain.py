"""`vramfit explain MODEL`."""

from vramfit.cli.answer import (
    EMIT,
    Result,
    advice_for,
    options_to_emit,
    print_data,
    print_emitted,
    print_report,
    write_page,
)
from vramfit.cli.command import DOES_NOT_FIT, FORMAT, HTML, MODEL, SET, VERBOSE, Call, Command, exit_code
from vramfit.cli.pasted import OOM, card_of, pasted
from vramfit.options.declared import RUN_OPTIONS


def explain(call: Call) -> int:
    from vramfit.estimator import assess, prepare
    from vramfit.readers.described import varying
    from vramfit.report.advice import Findings
    from vramfit.search.fixes.advice import Advice
    from vramfit.search.recipe import with_longest_fitting

    given, output = options_to_emit(call, call.options()), call.format
    model, message, emits = call.model(), pasted(call), call.value(EMIT)
    implied, notes = card_of(message, given) if message else ({}, [])
    given |= implied
    estimate, diagnosis = assess(prepare(model, given)), None
    if message:
        from vramfit.oom.diagnosis import diagnose
        from vramfit.oom.failed_run import held_to_the_failure, inferred_size

        if size := inferred_size(message, estimate, {**model.defaults, **given}):
            given |= size.options
            estimate, notes = assess(prepare(model, given)), [size.words, *notes]
        estimate = held_to_the_failure(estimate, message, {**model.defaults, **given})
        diagnosis = diagnose(message, estimate)
    else:
        estimate = with_longest_fitting(estimate)
    advised = call.value(HTML) or (output != "csv" and not emits)
    vary = varying(estimate.workings.job, given, worded=estimate.verdict != "fits")
    findings = Findings(advice_for(call, estimate, vary, diagnosis) if advised else Advice(), notes, diagnosis)
    write_page(call, estimate, findings)
    if emits:
        print_emitted(call, estimate, given, findings)
    elif output == "table":
        print_report(call, estimate, findings)
    else:
        print_data(call, Result(estimate, findings, {"oom": diagnosis} if diagnosis else {}))
    return DOES_NOT_FIT if message and not estimate.verdict else exit_code(estimate.verdict)


COMMAND = Command(
    explain,
    MODEL,
    (*RUN_OPTIONS.values(), OOM, SET, FORMAT, VERBOSE, HTML, EMIT),
    examples=(
        "vramfit explain meta-llama/Llama-3.1-8B --gpu T4 -r 16 -s 2048 --trainer trl",
        "vramfit explain ./config.json --method full --gpu H100 --html report.html",
        "vramfit explain google/gemma-2-9b -s 4096 -b 2 --oom train.log",
    ),
)
