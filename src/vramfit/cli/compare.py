"""`vramfit compare MODEL`."""

from vramfit.cli.command import DOES_NOT_FIT, DONE, FORMAT, MODEL, SET, Call, Command
from vramfit.search.compare import COMPARE_OPTIONS, compare


def run(call: Call) -> int:
    from vramfit.report.data import as_json, estimate_row, print_csv, print_json
    from vramfit.report.streams import note

    given, output = call.options(COMPARE_OPTIONS), call.format
    found = compare(call.model(), given, verdict_only=output == "table")
    if output == "table":
        from vramfit.report.compare import print_comparison

        print_comparison(found)
    elif output == "json":
        print_json(as_json(found))
    else:
        print_csv(map(estimate_row, found.cards))
        note(*found.warnings)
    return DONE if any(each.verdict == "fits" for each in found.cards) else DOES_NOT_FIT


COMMAND = Command(
    run,
    MODEL,
    (*COMPARE_OPTIONS.values(), SET, FORMAT),
    examples=(
        "vramfit compare meta-llama/Llama-3.1-70B -s 4k",
        "vramfit compare Qwen/Qwen3-8B --method full --gpu L40S,H100,8xH100",
        "vramfit compare Qwen/Qwen3-8B --dataset chats.jsonl --price L4=0.8,H100=2.5",
    ),
)
