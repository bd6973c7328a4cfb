"""`vramfit gpus`."""

from vramfit.cli.command import DONE, FORMAT, Call, Command

_FIELDS = (
    *("generation", "total_bytes", "context_bytes", "free_bytes", "source", "context_source", "is_observed", "unified"),
)


def gpus(call: Call) -> int:
    from vramfit.gpus.cards import RATES, all_cards
    from vramfit.report import listings

    output = call.format
    rows = [
        {
            "name": card.name,
            "capability": ".".join(map(str, card.capability)),
            **{name: getattr(card, name) for name in _FIELDS},
            **{name: getattr(card, name) or None for name in (*RATES, "rates_source", "target", "note")},
            "runtime": card.architecture.runtime.name,
        }
        for card in all_cards()
    ]
    hint = "* is derived from the advertised size, and errs low. --vram gives your own figure, or another card's."
    listings.print_rows(rows, output, listings.CARD_COLUMNS, hint)
    return DONE


COMMAND = Command(gpus, None, (FORMAT,))
