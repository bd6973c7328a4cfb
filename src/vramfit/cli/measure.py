"""`vramfit measure MODEL`."""

from dataclasses import replace

from vramfit import values
from vramfit.cli.command import DOES_NOT_FIT, DONE, FORMAT, MODEL, SET, Call, Command
from vramfit.measure.compare import COMPILE_MODES, OPTIONS, measure
from vramfit.options.declared import ENGINE, Option

_CAP = "test_set_gpu_mem_capacity"
_SHOWN = OPTIONS | {_CAP: replace(OPTIONS[_CAP], help="Cap PyTorch's allocator at this much: 8GiB or '24 GB'.")}
COMPILE = Option(
    "compile", values.choice(*COMPILE_MODES), "MODE", "torch.compile's mode: default or reduce-overhead.", "", ENGINE
)


def run(call: Call) -> int:
    from vramfit.report.data import as_json, print_csv, print_json
    from vramfit.report.measure import measured_row, print_measurement
    from vramfit.report.streams import note

    given, output = call.options(OPTIONS), call.format
    model = call.model()
    found = measure(model, given, note, call.value(COMPILE))
    if output == "table":
        print_measurement(found)
    elif output == "json":
        print_json(as_json(found))
    else:
        print_csv([measured_row(found, call.argument, [*model.defaults, *given], call.overrides)])
        note(*found.warnings)
    return DONE if found.outcome == "ok" else DOES_NOT_FIT


COMMAND = Command(
    run,
    MODEL,
    (*_SHOWN.values(), COMPILE, SET, FORMAT),
    examples=(
        "vramfit measure HuggingFaceTB/SmolLM2-135M --method lora --dtype fp32 -s 128",
        "vramfit measure meta-llama/Llama-3.2-1B --trainer trl -s 2048 --format csv",
    ),
)
