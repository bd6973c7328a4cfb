"""A measurement beside its prediction, and as a row to contribute."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from vramfit.errors import VramfitError
from vramfit.gpus.cards import find_card
from vramfit.measure.result import LOADING, STEPS, Measurement
from vramfit.report.terminal import VERDICT_STYLES, columns, heading, show, text
from vramfit.units import format_bytes

# The layout of measured-runs.csv, between its `model` and its results.
_OPTION_COLUMNS = (
    *("gpu", "gpus", "strategy", "method", "quant", "double_quant", "dtype", "autocast", "kbit_prep", "lora_r"),
    *("lora_targets", "lora_dropout", "adapter_dtype", "sequence_len", "batch_size", "padded", "grad_accum"),
    *("checkpointing", "optimizer", "attention", "trainer", "loss", "keep_logits", "versions"),
)
_LOOPS = {"transformers": "Trainer", "trl": "SFTTrainer", "manual": "a plain loop"}
_OF_TASKS = {"dpo": "DPOTrainer", "grpo": "GRPOTrainer"}


def print_measurement(found: Measurement) -> None:
    run = found.run
    table = columns("left", "right", "right", "right", headers=("peak", "predicted", "measured", "error"))
    rows = [(phase, size, found.measured_bytes.get(phase)) for phase, size in found.predicted_bytes.items()]
    if found.predicted_reserved_bytes:
        rows.append(("reserved", found.predicted_reserved_bytes, found.measured_reserved_bytes))
    for name, predicted, measured in rows:
        if not measured:
            cells = "not reached", ""
        elif found.failed_in and name in (found.failed_in, "reserved"):
            cells = f"over {format_bytes(measured)}", ""
        else:
            cells = format_bytes(measured), f"{predicted / measured - 1:+.2%}"
        table.add_row(name, format_bytes(predicted), *cells)
    if (guess := found.predicted_step_seconds) and (seconds := found.measured_step_seconds):
        table.add_row("one update", f"{guess:.2f} s", f"{seconds:.2f} s", f"{guess / seconds - 1:+.0%}")
    loop = _OF_TASKS.get(run.task, _LOOPS[run.trainer])
    ending = f"ran out of memory in {found.failed_in}" if found.failed_in else f"finished {STEPS} steps"
    predicted_verdict = f" The predicted verdict was {found.verdict}." if found.verdict else ""
    show(
        heading(found.model, f"{run.method}, {run.batch_size} × {run.sequence_len:,} tokens, {loop}"),
        "",
        table,
        "",
        text(
            f"The run {ending} on {run.gpu or 'the CPU'}.{predicted_verdict}",
            VERDICT_STYLES["oom" if found.failed_in else "fits"],
        ),
        text(str(run.versions), "dim"),
        *(text(f"Warning: {warning}", "yellow") for warning in found.warnings),
    )


def measured_row(found: Measurement, model: str, chosen: Iterable[str], overrides: Sequence[str]) -> dict[str, Any]:
    """A row that `vramfit batch` can read, so `model` is as typed. Options without a usual column come last."""
    run = vars(found.run)
    options = {name: run[name] for name in _OPTION_COLUMNS}
    with suppress(VramfitError):  # the driver's name for a card is longer than the table's
        options["gpu"] = options["gpu"] and find_card(options["gpu"]).name
    further = {name: run[name] for name in chosen if name not in options and name != "engine"}
    finished = found.outcome == "ok"
    notes = [f"{STEPS} steps with random weights on {found.device}", *(f"--set {each}" for each in overrides)]
    return {
        "id": "measure-" + sha256(repr((model, run, overrides, found.compile_mode)).encode()).hexdigest()[:8],
        "model": model,
        **options,
        "measured_outcome": found.outcome,
        "measured_allocated_bytes": max(found.measured_bytes.values()) if finished else None,
        "measured_reserved_bytes": found.measured_reserved_bytes if finished else None,
        "measured_includes_load": LOADING in found.measured_bytes,
        # Grade A says that the row holds every setting of a run on a GPU.
        "grade": "A" if found.device == "cuda" and not (overrides or found.compile_mode) else None,
        "source": "vramfit measure",
        "notes": "; ".join(notes),
        "measured_step_seconds": found.measured_step_seconds and round(found.measured_step_seconds, 4),
        "note_inexpressible": found.compile_mode and f"torch.compile in mode {found.compile_mode}",
        **further,
    }
