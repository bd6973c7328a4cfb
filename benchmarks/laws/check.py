"""The laws. Each yields what breaks it, in words."""

from collections import Counter
from itertools import accumulate, chain
from unittest import mock

from benchmarks.laws.floor import floor_of, is_reached
from vramfit.estimator import assess
from vramfit.memory.peaks import Pricer, with_frees
from vramfit.memory.thinning import thinned
from vramfit.memory.timeline import Section, live_counts
from vramfit.peak_model import engine
from vramfit.peak_model.core import autograd
from vramfit.trial import Trial


def frees_only_what_is_live(timeline):
    """The replay would crash on this, but only where the tensor is large."""
    live = [0] * len(timeline.kinds)
    for section in timeline.loading + timeline.first_step + timeline.step:
        for kind, position in section.events:
            if position is not None and not -live[kind] <= position < live[kind]:
                yield f"freed: {timeline.kinds[kind].label} in {section.window}, which is not there"
                return
            live[kind] += 1 if position is None else -1
    if left := [timeline.kinds[kind].label for kind, count in live_counts(timeline.step).items() if count]:
        yield f"unbalanced: a steady step changes the number of {left}"


def holds_the_floor(job, timeline, peaks):
    floor, held = floor_of(job), Counter()
    for card in (timeline, *timeline.others):
        sizes = Pricer(card).sizes(job.point)
        for kind, count in live_counts(card.loading + card.first_step).items():
            held[card.kinds[kind].category] += count * sizes[kind]
    lasting = floor.weights + floor.optimizer
    counts = {
        "weights": (held["weights"] + held["adapters"], floor.weights),
        "optimizer state": (held["optimizer"], floor.optimizer),
        **{name: (peak, lasting) for name, peak in peaks.items()},
        "quantization": (peaks["quantization"], floor.weights),
        "optimizer_step": (peaks["optimizer_step"], sum(floor)),
    }
    yield from (f"floor: {name} has {got:,} of {least:,} bytes" for name, (got, least) in counts.items() if got < least)


def unfolded(job):
    """The timeline with every layer run, and the trained parameters that got no gradient in it."""
    missed, reached = [], set()
    store, finish = autograd._store, engine._finished

    def stored(tape, edge, leaf):
        if leaf.gradients[0]:
            reached.add(id(leaf))
        store(tape, edge, leaf)

    def finished(network):
        missed.extend(
            f"{weights.module.group} {weights.module.path}: {each.label}"
            for weights, _ in network.counted()
            for each in weights.trainable()
            if id(each.node) not in reached
        )
        return finish(network)

    with mock.patch.object(autograd, "_store", stored), mock.patch.object(engine, "_finished", finished):
        return engine.simulate(job, fold=False)[1], missed


def folds_layers_exactly(peaks, whole_peaks):
    if differences := {
        name: peaks.get(name, 0) - peak for name, peak in whole_peaks.items() if peaks.get(name) != peak
    }:
        yield f"folded layers: the peaks are off by {differences}"


def folds_experts_exactly(job, timeline):
    """The replay drops the middle turns of a loop over experts, which must leave its highest and last levels."""
    pricer = Pricer(timeline)
    signed = with_frees(pricer.sizes(job.point))

    def levels(section):
        each = list(accumulate(pricer.changes(section, signed), initial=0))
        return max(each), each[-1]

    for section in dict.fromkeys(timeline.step):
        if (events := thinned(section)) is not section.events:
            folded, whole = levels(Section(section.window, events)), levels(section)
            if folded != whole:
                yield f"folded experts: {section.window} reaches {folded}, not {whole}"


def peaks_by_card(job, timeline):
    return [Pricer(card).peaks(job.point) for card in (timeline, *timeline.others)]


def broken_laws(job):
    """A crash is raised."""
    timeline = engine.simulate(job.at(job.point))[1]
    if broken := list(frees_only_what_is_live(timeline)):
        return broken
    assess(job, Trial(job, timeline, job.point))
    peaks = peaks_by_card(job, timeline)
    whole, without_gradient = unfolded(job.at(job.point))
    if missed := sorted({name for name in without_gradient if is_reached(name, job)}):
        broken.append(f"no gradient: {missed}")
    return [
        *broken,
        *holds_the_floor(job, timeline, sum(map(Counter, peaks), Counter())),
        *chain(*map(folds_layers_exactly, peaks, peaks_by_card(job, whole))),
        *folds_experts_exactly(job, timeline),
    ]
