"""The memory_estimation_tool of Paddle's tuner, which runs `python SCRIPT --dp_degree 8 ...` and reads one number.

Paddle passes neither the global batch nor the architecture, and often no length. So `script_for` writes those into
a small script, which hands them to this module under the Python that has vramfit installed.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vramfit.cluster.parallel.history_file import COUNT_COLUMNS
from vramfit.cluster.parallel.layout import GRANULARITIES, Layout, Training
from vramfit.cluster.parallel.memory import driver_bytes, peak_of
from vramfit.errors import VramfitError, quoted
from vramfit.gpus.figures import figure
from vramfit.models.files.schema import fields_of, load_spec
from vramfit.units import MIB
from vramfit.values import Parser, boolean, choice, integer

SCHEMA = 1
_SHAPE_FLAGS = {
    "hidden_size": "model_dim",
    "num_attention_heads": "num_query_heads",
    "num_layers": "num_layers",
    "intermediate_size": "mlp_dim",
}

_SCRIPT = '''"""The memory_estimation_tool for Paddle's auto-tuner, written by vramfit. Prints MiB per GPU."""

import json
import subprocess
import sys

PYTHON = {python}  # any Python with vramfit installed
SETTINGS = {settings}

command = [PYTHON, "-m", "vramfit.cluster.parallel.paddle_tool", json.dumps(SETTINGS)]
sys.exit(subprocess.call(command + sys.argv[1:]))
'''


def script_for(training: Training, sequence_parallel: bool) -> str:
    from pprint import pformat

    settings = {
        "schema": SCHEMA,
        "spec": fields_of(training.spec),
        "sequence_len": training.sequence_len,
        "global_batch": training.global_batch,
        "flash_attention": training.flash_attention,
        "grad_dtype": training.grad_dtype,
        "sequence_parallel": sequence_parallel,
    }
    return _SCRIPT.format(python=repr(sys.executable), settings=pformat(settings, sort_dicts=False))


def estimate_mib(settings: dict[str, Any], words: Sequence[str]) -> float:
    """The peak and NCCL's buffers, since Paddle compares it with what the driver reports."""
    if settings.get("schema") != SCHEMA:
        raise VramfitError(
            "This script is from another release of vramfit. Write it again with --emit paddle-estimator."
        )
    if len(words) % 2 or not all(word.startswith("--") for word in words[::2]):
        raise VramfitError(f"Expected pairs such as --dp_degree 8, and got {quoted(' '.join(words))}.")
    flags = {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True) if value != "None"}

    def flag(name: str, parse: Parser[Any], default: Any) -> Any:
        try:
            return parse(flags[name]) if name in flags else default
        except ValueError as error:
            raise VramfitError(f"--{name} {quoted(flags[name])}: {error}") from None

    count = integer(1, 2**24)
    spec = load_spec(settings["spec"])
    for name, field in _SHAPE_FLAGS.items():
        if flag(name, count, getattr(spec, field)) != getattr(spec, field):
            raise VramfitError(
                f"--{name} is {flags[name]}, but this script is for {spec.name}, which has {getattr(spec, field)}. "
                "Write it again for the model that is being tuned."
            )
    recomputes = flag("use_recompute", boolean, False)
    layout = Layout(
        **{field: flag(name, count, 1) for name, field in COUNT_COLUMNS.items()},
        stage=flag("sharding_stage", integer(0, 3), 1),
        recompute=flag("recompute_granularity", choice(*GRANULARITIES), "full") if recomputes else "none",
        sequence_parallel=settings["sequence_parallel"],
    )
    if spec.num_layers % (layout.pipeline * layout.interleave):
        raise VramfitError(f"--pp_degree × --vpp_degree does not divide the {spec.num_layers} layers.")
    # Paddle runs only layouts whose pipeline is full, whatever batch this script was written for.
    least_batch = layout.data * layout.sharding * layout.micro_batch * layout.pipeline
    training = Training(
        spec=replace(spec, vocab_size=flag("vocab_size", count, spec.vocab_size)),
        sequence_len=flag("max_sequence_length", count, settings["sequence_len"]),
        global_batch=max(settings["global_batch"], least_batch),
        flash_attention=settings["flash_attention"],
        grad_dtype=settings["grad_dtype"],
    )
    return (peak_of(training, layout).bytes + driver_bytes(layout, figure("nccl_bytes"))) / MIB


if __name__ == "__main__":
    try:
        print(f"{estimate_mib(json.loads(sys.argv[1]), sys.argv[2:]):.2f}")
    except VramfitError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
