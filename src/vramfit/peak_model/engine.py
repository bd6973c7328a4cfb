"""Runs the peak model, and reuses a timeline wherever its branches would go the same way."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from vramfit.gpus.architectures import Architecture
from vramfit.gpus.capacity import Capacity
from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.peaks import pricer_of
from vramfit.memory.timeline import Dim, Point, Timeline
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import DATA_OPTIONS, SHARDS_WEIGHTS, Run
from vramfit.peak_model.core.dims import count_at
from vramfit.peak_model.core.tape import Condition, Tape
from vramfit.peak_model.kernels.choice import kernels_of
from vramfit.peak_model.layers.network import Network, empty_network
from vramfit.peak_model.loop.colocated import colocated_models, vllm_before_sharding
from vramfit.peak_model.loop.loading import load_weights, warm_up_bytes
from vramfit.peak_model.loop.preparation import apply_casts, prepare_for_training, prepare_quantized
from vramfit.peak_model.loop.sharding.replica import Ddp, Replica
from vramfit.peak_model.loop.training import training_step
from vramfit.run.job import Job
from vramfit.run.packing import collated_mask_dtype

_LEAST_OFFLOADED_LENGTH = 512  # below it, a trainer's own offloaded checkpoint is an ordinary one
_STASH = 5  # tensors that TRL's OffloadActivations keeps on the card while they are being copied
Regime = tuple[dict[Condition, int], Timeline]

# The options that only say where a timeline is priced, or what it is replayed against.
_NOT_STRUCTURAL: dict[str, Any] = dict.fromkeys(
    (
        *("batch_size", "sequence_len", "lora_r"),
        *("gpu", "test_set_gpu_mem_capacity", "headroom", "expandable_segments", "platform"),
        *(*DATA_OPTIONS, "effective_batch", "harmless"),
    )
)


def _without_dropout(job: Job) -> Job:
    """disable_dropout, which is on by default, reaches modules but not attention's own dropout."""
    assert job.model.spec
    model = replace(job.model, spec=replace(job.model.spec, residual_dropout=0.0))
    return replace(job, model=model, run=replace(job.run, lora_dropout=job.run.lora_dropout and 0.0))


def _offloads(point: Point) -> bool:
    return point.length >= _LEAST_OFFLOADED_LENGTH


def _set_up_offloading(tape: Tape) -> None:
    """A trainer's own checkpoint is reentrant, and keeps two buffers and the top layer's input on the card."""
    run = tape.run
    if run.checkpointing == "offloaded":
        tape.run = replace(run, checkpointing="reentrant")
        tape.offload_buffers = 3 * tape.when(_offloads)
    elif run.checkpointing and run.activation_offload:
        tape.offload_buffers = _STASH + 1


def simulate(job: Job, *, fold: bool = True, eval_length: int = 0) -> Regime:
    """`fold=False` runs every layer, which is slower and lets the tests check the folding."""
    job = job if job.objective.keeps_dropout else _without_dropout(job)
    spec, run = job.model.spec, job.run
    assert spec
    tape = Tape(job, kernels_of(job))
    tape.point = tape.point._replace(eval_length=eval_length or tape.point.eval_length)
    _set_up_offloading(tape)
    network = empty_network(tape, spec, fold=fold)
    model = _replica_of(network)
    with keep_alive(vllm_before_sharding(tape)):
        model.load(partial(_load_for_training, network))
    reference = model if run.dpo_reference == "adapters" else None
    if run.dpo_reference == "model":
        reference = _load_reference(empty_network(tape, spec, fold=fold))
    model.lasting += colocated_models(model)
    buffers = f"{job.capacity.architecture.runtime.collectives}'s buffers"
    communicates = run.gpus > 1 and run.strategy != "split"
    nccl = communicates and tape.hold(buffers, (job.capacity.communicator_bytes,), "uint8", place="driver")
    if run.resume:
        model.resume()
    with keep_alive(nccl, training_step(model, reference)):
        return tape.decisions, _finished(network)


