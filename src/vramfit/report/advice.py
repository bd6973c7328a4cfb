"""Fixes, limits and a diagnosis in words, for the terminal and the HTML page alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vramfit.report import wording
from vramfit.result import Estimate
from vramfit.search.fixes.advice import Advice, Fix
from vramfit.search.fixes.limits import MOST_BATCH
from vramfit.trainers import CONFIG_FORMATS
from vramfit.units import MIB, format_bytes

if TYPE_CHECKING:
    from vramfit.oom.diagnosis import Diagnosis
    from vramfit.readers.training_file import Setting

_SHARED_SEGMENTS = (2 * MIB, 20 * MIB)


@dataclass(frozen=True)
class Findings:
    """All that `explain` and `check` report beside the estimate."""

    advice: Advice = field(default_factory=Advice)
    notes: Sequence[str] = ()
    diagnosis: "Diagnosis | None" = None
    source: str = ""  # the file and its trainer
    settings: Sequence["Setting"] = ()
    lacks_gpu_count: bool = False  # the file is for several GPUs, and was estimated on one


def verdict(estimate: Estimate, findings: Findings) -> tuple[str, str]:
    if estimate.longest_fitting_len and not findings.lacks_gpu_count:
        return wording.only_if_shorter(estimate)
    headline, numbers = wording.verdict(estimate)
    if findings.lacks_gpu_count:
        headline = f"{headline.removesuffix('.')} on one GPU."
    if gpus := findings.advice.fewest_gpus:
        numbers += f" Unchanged, it fits on {gpus} GPUs: check it with --gpus {gpus}."
    return headline, numbers


def fix_outcome(fix: Fix) -> str:
    host = f", {format_bytes(fix.node_host_bytes)} of host RAM" if fix.host_bytes else ""
    return f"{format_bytes(fix.peak_bytes)}{host}" + (", still not certain" if fix.verdict == "tight" else "")


def _nested(key: str, value: object) -> str:
    from vramfit.documents.yaml_text import as_yaml

    head, _, rest = key.partition(".")
    return f"{head}: {{{_nested(rest, value)}}}" if rest else f"{head}: {as_yaml(value)}"


def fix_lines(fix: Fix, trainer: str, in_file: bool) -> list[str]:
    """What to type: YAML where the trainer has a file, and else Python's keywords."""
    as_file = in_file or trainer in CONFIG_FORMATS
    lines = [_nested(key, value) if as_file else f"{key}={value!r}" for key, value in fix.settings.items()]
    lines = list(fix.lines) or lines
    return [*lines, *(f"and {each}" if lines else each for each in fix.launch)]


def outlook(estimate: Estimate, advice: Advice) -> list[tuple[str, str]]:
    """Titled lines that follow the fixes."""
    run, spec = estimate.run, estimate.workings.job.model.spec
    lines = [("No help" if not index else "", words) for index, words in enumerate(advice.will_not_help)]
    if advice.smallest_gpu:
        lines.append(("Card", f"{advice.smallest_gpu} is the smallest known card that takes this run unchanged."))
    elif advice.searched and run.engine == "model":
        lines.append(("Card", "No known card takes this run unchanged."))
    if advice.longest_sequence_len and advice.largest_batch_size and spec:
        limit = " (the model's limit)" if advice.longest_sequence_len == spec.max_length else ""
        more = " or more" if advice.largest_batch_size == MOST_BATCH else ""
        lines += [
            ("Longest", f"{advice.longest_sequence_len:,} tokens{limit}, at batch {run.batch_size:,}."),
            ("Largest", f"Batch {advice.largest_batch_size:,}{more}, at {run.sequence_len:,} tokens."),
        ]
    return lines


NO_FIX = "No change that vramfit knows makes this run fit here."


def setting_cells(setting: "Setting") -> tuple[str, str, str, str]:
    """The option, its value, the trainer's key, and where the value came from."""
    value = setting.value
    written = " ".join(value) or "none" if isinstance(value, tuple) else str(value).lower()
    return setting.option, written, setting.key or "", setting.place or setting.source


def _request(diagnosis: "Diagnosis") -> str:
    size, tensor = format_bytes(diagnosis.message.requested_bytes), diagnosis.tensor
    if diagnosis.message.requested_bytes in _SHARED_SEGMENTS:
        return f"{size} is a segment that small tensors share, so it names none. The card was already full."
    if tensor is None and (place := diagnosis.message.frames.words):
        return (
            f"{size}. The traceback ends in {place}, and nothing there has that size in this run. "
            "Compare the trainer, the releases and the settings below with your own."
        )
    if tensor is None or diagnosis.window is None:
        return f"{size}. No tensor of this run has that size: compare the settings below with your own."
    others = diagnosis.also_matching
    also = f" Of the same size: {', '.join(others[:4])}{' and more' * (len(others) > 4)}." if others else ""
    if diagnosis.tokens:
        return f"{size}. Nothing has that size at the full length. It could be {wording.tensor(tensor)}."
    return f"{size} is {wording.tensor(tensor)}, {wording.moment(diagnosis.window)}.{also}"


def diagnosis_lines(diagnosis: "Diagnosis") -> list[tuple[str, str]]:
    message, causes = diagnosis.message, diagnosis.causes
    moment = "at that request" if diagnosis.tensor else "at its peak"
    held = (
        f"This run holds {', '.join(f'{format_bytes(size)} of {name}' for name, size in diagnosis.holders)} {moment}."
    )
    if largest := diagnosis.largest_holder:
        held += (
            f" The largest part is {format_bytes(largest.bytes)}: {wording.tensor(largest)}{wording.copies(largest)}."
        )
    lines = [("Request", _request(diagnosis)), ("Resident", held if diagnosis.holders else "Nothing yet.")]
    if message.allocated_bytes is None or diagnosis.other_processes_bytes is None:
        return [*lines, ("Unknown", "The message is cut short, so it says nothing of the cache or other processes.")]
    if diagnosis.unexplained_bytes:
        words = (
            f"PyTorch held {format_bytes(message.allocated_bytes)}: {format_bytes(diagnosis.unexplained_bytes)} more. "
            "Either the process still holds an earlier model, as notebooks do, or its settings are not these."
        )
        lines.append(("Extra", words))
    idle, others = format_bytes(message.idle_bytes or 0), format_bytes(diagnosis.other_processes_bytes)
    if "fragmentation" not in causes:
        cache = f"Not fragmentation: {idle} is cached and idle, too little for the request."
    elif len(causes) > 1:
        cache = f"{idle} is cached and idle, in pieces too small for the request. That was only the last straw."
    else:
        cache = f"Fragmentation: {idle} is cached and idle, in pieces too small for the request."
        cache += " Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    who = "Other processes" if message.own_bytes else "Other processes, or libraries outside PyTorch,"
    if "other_processes" in causes:
        rest = f"{who} hold {others}, and the request would have been met without them. See nvidia-smi."
    else:
        rest = (
            f"Not other processes: they hold at most {others}."
            if diagnosis.other_processes_bytes
            else "No other process."
        )
    return [*lines, ("Cache", cache), ("Others", rest)]
