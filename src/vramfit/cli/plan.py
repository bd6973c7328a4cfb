"""`vramfit MODEL`, which is `vramfit plan MODEL`. Without a model, what the card can take."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vramfit.cli.answer import EMIT, options_to_emit, print_emitted, set_column
from vramfit.cli.command import DOES_NOT_FIT, DONE, FORMAT, HTML, MODEL, SET, Call, Command
from vramfit.errors import VramfitError
from vramfit.options.declared import RANKING_OPTIONS, RUN_OPTIONS, Option, Run
from vramfit.report.streams import note

if TYPE_CHECKING:
    from vramfit.report.advice import Findings
    from vramfit.result import Plan

SWEPT_DEFAULTS = {
    "sequence_len": "512 up to the longest that fits; in a sweep, 16 to 32768",
    "batch_size": "the fastest that fits; in a sweep, 1 to 64",
    "lora_r": "16; in a sweep, 1 to 128",
}
_OF_ONE_MODEL = (RUN_OPTIONS["dataset"], SET, HTML, EMIT, *RANKING_OPTIONS.values())


def _as_list(option: Option) -> Option:
    if not option.swept:
        return option
    return replace(
        option,
        metavar=f"{option.metavar},…",
        default=SWEPT_DEFAULTS.get(option.name, f"{option.default}; in a sweep, both"),
    )


def _options_of(row: Run, given: dict[str, Any]) -> dict[str, Any]:
    """A row of the plan, as options that `explain` would take."""
    fixed = given | {name: getattr(row, name) for name, option in RUN_OPTIONS.items() if option.swept}
    if "lora_targets" in given:
        fixed |= dict.fromkeys(("lora_embed", "lora_attn", "lora_mlp"))
    return {name: value for name, value in fixed.items() if value is not None}


def _findings(found: "Plan", given: dict[str, Any]) -> "Findings":
    """Fixes for the nearest miss."""
    from vramfit.readers.described import varying
    from vramfit.report.advice import Findings
    from vramfit.search.fixes.finder import advise

    if (miss := found.nearest_miss) is None:
        return Findings()
    options = _options_of(miss.run, given | dict(found.chosen)) | {"grad_accum": miss.run.grad_accum}
    options = {name: value for name, value in options.items() if name != "effective_batch" or name in given}
    return Findings(advise(miss, varying(miss.workings.job, options, worded=True)))


def _print_data(call: Call, found: "Plan") -> None:
    from vramfit.report.data import ESTIMATE_COLUMNS, as_json, estimate_row, print_csv, print_json

    if call.format == "json":
        print_json(as_json(found))
    else:
        changed = set_column(call)
        print_csv((estimate_row(each) | changed for each in found.configs), (*ESTIMATE_COLUMNS, *changed))
        note(*found.warnings)


def _planned_stage(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    """The config is that of the plan's own strategy, where that is DeepSpeed's."""
    from vramfit.search.planner import Planner

    is_open = given.get("gpus", 1) > 1
    row = is_open and Planner(call.model(), {name: given[name] for name in given.keys() - {"strategy"}}).recommended()
    if not row or not row.job.run.strategy.startswith("zero"):
        return {}
    return {"strategy": row.job.run.strategy, "cpu_offload": row.job.run.cpu_offload}


def _sharded_instead(
    call: Call, given: dict[str, Any], ranking: dict[str, Any]
) -> tuple["Plan", dict[str, Any]] | None:
    """A file that a launcher starts cannot split the layers over the cards, so it shards them, where that fits."""
    from vramfit.readers.emit.files import takes_launcher
    from vramfit.search import recommend

    for strategy in ("fsdp2", "zero3") if takes_launcher(call.value(EMIT)) else ():
        options = given | {"strategy": strategy}
        with suppress(VramfitError):  # a trainer may lack one of them
            if (found := recommend.plan(call.model(), options, ranking, trainers=bool(call.value(HTML)))).configs:
                return found, options
    return None


def _overview(call: Call) -> int:
    from vramfit.gpus.capacity import capacity_for
    from vramfit.report.data import ESTIMATE_COLUMNS, as_json, estimate_row, print_csv, print_json
    from vramfit.report.overview import command, print_overview
    from vramfit.search.overview import overview

    given = call.options()
    if capacity_for(given.get("gpu"), given.get("test_set_gpu_mem_capacity")).free_bytes is None:
        raise VramfitError(f"`vramfit plan` needs MODEL, or --gpu NAME to list what a card can train. {MODEL.help}")
    if own := next((each for each in _OF_ONE_MODEL if call.raw.get(each.name)), None):
        raise VramfitError(f"{own.flag} needs MODEL. Without it, `vramfit --gpu NAME` lists what the card can train.")
    found = overview(given, verdict_only=call.format == "table")
    typed = {name: ",".join(value) if isinstance(value, list) else value for name, value in call.raw.items()}
    typed = {name: value for name, value in typed.items() if name in RUN_OPTIONS and value}
    commands = [command(each, typed) for each in found.models]
    if call.format == "json":
        print_json(as_json(found) | {"commands": commands})
    elif call.format == "csv":
        print_csv(map(estimate_row, found.models), ESTIMATE_COLUMNS)
    elif found.models:
        print_overview(found, typed)
    if not found.models:
        note("No current model of the main families trains here. `vramfit models` lists smaller and older ones.")
    return DONE if found.models else DOES_NOT_FIT


def plan(call: Call) -> int:
    if not call.argument.strip():
        return _overview(call)
    from vramfit.report.advice import Findings
    from vramfit.report.plan import print_plan
    from vramfit.report.recommended import print_rows, print_trainers_and_notes, why_empty
    from vramfit.search import recommend

    given, ranking = options_to_emit(call, call.options(sweep=True)), call.options(RANKING_OPTIONS)
    if call.value(EMIT) == "deepspeed" and not call.raw.get("strategy"):
        given |= _planned_stage(call, given)
    is_table, page = call.format == "table" and not call.value(EMIT), call.value(HTML)
    # With a page to write, nothing is printed until that has worked.
    found = recommend.plan(
        call.model(),
        given,
        ranking,
        print_rows if is_table and not page else None,
        trainers=bool(page) or not call.value(EMIT),
    )
    if call.value(EMIT) and "strategy" not in given and found.configs and found.configs[0].run.strategy == "split":
        found, given = _sharded_instead(call, given, ranking) or (found, given)
    advised = found.nearest_miss and (page or (is_table and found.sort == "recommended"))
    findings = _findings(found, given) if advised else Findings()
    if page:
        from vramfit.report.html import write_plan_page
        from vramfit.search.sweep import heat_map

        write_plan_page(page, found, heat_map(found), findings)
    certain = [each for each in found.configs if each.verdict == "fits"]
    if is_table and found.sort == "recommended":
        if page:
            print_rows(found)
        print_trainers_and_notes(found, findings)
    elif is_table:
        print_plan(found, named_targets="lora_targets" in given)
    elif not call.value(EMIT):
        _print_data(call, found)
    elif found.configs:
        print_emitted(call, (certain or found.configs)[0], given, Findings())
    if found.nearest_miss and not is_table:
        note(" ".join(why_empty(found, found.nearest_miss)))
    return DONE if certain else DOES_NOT_FIT


COMMAND = Command(
    plan,
    replace(MODEL, required=False, help=f"{MODEL.help} Without it, the largest models that the card can train."),
    (*map(_as_list, RUN_OPTIONS.values()), SET, *RANKING_OPTIONS.values(), FORMAT, HTML, EMIT),
    examples=(
        "vramfit --gpu 3090",
        "vramfit meta-llama/Llama-3.1-8B --gpu 4090",
        "vramfit Qwen/Qwen3-8B --gpu T4 --dataset chats.jsonl --emit trl > train.yaml",
        "vramfit google/gemma_2b --gpu L4 -r 16,64 -s 2k,4k --sort tokens",
    ),
)