def _finished(network: Network) -> Timeline:
    run = network.tape.run
    shapes = [(count, *each.shape) for weights, count in network.counted() for each in weights.trainable()]
    trainable = Dim(lambda point: sum(count_at(shape, point) for shape in shapes))
    # Among several GPUs, only a quantized model that each holds whole is loaded with a device map.
    mapped = run.strategy == "single" or (run.method == "qlora" and run.strategy not in SHARDS_WEIGHTS)
    timeline = network.tape.recorder.finish(network.parameters, trainable, warm_up_bytes(network) if mapped else 0)
    if network.placement is None:
        return timeline
    first, *others = (timeline.on_card(card, warm_up_bytes(network, card)) for card in range(run.gpus))
    return replace(first, others=tuple(others))


@lru_cache(maxsize=128)
def _from_each_card(timeline: Timeline) -> list[Timeline]:
    cards = [replace(timeline, others=()), *timeline.others]
    return [replace(card, others=tuple(each for each in cards if each is not card)) for card in cards]


def fullest_card(timeline: Timeline, point: Point) -> Timeline:
    if not timeline.others:
        return timeline
    return max(_from_each_card(timeline), key=lambda card: max(pricer_of(card).peaks(point).values()))


def _replica_of(network: Network) -> Replica:
    strategy = network.tape.run.strategy
    if strategy == "single":
        return Replica(network)
    from vramfit.peak_model.loop.sharding import fsdp1, fsdp2, one_process, zero3, zero12, zero_whole

    engines = {"ddp": Ddp, "fsdp": fsdp1.Fsdp1, "fsdp2": fsdp2.Fsdp2, "zero3": zero3.Zero3}
    engines |= {"zero0": zero_whole.Zero0, "zero1": zero12.Zero12, "zero2": zero12.Zero12}
    engines |= {"split": one_process.Split, "dp": one_process.DataParallel}
    if zero_whole.uses_bf16_optimizer(network.tape.run):
        return zero_whole.Bf16Optimizer(network)
    return engines[strategy](network)


def _load_reference(network: Network) -> Replica:
    """TRL never freezes it, so autocast caches its weights' copies. It is sharded where weights are."""
    tape = network.tape
    plain = tape.run.strategy in ("single", "ddp")
    reference = Replica(network) if plain else _replica_of(network)

    frozen_dtype, casts = tape.trainer.reference(tape.job)

    def from_pretrained() -> None:
        load_weights(network, trainable=plain and not frozen_dtype)
        if tape.run.method == "qlora":
            prepare_quantized(network)
        if casts:
            apply_casts(network, casts)

    with tape.changed(
        prefix="reference ", run=replace(tape.run, kbit_prep="none", dtype=frozen_dtype or tape.run.dtype)
    ):
        reference.load(from_pretrained)
    return reference


def _load_for_training(network: Network) -> None:
    load_weights(network, trainable=network.tape.run.method == "full")
    prepare_for_training(network)


@lru_cache(maxsize=128)
def _regimes(spec: ModelSpec, structure: Run, card: Capacity | Architecture) -> list[Regime]:
    return []


def timelines_of(job: Job) -> Callable[[Point], Timeline]:
    """The job's timeline at any batch, length and rank."""
    assert job.model.spec
    has_large_batches = (
        job.run.images or collated_mask_dtype(job) or job.objective.generates
    )  # a whole update's at once
    accumulated = job.run.grad_accum if has_large_batches else min(job.run.grad_accum, 2)
    structure = replace(job.run, grad_accum=accumulated, **_NOT_STRUCTURAL)
    if job.objective.generates:
        structure = replace(structure, effective_batch=job.run.effective_batch, completion_len=None)
    regimes = _regimes(job.model.spec, structure, job.capacity if job.follows_capacity else job.capacity.architecture)

    def timeline_at(point: Point) -> Timeline:
        for decisions, timeline in regimes:
            if all(condition(point) == answer for condition, answer in decisions.items()):
                return fullest_card(timeline, point)
        regime = simulate(replace(job, data=None, eval_data=None).at(point), eval_length=point.eval_length)
        regimes.append(regime)
        return fullest_card(regime[1], point)

    return timeline_at
