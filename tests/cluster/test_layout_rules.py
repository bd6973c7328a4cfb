"""The static and history rules, on layouts written by name."""

from dataclasses import replace
from itertools import product

import pytest

from benchmarks.cluster import megatron_gpt
from vramfit.cluster.parallel.grid import valid_layouts
from vramfit.cluster.parallel.history import PastRun, infer
from vramfit.cluster.parallel.layout import Layout, Training
from vramfit.cluster.parallel.patterns import parse_name, parse_pattern
from vramfit.cluster.parallel.rules import broken_rules
from vramfit.cluster.parallel.space import Space

TRAINING = Training(
    spec=megatron_gpt(36, 1280, 20, 50257, 510), sequence_len=510, global_batch=48, refined_operators=("a", "b")
)
SPACE = Space(training=TRAINING, gpus=8, custom={"fuse": ("on", "off")}, fastest_first=("fuse",))


def named(name, space=SPACE):
    return parse_name(name, space.plainest, space.gpus, space.training.refined_operators, space.custom)


@pytest.mark.parametrize(
    ("name", "changes", "rule"),
    [
        ("mp4", {}, None),  # the vocabulary is padded
        ("mp8", {}, "S1 tensor"),
        ("mp4_sp1", {}, "S1 tensor"),
        ("mp2_sp1", {}, None),
        ("mp4", {"pinned": {"tensor": (1, 2)}}, "S1 tensor"),
        ("pp8", {}, "S2 pipeline"),
        ("pp4", {"gpus_per_node": 4}, "S2 pipeline"),
        ("pp4", {"gpus_per_node": 4, "pinned": {"pipeline": (4,)}}, None),
        ("pp4_vpp3", {}, None),
        ("pp4_vpp2", {}, "S3 interleave"),
        ("pp2_vpp3", {}, "S3 interleave"),
        ("pp4_vpp3_mbs4", {}, "S3 interleave"),
        ("mbs4", {}, "S4 batch"),
        ("pp4_mbs8", {}, "S4 batch"),
        ("pp2_sharding2_stage2", {}, "S5 sharding"),
        ("pp2_sharding2_stage1", {}, None),
        ("stage2", {}, "S5 sharding"),
        ("stage2", {"patterns": (parse_pattern("stage1"),)}, None),
        ("recompute0_granularity2", {}, "S6 recompute"),
        ("dp2_mp2", {}, "S7 gpu count"),
        ("mp2_sharding2", {"patterns": (parse_pattern("mp*_stage*"), parse_pattern("pp4"))}, "S9 pattern"),
        ("mp2", {"patterns": (parse_pattern("mp*_stage*"),)}, None),
        ("mp4_mbs12", {"patterns": (parse_pattern("mbs12"),)}, "S9 pattern"),
        ("mp4_mbs1", {"patterns": (parse_pattern("mbs12"),)}, None),
        ("pp4_recompute1,a=9,b=3", {}, None),
        ("pp4_recompute1,a=8,b=3", {}, "S10 refined"),
        ("pp4_recompute1,a=10", {}, "S10 refined"),
        ("pp4_granularity1,a=1", {}, "S10 refined"),
        ("recompute1,a=1", {}, "S10 refined"),
        ("sharding8_stage2", {"engine": "megatron"}, "E1 engine"),
        ("dp8", {"engine": "deepspeed"}, "E1 engine"),
        ("sharding4", {"engine": "deepspeed"}, "E1 engine"),
    ],
)
def test_static_rules(name, changes, rule):
    assert next(iter(broken_rules(named(name), replace(SPACE, **changes))), None) == rule


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"patterns": (parse_pattern("mp*_recompute0"), parse_pattern("stage1_pp1")), "gpus_per_node": 2},
        {"engine": "deepspeed", "pinned": {"overlap": (False, True), "data": (1, 4), "stage": (3, 1)}},
        {"operators": ("a", "b"), "custom": {"x": ("1", "2")}, "pinned": {"tensor": (1,), "stage": (1,)}},
    ],
)
def test_cutting_branches_equals_checking_every_point(changes):
    changes = dict(changes)
    operators = changes.pop("operators", ())
    training = Training(spec=megatron_gpt(4, 64, 2, 99, 8), sequence_len=8, global_batch=4, refined_operators=operators)
    space = Space(training=training, gpus=4, **changes)
    axes = {name: values for name, values in space.candidates.items() if name != "data"}
    axes["refined"] = list(product(*map(space.counts_of, operators)))
    axes["custom"] = list(product(*space.custom.values()))
    points = [Layout(**dict(zip(axes, values, strict=True))).filling(4) for values in product(*axes.values())]
    layouts, tally = valid_layouts(space)
    assert layouts and set(layouts) == {layout for layout in points if not broken_rules(layout, space)}
    assert len(points) == tally.considered == len(layouts) + sum(tally.removed.values())
    assert all(named(space.name(layout), space) == layout for layout in layouts)


@pytest.mark.parametrize(
    ("earlier", "outcome", "pending", "rule"),
    [
        ("mp4", "oom", "mp4", "H0 measured"),
        ("mp4", "oom", "mp2_pp2", "H1 tensor"),
        ("mp4_recompute1", "oom", "mp2_pp2_recompute1", None),
        ("pp4_vpp9", "oom", "pp4_vpp3", "H2 interleave"),
        ("pp4_vpp3", "oom", "pp4", None),
        ("mbs2", "oom", "mbs3", "H3 micro-batch"),
        ("mbs3", "oom", "mbs2", None),
        ("mbs3", "ran", "mbs2", "H3 micro-batch"),
        ("mbs3", "failed", "mbs2", None),
        ("sharding4_stage2", "oom", "sharding4_stage1", "H4 stage"),
        ("sharding4_stage2", "ran", "sharding4_stage3", "H4 stage"),
        ("sharding4_stage2", "ran", "sharding4_stage1", None),
        ("granularity1", "oom", "granularity2", "H5 recompute"),
        ("granularity1", "ran", "granularity0", "H5 recompute"),
        ("sharding2", "ran", "dp4_sharding2_overlap1", None),
        ("sharding2", "failed", "dp4_sharding2_overlap1", "H6 overlap"),
        ("pp2_recompute1,a=3", "oom", "pp2_recompute1,a=5", "H7 refined"),
        ("pp2_recompute1,a=5", "ran", "pp2_recompute1,a=3", "H7 refined"),
        ("pp2", "ran", "pp2_recompute1,a=3", "H7 refined"),
        ("mp2,fuse=on", "ran", "mp2,fuse=off", "H8 custom"),
        ("mp2,fuse=off", "ran", "mp2,fuse=on", None),
    ],
)
def test_history_rules(earlier, outcome, pending, rule):
    found = infer([named(pending)], [PastRun(2, named(earlier), outcome)], SPACE)
    assert [each.rule for each in found.values()] == ([rule] if rule else [])


def test_a_pruned_layout_is_evidence_in_its_turn():
    between, far = named("mbs2_recompute1"), named("mbs2")
    runs = [PastRun(7, named("mbs1_recompute1"), "oom")]
    assert infer([far], runs, SPACE) == {}
    assert infer([between, far], runs, SPACE)[far] == ("H5 recompute", "oom", 7)
