"""`vramfit explain MODEL`."""

from vramfit.cli.command import FORMAT, HTML, MODEL, SET, Call, Command, exit_code
from vramfit.run.options import RUN_OPTIONS


def explain(call: Call) -> int:
    from vramfit.cli.installed import installed_notes
    from vramfit.estimator import assess, prepare
    from vramfit.report.data import as_json, estimate_row, print_csv, print_json
    from vramfit.report.streams import note

    given, output, page = call.options(), call.format, call.value(HTML)
    estimate = assess(prepare(call.model(), given))
    notes = installed_notes(estimate, given)
    if page:
        from vramfit.report.html import write_estimate_page

        write_estimate_page(page, estimate, notes=notes)
    if output == "table":
        from vramfit.report.explain import print_estimate

        print_estimate(estimate, notes)
    else:
        if output == "json":
            print_json(as_json(estimate))
        else:
            print_csv([estimate_row(estimate)])
        note(*notes)
    return exit_code(estimate.verdict)


COMMAND = Command(
    explain,
    MODEL,
    (*RUN_OPTIONS.values(), SET, FORMAT, HTML),
    examples=(
        "vramfit explain meta-llama/Llama-3.1-8B --gpu T4 -r 16 -s 2048 --trainer trl",
        "vramfit explain ./config.json --method full --gpu H100 --html report.html",
    ),
)
