"""Replays with and without the shortcuts that leave events out."""

import pytest

from vramfit.estimator import prepare, timeline_of
from vramfit.memory import card
from vramfit.memory.allocator import BRIEF
from vramfit.memory.replay import UNLIMITED_BYTES, Levels, replay
from vramfit.memory.thinning import thinned, with_brief
from vramfit.memory.timeline import Section
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.units import GIB


def uncached(monkeypatch, name, stand_in):
    monkeypatch.setattr(card, name, stand_in)
    monkeypatch.setattr(card, "_large_events", card._large_events.__wrapped__)


@pytest.mark.parametrize("options", [{}, {"method": "lora", "checkpointing": False, "lora_r": 128}])
def test_it_needs_what_the_whole_loop_needs(options, monkeypatch):
    model = load_model("Qwen/Qwen3-30B-A3B", ["num_layers=3", "num_experts=64"])
    job = prepare(
        model, parse_options({"versions": "transformers=4.57", "sequence_len": 4096, "padded": True, **options})
    )
    timeline = timeline_of(job)
    assert sum(len(thinned(each)) for each in timeline.step) < 0.6 * sum(len(each.events) for each in timeline.step)
    folded = replay(timeline, job.point, UNLIMITED_BYTES, release=Levels(0, 0)).used
    uncached(monkeypatch, "thinned", lambda section: section.events)
    assert folded == pytest.approx(replay(timeline, job.point, UNLIMITED_BYTES, release=Levels(0, 0)).used, rel=0.002)


def test_a_free_of_an_earlier_tensor_still_names_it():
    turn = [(0, None), (0, -1)]
    events = [*turn * 50, (0, None), (0, -2), (0, -1), *turn * 50]
    assert thinned(Section("forward", events)) == [*turn * 8, (0, -1), *turn * 8]


def test_only_a_tensor_that_sees_no_other_allocation_is_brief():
    assert with_brief([(0, None), (1, None), (2, 0), (1, -1), (0, -1)]) == [(0, None), (1, BRIEF), (2, 0), (0, -1)]
    older_goes_first = [(0, None), (0, -2), (0, -1)]
    assert with_brief(older_goes_first) == older_goes_first


@pytest.mark.parametrize("expandable", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"method": "full", "checkpointing": False}, {"method": "lora", "gpus": 2, "strategy": "fsdp2"}]
)
def test_brief_tensors_change_no_replay(options, expandable, monkeypatch):
    model = load_model("meta-llama/Llama-3.2-3B", ["num_layers=5"])
    job = prepare(model, parse_options({"sequence_len": 3000, "padded": True, "grad_accum": 2, **options}))
    timeline = timeline_of(job)

    def outcomes():
        cards = (size * GIB for size in range(2, 26, 2))
        return [replay(timeline, job.point, each, expandable=expandable, later_lengths=[700, 2900]) for each in cards]

    short = outcomes()
    uncached(monkeypatch, "with_brief", list)
    assert short == outcomes()
    assert short[0].failure and not short[-1].failure
