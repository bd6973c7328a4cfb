"""`vramfit spec MODEL`."""

from dataclasses import replace

from vramfit import values
from vramfit.cli.command import DONE, FORMAT, MODEL, SET, Call, Command
from vramfit.errors import VramfitError
from vramfit.report.streams import note

_JSON_ONLY = replace(FORMAT, parse=values.choice("json"), help="A spec is always json.", default="")


def spec(call: Call) -> int:
    from vramfit.models.files.spec_file import dump_spec

    call.value(_JSON_ONLY)
    model = call.model()
    if model.spec is None:
        raise VramfitError(f"{model.name} has no spec. {model.unmodelled} `vramfit explain` can still trace it.")
    print(dump_spec(model.spec), end="")
    note(*model.warnings)
    if model.saved_as:
        note(f"{model.name} is {model.saved_as}. Its spec is sized with the family's usual head instead.")
    return DONE


COMMAND = Command(
    spec, MODEL, (SET, _JSON_ONLY), examples=("vramfit spec google/gemma_2b --set num_layers=9 > half.json",)
)
