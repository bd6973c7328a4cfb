"""The options of `vramfit parallel`, and the search that they describe."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from vramfit.cluster.inputs import rate
from vramfit.cluster.parallel.layout import RECOMPUTE, Layout, Training
from vramfit.cluster.parallel.patterns import Pattern, parse_pattern
from vramfit.cluster.parallel.space import Space
from vramfit.cluster.parallel.step_time import Hardware
from vramfit.errors import VramfitError, did_you_mean, quoted
from vramfit.gpus.capacity import Capacity
from vramfit.gpus.cards import find_card
from vramfit.gpus.figures import figure
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import (
    CARD,
    FLASH,
    RANKING_OPTIONS,
    RUN_OPTIONS,
    SHAPE,
    Is,
    declared_options,
    fixed_defaults,
    flag,
    option,
)
from vramfit.values import Parser, boolean, choice, integer, items, list_of, text

T = TypeVar("T")

DIMENSIONS, PRUNING, SPEED, OUTPUT = "Dimensions", "Pruning", "Step time", "Output"
PADDLE_TOOL = "paddle-estimator"
MAX_PATTERNS = 64
MAX_EXTRA_DIMENSIONS = 8


def _pinned(parse: Parser[T]) -> Parser[tuple[T, ...]]:
    return lambda value: list_of(parse)(value) or (parse(value),)


def _repeats(value: object) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list | tuple) else [str(value)]


def _patterns(value: object) -> tuple[Pattern, ...]:
    written = [str(each) for repeat in _repeats(value) for each in items(repeat) or [repeat]]
    if len(written) > MAX_PATTERNS:
        raise ValueError(f"give at most {MAX_PATTERNS} patterns.")
    return tuple(map(parse_pattern, written))


def _dimensions(values_of: Callable[[str], tuple[T, ...]], *, bare_names: bool) -> Parser[dict[str, tuple[T, ...]]]:
    def parse(value: object) -> dict[str, tuple[T, ...]]:
        found: dict[str, tuple[T, ...]] = {}
        for repeat in _repeats(value):
            names, equals, listed = repeat.partition("=")
            if not equals and not bare_names:
                raise ValueError("write a name and its values, such as fusion=on,off.")
            for name in map(str, [names.strip()] if equals else items(names) or [names]):
                if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
                    raise ValueError(f"{quoted(name)} is not a name. Use letters, digits and underscores.")
                if name in found:
                    raise ValueError(f"{name} appears twice. Give it once.")
                found[name] = values_of(listed) if equals else ()
        if len(found) > MAX_EXTRA_DIMENSIONS:
            raise ValueError(f"give at most {MAX_EXTRA_DIMENSIONS} names.")
        return found

    return parse


_degrees = _pinned(integer(1, 2**17))
_recompute = choice(*RECOMPUTE, aliases={"off": "none", "false": "none", "true": "full", "selective": "core_attn"})


# fmt: off
@dataclass(frozen=True, kw_only=True)
class _Options:
    gpus_per_node: int = option(integer(1, 2**10), "N", "GPUs in each node.", Is(8), CARD)
    global_batch: int = option(integer(1, 2**20), "N", "Sequences per step, over all GPUs.", "required", SHAPE)
    grad_dtype: str = option(
        choice("fp32", "bf16", "fp16"), "TYPE", "The type in which gradients accumulate.", Is("fp32"), SHAPE)

    data: tuple[int, ...] = option(_degrees, "N,…", "Replicas that share nothing.", "what is left", DIMENSIONS)
    tensor: tuple[int, ...] = option(_degrees, "N,…", "GPUs that split each layer.", "divisors of a node", DIMENSIONS)
    pipeline: tuple[int, ...] = option(
        _degrees, "N,…", "Pipeline stages.", "divisors of --gpus; across nodes, at most their number", DIMENSIONS)
    interleave: tuple[int, ...] = option(
        _degrees, "N,…", "Model chunks on each stage.", "divisors of the layers", DIMENSIONS)
    sharding: tuple[int, ...] = option(
        _degrees, "N,…", "Replicas that share one copy of the states.", "divisors of --gpus", DIMENSIONS)
    expert: tuple[int, ...] = option(
        _degrees, "N,…", "Replicas that divide the experts among them.", "divisors of the experts", DIMENSIONS)
    capacity_factor: float = option(
        rate, "X", "An expert drops the tokens past this many times its even share.",
        "none is dropped, and the worst routing is counted", SHAPE)
    stage: tuple[int, ...] = option(
        _pinned(integer(1, 3)), "N,…", "What they share: 1 optimizer state, 2 gradients too, 3 weights too.", "1, 2, 3",
        DIMENSIONS)
    micro_batch: tuple[int, ...] = option(
        _degrees, "N,…", "Sequences in each pass.", "divisors of --global-batch", DIMENSIONS, short="-b")
    recompute: tuple[str, ...] = option(
        _pinned(_recompute), "NAME,…", "none, core_attn, full_attn or full.", "all four", DIMENSIONS)
    sequence_parallel: tuple[bool, ...] = option(
        _pinned(boolean), "BOOL,…", "Split norms and dropout along the sequence.", "both", DIMENSIONS)
    sharding_overlap: tuple[bool, ...] = option(
        _pinned(boolean), "BOOL,…", "Overlap the traffic between replicas with compute.", "off, and not searched",
        DIMENSIONS)
    refined_recompute: Mapping[str, tuple[int, ...]] = option(
        _dimensions(_pinned(integer(0, 2**10)), bare_names=True), "NAME[=N,…]",
        "An operator that some layers of a stage need not recompute; repeatable.", "none", DIMENSIONS, repeats=True)
    custom: Mapping[str, tuple[str, ...]] = option(
        _dimensions(_pinned(text), bare_names=False), "NAME=A,B",
        "A dimension of your own, taken to cost no memory; repeatable.", "none", DIMENSIONS, repeats=True)

    exclude: tuple[Pattern, ...] = option(
        _patterns, "PATTERN", "Drop layouts that match, such as 'mp*_stage2'; repeatable.", "none", PRUNING,
        repeats=True)
    history: Path = option(
        lambda value: Path(text(value)).expanduser(), "FILE", "The history.csv of Paddle's tuner.", "none", PRUNING)
    history_metric: str = option(
        text, "COLUMN", "The column that is filled when a run succeeded.", "the one before max_mem_usage", PRUNING)
    keep_slower: bool = option(
        boolean, "BOOL", "Keep the layouts that the history only suggests are slower.", Is(False), PRUNING)
    custom_prune: tuple[str, ...] = option(
        _pinned(text), "NAMES", "Custom dimensions whose values are listed fastest first.", "none", PRUNING)
    why: str = option(
        text, "LAYOUT", "Say what became of one layout, such as dp2_mp4_pp1_mbs2_recompute0.", "", PRUNING)

    # An A100 node: half of 312 TFLOP/s, HBM2e, NVLink, and a 200 Gbit/s network card for each GPU.
    tflops: float = option(rate, "RATE", "Sustained matmul rate of one GPU, in TFLOP/s.", "half its peak", SPEED)
    memory_bandwidth: float = option(rate, "RATE", "Of one GPU's memory, in GB/s.", "the card's", SPEED)
    node_bandwidth: float = option(rate, "RATE", "Per GPU within a node, one way, in GB/s.", "the card's", SPEED)
    network_bandwidth: float = option(rate, "RATE", "Per GPU between nodes, one way, in GB/s.", Is(25), SPEED)

    emit: str = option(
        choice("megatron", "deepspeed", "paddle", PADDLE_TOOL), "ENGINE",
        "Print the best layout's settings for megatron, deepspeed or paddle; or paddle-estimator, a script for "
        "the memory_estimation_tool of Paddle's tuner.", "", OUTPUT)
# fmt: on


PARALLEL_OPTIONS = {
    **{name: RUN_OPTIONS[name] for name in ("gpu", "test_set_gpu_mem_capacity", "headroom", "harmless")},
    "sequence_len": replace(RUN_OPTIONS["sequence_len"], value=1024),
    "gpus": replace(RUN_OPTIONS["gpus"], default="required", group=CARD),
    "attention": replace(RUN_OPTIONS["attention"], default="flash attention, on a card that has it", group=SHAPE),
    **declared_options(_Options),
    **{name: RANKING_OPTIONS[name] for name in ("num_configs", "plain_ranking")},
}


_STAND_IN = "A100-80GB"  # for its rates, where the card is not known


def settled(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("gpus", "global_batch"):
        if name not in given:
            raise VramfitError(f"`vramfit parallel` needs {flag(name)}. {PARALLEL_OPTIONS[name].help}")
    for name in ("history_metric", "keep_slower", "custom_prune"):
        if name in given and "history" not in given:
            raise VramfitError(f"{flag(name)} applies to a history. Drop it, or add --history FILE.")
    if "why" in given and given.get("emit") == PADDLE_TOOL:
        raise VramfitError(f"--why does not apply to --emit {PADDLE_TOOL}. Drop one of them.")
    return fixed_defaults(PARALLEL_OPTIONS) | dict(given)


def training_of(spec: ModelSpec, options: Mapping[str, Any], capacity: Capacity) -> Training:
    attention, dtype = options.get("attention", "sdpa"), capacity.half_dtype
    if attention in FLASH and dtype != "bf16":
        raise VramfitError(f"Flash attention needs an Ampere or newer card, and {capacity.card} is older. Use eager.")
    return Training(
        spec=spec,
        sequence_len=options["sequence_len"],
        global_batch=options["global_batch"],
        dtype=dtype,
        flash_attention=attention == "sdpa_efficient" or (attention not in ("eager", "sdpa_math") and dtype == "bf16"),
        grad_dtype="fp32" if options["grad_dtype"] == "fp32" else dtype,
        capacity_factor=options.get("capacity_factor"),
        refined_operators=tuple(options.get("refined_recompute", ())),
    )


def space_of(training: Training, options: Mapping[str, Any]) -> Space:
    custom = options.get("custom", {})
    for name in options.get("custom_prune", ()):
        if name not in custom:
            raise VramfitError(
                f"--custom-prune {quoted(name)} names no --custom dimension.{did_you_mean(name, custom)}"
            )
    if both := set(custom) & set(training.refined_operators):
        raise VramfitError(f"{min(both)} is both a --custom dimension and a refined operator. Rename one.")
    lists = {**options, "overlap": options.get("sharding_overlap")}
    return Space(
        training=training,
        gpus=options["gpus"],
        gpus_per_node=options["gpus_per_node"],
        pinned={name: lists[name] for name in Layout._fields if name != "custom" and lists.get(name)},
        refined_counts=options.get("refined_recompute", {}),
        custom=custom,
        fastest_first=options.get("custom_prune", ()),
        patterns=options.get("exclude", ()),
        engine=options.get("emit"),
    )


def hardware_of(options: Mapping[str, Any], capacity: Capacity) -> Hardware:
    card = capacity.timed_card or find_card(_STAND_IN)
    return Hardware(
        gpus_per_node=options["gpus_per_node"],
        flops=options.get("tflops", card.half_tflops * figure("megatron_utilization")) * 1e12,
        memory_bandwidth=options.get("memory_bandwidth", card.memory_gbps) * 1e9,
        node_bandwidth=options.get("node_bandwidth", card.link_gbps) * 1e9,
        network_bandwidth=options["network_bandwidth"] * 1e9,
    )


def rate_warnings(given: Mapping[str, Any], capacity: Capacity) -> list[str]:
    if capacity.card is None or capacity.timed_card or "tflops" in given or "node_bandwidth" in given:
        return []
    return [f"The ranking uses an A100's rates. Set --tflops and the bandwidths to those of your {capacity.card}."]
