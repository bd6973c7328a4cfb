"""What runs in a process of its own, since it touches CUDA: one case, or a look at the card.

python -m benchmarks.gpu.worker REQUEST ANSWER     # two JSON files
"""

import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from vramfit.gpus.capacity import capacity_for
from vramfit.measure.compare import OPTIONS, measure
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.report.data import csv_cell
from vramfit.report.measure import measured_row


def card():
    """None unless torch itself can use one: the driver also shows a card to a build without CUDA."""
    import torch

    found = capacity_for(None, None) if torch.cuda.is_available() else None
    return {"card": asdict(found) if found and found.free_bytes else None}


def row(model, overrides, options, compile_mode):
    given = parse_options(options, OPTIONS)
    found = measure(load_model(model, overrides), given, compile_mode=compile_mode)
    predicted = {
        "note_predicted_verdict": found.verdict,
        "note_predicted_bytes": max(found.predicted_bytes.values()),
        "note_predicted_reserved_bytes": found.predicted_reserved_bytes,
        "note_predicted_step_seconds": found.predicted_step_seconds and round(found.predicted_step_seconds, 4),
        "note_failed_in": found.failed_in,
        # Where loading is the highest peak, the row's own figure says nothing of the steps.
        "note_phases": {
            phase: {"predicted": size, "measured": found.measured_bytes.get(phase)}
            for phase, size in found.predicted_bytes.items()
        },
    }
    cells = measured_row(found, model, given, overrides) | predicted
    return {"row": {name: csv_cell(value) for name, value in cells.items()}}


def main(request_file, answer_file):
    request = json.loads(Path(request_file).read_text(encoding="utf-8"))
    try:
        answer = row(**request) if request else card()
    except Exception as error:
        traceback.print_exc()
        answer = {"error": " ".join(str(error).split()) or type(error).__name__}
    Path(answer_file).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
