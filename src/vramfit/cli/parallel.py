"""`vramfit parallel MODEL`."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vramfit.cli.command import DOES_NOT_FIT, DONE, FORMAT, MODEL, SET, Call, Command
from vramfit.cluster.inputs import decoder_spec, known_capacity, model_warnings, with_carried
from vramfit.cluster.parallel.options import (
    PADDLE_TOOL,
    PARALLEL_OPTIONS,
    hardware_of,
    rate_warnings,
    settled,
    space_of,
    training_of,
)
from vramfit.cluster.parallel.patterns import parse_name
from vramfit.doubt import unmatched_names
from vramfit.errors import VramfitError, quoted
from vramfit.report.streams import note

if TYPE_CHECKING:
    from vramfit.cluster.parallel.layout import Layout
    from vramfit.cluster.parallel.space import Space
    from vramfit.models.spec import ModelSpec


def _print_paddle_tool(spec: "ModelSpec", options: Mapping[str, Any]) -> int:
    from vramfit.cluster.parallel.paddle_tool import script_for
    from vramfit.gpus.capacity import Capacity

    # Paddle has the limit, so a card only says which kernels there are.
    capacity = known_capacity(options)[0] if "gpu" in options else Capacity("none", None)
    sys.stdout.write(script_for(training_of(spec, options, capacity), options.get("sequence_parallel") == (True,)))
    return DONE


def _asked_about(name: str, space: "Space") -> "Layout":
    try:
        return parse_name(name, space.plainest, space.gpus, space.training.refined_operators, space.custom)
    except ValueError as error:
        raise VramfitError(f"--why {quoted(name)}: {error}") from None


def parallel(call: Call) -> int:
    from vramfit.cluster.parallel.history_file import read_history
    from vramfit.cluster.parallel.search import Search, caveats, run_search, shortlist, why
    from vramfit.report import parallel as report

    given = call.options(PARALLEL_OPTIONS)
    output, model = call.format, call.model()
    options = settled(with_carried(model, given, PARALLEL_OPTIONS))
    spec, engine = decoder_spec(model, "parallel", any_layers=False), options.get("emit")
    if engine == PADDLE_TOOL:
        return _print_paddle_tool(spec, options)
    capacity, free_bytes = known_capacity(options)
    space = space_of(training_of(spec, options, capacity), options)
    asked = _asked_about(options["why"], space) if "why" in options else None
    history = read_history(options["history"], space, options.get("history_metric")) if "history" in options else None
    search = Search(
        space=space,
        hardware=hardware_of(options, capacity),
        capacity_bytes=free_bytes,
        communicator_bytes=capacity.most_communicator_bytes,
        headroom=options["headroom"],
        runs=history.runs if history else None,
        keep_slower=options["keep_slower"],
    )
    outcome = run_search(search)
    warnings = model_warnings(model, options["sequence_len"]) + (history.warnings if history else [])
    warnings += caveats(search, outcome) + rate_warnings(given, capacity)

    harmless = options.get("harmless") or ()
    uncertain = [doubt.words for doubt in model.doubts if not doubt.is_named_by(harmless)]
    warnings += unmatched_names(harmless, model.doubts)
    warnings += [f"Not certain. {reason}" for reason in uncertain]
    if asked:
        answer = why(asked, search, outcome)
        report.print_why(answer, output, warnings)
        return DONE if answer.kept and not uncertain else DOES_NOT_FIT
    if not engine:
        count = options["num_configs"]
        shown = outcome.ranked[:count] if options["plain_ranking"] else shortlist(outcome.ranked, count)
        report.print_search(model.name, capacity.card, search, outcome, shown, output, warnings)
    elif outcome.ranked:
        report.print_settings(engine, search, outcome, warnings)
    if not outcome.ranked:
        note(report.nothing_left(outcome))
    return DONE if outcome.ranked and not uncertain else DOES_NOT_FIT


COMMAND = Command(
    parallel,
    MODEL,
    (*PARALLEL_OPTIONS.values(), SET, FORMAT),
    examples=(
        "vramfit parallel meta-llama/Llama-3.1-70B --gpu H100 --gpus 64 --global-batch 256 -s 8192",
        "vramfit parallel meta-llama/Llama-3.1-8B --gpu A100-80GB --gpus 8 --global-batch 64 -s 4096 --emit megatron",
    ),
)
