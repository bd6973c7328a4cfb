"""Results of Paddle's tuner and of the published formulas. The other files here hold the twins."""

from dataclasses import replace

import pytest

from benchmarks.cluster import MEASURED, megatron_gpt
from vramfit.cluster.parallel.activations import kept_bytes
from vramfit.cluster.parallel.grid import valid_layouts
from vramfit.cluster.parallel.history import PastRun, infer
from vramfit.cluster.parallel.layout import Layout, Training
from vramfit.cluster.parallel.patterns import parse_pattern
from vramfit.cluster.parallel.rules import broken_rules
from vramfit.cluster.parallel.space import Space
from vramfit.cluster.parallel.weights import stage_parameters, state_bytes

DEGREES = ("data", "tensor", "pipeline", "interleave", "sharding", "stage", "micro_batch")
TECHNIQUES = {
    "none": {},
    "tensor": {},
    "tensor_sequence": {"sequence_parallel": True},
    "tensor_selective": {"recompute": "core_attn"},
    "tensor_sequence_selective": {"sequence_parallel": True, "recompute": "core_attn"},
    "full_recompute": {"recompute": "full"},
}


def training_of(reference, case):
    model = reference["models"][case["model"]]
    return Training(
        spec=megatron_gpt(*(model[key] for key in ("layers", "hidden", "heads", "vocab", "sequence"))),
        sequence_len=model["sequence"],
        global_batch=case["global_batch"],
        flash_attention=False,
        refined_operators=tuple(case.get("refined_operators", ())),
    )


def layout_of(case, key="layout"):
    written = case[key]
    idle = not written["recompute"] and written["granularity"] != "full"
    return Layout(
        **{name: written[name] for name in DEGREES},
        recompute=written["granularity"] if written["recompute"] else "none",
        idle_granularity=written["granularity"] if idle else None,
        sequence_parallel=case.get("sequence_parallel", False),
        refined=tuple(written[name] for name in case.get("refined_operators", ())),
        custom=tuple(written[name] for name in case.get("custom_search_dim", ())),
    )


def space_of(reference, case, **pinned):
    custom = case.get("custom_search_dim", {})
    return Space(
        training=training_of(reference, case),
        gpus=case["gpus"],
        gpus_per_node=case["gpus"] // case.get("nodes", 1),
        pinned={"sequence_parallel": (case.get("sequence_parallel", False),), **case.get("allowed", {}), **pinned},
        patterns=tuple(map(parse_pattern, case.get("forbidden_patterns", ()))),
        custom={name: tuple(each["value"]) for name, each in custom.items()},
        fastest_first=tuple(name for name, each in custom.items() if each["prune"]),
    )


def test_static_cases_match_and_defects_are_reversed(parallel_reference):
    for case in parallel_reference["static_cases"]:
        layout = layout_of(case)
        # Paddle keeps whichever stage it meets first, and was called with no list.
        stages = (*(each["stage"] for each in case.get("already_kept", ())), layout.stage)
        broken = list(broken_rules(layout, space_of(parallel_reference, case, stage=stages)))
        if "defect" in case:
            assert bool(broken) == (case["paddle_verdict"] == "kept"), case["name"]
        else:
            assert broken == case["all_rules"], case["name"]


def test_history_cases_match_and_defects_are_reversed(parallel_reference):
    verdicts = {"oom": "pruned as out of memory", "ran": "pruned as slower"}
    for case in parallel_reference["history_cases"]:
        space = space_of(parallel_reference, {"model": "gpt-350m", "gpus": 8, "global_batch": 64, **case})
        layout, run = layout_of(case), PastRun(2, layout_of(case, "earlier_layout"), case["earlier_result"])
        found = infer([layout], [run], space).get(layout)
        if "defect" in case:
            assert bool(found) == (case["paddle_verdict"] == "kept"), case["name"]
        else:
            answer = (verdicts[found.outcome], found.rule) if found else ("kept", None)
            assert answer == (case["paddle_verdict"], case["rule"]), case["name"]


def test_grids_have_paddles_size(parallel_reference):
    for case in parallel_reference["grid_cases"]:
        # Paddle gives no tensor parallelism to a vocabulary that needs padding.
        pinned = {"tensor": (1,)} if case["model"] == "gpt2-small" else {}
        layouts, _ = valid_layouts(space_of(parallel_reference, case, **pinned))
        assert len(layouts) == case["layouts_after_static_rules"], case["model"]


def test_table_2(parallel_reference):
    for case in parallel_reference["memory_cases"]:
        training, layout = training_of(parallel_reference, case), layout_of(case)._replace(recompute="none")
        if "table2_first_stage_bytes" not in case:
            assert broken_rules(layout, space_of(parallel_reference, case))
            continue
        for technique, size in case["table2_first_stage_bytes"].items():
            assert kept_bytes(training, layout._replace(**TECHNIQUES[technique]), 0) == size, (case, technique)


def test_states_agree_with_megatrons_estimator(parallel_reference):
    for case in (case for case in parallel_reference["memory_cases"] if "megatron_bytes" in case):
        layout = layout_of(case)
        training = training_of(parallel_reference, case)
        # Its estimator has no position table.
        training = replace(training, spec=replace(training.spec, positions="rotary"))
        count = stage_parameters(training, layout.tensor, layout.pipeline, 0)
        ours = sum(state_bytes(count, layout.sharding, layout.zero_stage, "fp32").values())
        assert ours == pytest.approx(case["megatron_bytes"]["weights_gradients_optimizer"], rel=0.005)


def test_zero_cases(parallel_reference):
    for case in parallel_reference["zero_cases"]:
        states = state_bytes(case["parameters"], case["gpus"], case["stage"], "fp16")
        assert sum(states.values()) == case["model_state_bytes"]


def test_the_benchmark_has_the_measured_runs(parallel_reference):
    for ours, case in zip(MEASURED, parallel_reference["megatron_measured"], strict=True):
        spec, layout = ours.training.spec, ours.layout
        assert {
            "peak_allocated_bytes": ours.peak_bytes,
            "layers": spec.num_layers,
            "hidden": spec.model_dim,
            "key_value_heads": spec.num_kv_heads,
            "sequence": ours.training.sequence_len,
            "global_batch": ours.training.global_batch,
            "attention": "default" if ours.training.flash_attention else "unfused",
            "tensor": layout.tensor,
            "pipeline": layout.pipeline,
            "micro_batch": layout.micro_batch,
            "distributed_optimizer": layout.sharding > 1,
        }.items() <= case.items()
