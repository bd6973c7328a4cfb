"""What accelerate's AlignDevicesHook copies between the cards of a split model."""

from collections.abc import Sequence

from vramfit.peak_model.core.tape import Edge, Tensor


def moved(x: Tensor, card: int) -> Tensor:
    """x.to(card). What follows runs on that card, and the gradient returns to where x lies."""
    tape, source = x.tape, x.storage.kind.card
    tape.card = card
    if source == card:
        return x
    with tape.changed(card=source):
        node = tape.record([x], _sent_back)
    copy = tape.new(x.label, x.shape, x.dtype, layout=x.layout)
    copy.node = node
    return copy


def _sent_back(edges: Sequence[Edge], gradient: Tensor) -> list[Tensor | None]:
    return [gradient.tape.gradient(edges[0], layout=gradient.layout)]
