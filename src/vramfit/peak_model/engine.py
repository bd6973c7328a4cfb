"""Runs the peak model, and reuses a timeline wherever its branches would go the same way."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from vramfit.errors import VramfitError
from vramfit.memory.timeline import Dim, Point, Timeline
from vramfit.models.modules import count_parameters
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.dims import count_at
from vramfit.peak_model.loading import add_adapters, load_weights, prepare_quantized, warm_up_bytes
from vramfit.peak_model.network import empty_network
from vramfit.peak_model.tape import Condition, Tape
from vramfit.peak_model.training import training_step
from vramfit.run.job import Job
from vramfit.run.options import Run

Regime = tuple[dict[Condition, bool], Timeline]

# The options that only say where a timeline is priced, or what it is replayed against.
_NOT_STRUCTURAL: dict[str, Any] = dict.fromkeys(
    (
        *("batch_size", "sequence_len", "lora_r"),
        *("gpu", "test_set_gpu_mem_capacity", "headroom", "expandable_segments", "platform"),
    )
)


def simulate(job: Job, *, fold: bool = True) -> Regime:
    """`fold=False` runs every layer, which is slower and lets the tests check the folding."""
    spec, run = job.model.spec, job.run
    assert spec
    if run.strategy != "single" or run.task != "sft" or run.eval_batch_size or run.loss == "liger":
        raise VramfitError("Sharding, DPO, evaluation and Liger are not modelled yet.")
    tape = Tape(job)
    network = empty_network(tape, spec, fold=fold)
    load_weights(network, trainable=run.method == "full")
    if run.method == "qlora":
        prepare_quantized(network)
    if run.method != "full":
        add_adapters(network)
    _lasting = training_step(network)

    shapes = [(count, *each.shape) for weights, count in network.counted() for each in weights.trainable()]
    trainable = Dim(lambda point: sum(count_at(shape, point) for shape in shapes))
    return tape.decisions, tape.recorder.finish(count_parameters(spec), trainable, warm_up_bytes(network))


@lru_cache(maxsize=128)
def _regimes(spec: ModelSpec, structure: Run, capability: tuple[int, int]) -> list[Regime]:
    return []


def timelines_of(job: Job) -> Callable[[Point], Timeline]:
    """The job's timeline at any batch, length and rank."""
    assert job.model.spec
    regimes = _regimes(job.model.spec, replace(job.run, **_NOT_STRUCTURAL), job.capacity.capability)

    def timeline_at(point: Point) -> Timeline:
        for decisions, timeline in regimes:
            if all(condition(point) == answer for condition, answer in decisions.items()):
                return timeline
        regime = simulate(job.at(point))
        regimes.append(regime)
        return regime[1]

    return timeline_at
