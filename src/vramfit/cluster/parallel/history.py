"""The history rules of Paddle's auto-tuner: what earlier runs say about layouts that were never run."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from vramfit.cluster.parallel.layout import RECOMPUTE, Layout
from vramfit.cluster.parallel.space import Space

Outcome = Literal["ran", "oom", "failed"]


class PastRun(NamedTuple):
    line: int
    layout: Layout
    outcome: Outcome
    global_batch: int | None = None

    def is_for(self, space: Space) -> bool:
        gpus = self.layout.data * self.layout.tensor * self.layout.pipeline * self.layout.sharding
        return gpus == space.gpus and self.global_batch in (None, space.training.global_batch)


class Inference(NamedTuple):
    rule: str
    outcome: Outcome  # of the run that it follows from; "ran" means that this layout is assumed slower
    line: int

    @property
    def reason(self) -> str:
        if self.rule == OVERLAP_RULE:
            return "an overlap trial needs an earlier run of the same layout, sharding aside, that gave a metric"
        if self.rule == MEASURED_RULE:
            return f"it ran out of memory on line {self.line} of the history"
        guess = "to run out of memory, like" if self.outcome == "oom" else "to be slower than"
        return f"it is assumed {guess} the run on line {self.line} of the history"


Comparison = Callable[[Layout, Layout, Space], bool]  # the known layout, then the one in question


class HistoryRule(NamedTuple):
    name: str
    differs: tuple[str, ...]  # the two layouts are the same in all else
    oom: Comparison | None
    slower: Comparison | None


def _more_tensor(known: Layout, other: Layout, space: Space) -> bool:
    same_product = known.tensor * known.pipeline == other.tensor * other.pipeline
    return same_product and known.tensor > other.tensor and other.recompute == "none"


def _level(layout: Layout) -> int:
    return RECOMPUTE.index(layout.recompute)


def _recomputes_more(known: Layout, other: Layout, space: Space) -> bool:
    return known.recompute == other.recompute == "full" and known.refined < other.refined


def _recomputes_less(known: Layout, other: Layout, space: Space) -> bool:
    return (known.recompute == "none" and any(other.refined)) or _recomputes_more(other, known, space)


def _earlier_custom_value(known: Layout, other: Layout, space: Space) -> bool:
    changes = [each for each in zip(space.custom, known.custom, other.custom, strict=True) if each[1] != each[2]]
    return len(changes) == 1 and all(
        name in space.fastest_first and old in space.custom[name][: space.custom[name].index(new)]
        for name, old, new in changes
    )


MEASURED_RULE = "H0 measured"
OVERLAP_RULE = "H6 overlap"
HISTORY_RULES = (
    HistoryRule("H1 tensor", ("tensor", "pipeline"), _more_tensor, None),
    # Fewer chunks keep more activations, except that the plain schedule keeps fewest of all.
    HistoryRule("H2 interleave", ("interleave",), lambda a, b, _: a.interleave > b.interleave > 1, None),
    HistoryRule(
        "H3 micro-batch",
        ("micro_batch",),
        lambda a, b, _: a.micro_batch < b.micro_batch,
        lambda a, b, _: a.micro_batch > b.micro_batch,
    ),
    HistoryRule("H4 stage", ("stage",), lambda a, b, _: a.stage > b.stage, lambda a, b, _: a.stage < b.stage),
    HistoryRule(
        "H5 recompute", ("recompute",), lambda a, b, _: _level(a) > _level(b), lambda a, b, _: _level(a) < _level(b)
    ),
    HistoryRule("H7 refined", ("recompute", "refined"), _recomputes_more, _recomputes_less),
    HistoryRule("H8 custom", ("custom",), None, _earlier_custom_value),
)


@cache
def _all_but(*fields: str) -> Callable[[Layout], tuple[Any, ...]]:
    return attrgetter(*(name for name in Layout._fields if name not in fields))


def _recorder(runs: Sequence[PastRun]) -> Callable[[Layout], Layout]:
    """A layout as far as the history tells layouts apart.

    It does not say whether the sequence was split, an unsharded run has no stage, and unless it has overlap
    trials its runs speak for every setting of that.
    """
    has_trials = any(run.layout.overlap is not None for run in runs)
    return lambda layout: layout._replace(
        stage=layout.zero_stage or 1, sequence_parallel=False, overlap=has_trials and bool(layout.overlap)
    )


def runs_of(layouts: Sequence[Layout], runs: Sequence[PastRun], space: Space) -> dict[Layout, PastRun]:
    """The latest run of each layout that has one."""
    recorded = _recorder(runs)
    latest = {recorded(run.layout): run for run in runs if run.is_for(space)}
    return {layout: run for layout in layouts if (run := latest.get(recorded(layout)))}


def infer(
    layouts: Sequence[Layout], runs: Sequence[PastRun], space: Space, *, keep_slower: bool = False
) -> dict[Layout, Inference]:
    """The layouts that the runs rule out. One that is ruled out counts as evidence against others in its turn."""
    recorded = _recorder(runs)
    keys = {layout: recorded(layout) for layout in layouts}
    measured = {recorded(run.layout): run for run in runs if run.is_for(space)}
    pending = [key for key in dict.fromkeys(keys.values()) if key not in measured or measured[key].outcome == "failed"]
    found = {key: Inference(MEASURED_RULE, "oom", run.line) for key, run in measured.items() if run.outcome == "oom"}

    alike: dict[str, dict[tuple[Any, ...], list[Layout]]] = {}
    for rule in HISTORY_RULES:
        alike[rule.name], rest = defaultdict(list), _all_but(*rule.differs)
        for key in pending:
            alike[rule.name][rest(key)].append(key)

    outcomes: tuple[Outcome, ...] = ("oom",) if keep_slower else ("oom", "ran")
    for outcome in outcomes:
        rules = [
            (rule, follows) for rule in HISTORY_RULES if (follows := rule.oom if outcome == "oom" else rule.slower)
        ]
        evidence = deque((key, run.line) for key, run in measured.items() if run.outcome == outcome)
        while evidence:  # each layout joins at most once
            known, line = evidence.popleft()
            for rule, follows in rules:
                for other in alike[rule.name].get(_all_but(*rule.differs)(known), ()):
                    if other not in found and follows(known, other, space):
                        found[other] = Inference(rule.name, outcome, line)
                        evidence.append((other, line))

    inferred = {layout: found[key] for layout, key in keys.items() if key in found}
    unsettled = set(pending)
    return _unproven_overlap_trials([layout for layout, key in keys.items() if key in unsettled], runs) | inferred


def _unproven_overlap_trials(layouts: Sequence[Layout], runs: Sequence[PastRun]) -> dict[Layout, Inference]:
    rest = _all_but("sharding", "sequence_parallel", "overlap", "refined", "custom")
    earliest = {rest(run.layout): run for run in reversed(runs)}
    trials = {each: earliest.get(rest(each)) for each in layouts if each.overlap is not None and each.sharding > 1}
    return {
        layout: Inference(OVERLAP_RULE, "failed", run.line if run else 0)
        for layout, run in trials.items()
        if run is None or run.outcome != "ran"
    }
