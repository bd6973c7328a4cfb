"""The peak of a layout: the tensors alive at the highest moment of its worst pipeline stage."""

from functools import lru_cache
from typing import NamedTuple

from vramfit.cluster.parallel.activations import batches_in_flight, kept_bytes, layer_bytes
from vramfit.cluster.parallel.layout import Layout, Training
from vramfit.cluster.parallel.weights import (
    FP32_BYTES,
    HALF_BYTES,
    expert_parameters,
    slice_of,
    stage_parameters,
    state_bytes,
)
from vramfit.units import ITEM_BYTES

Tensors = dict[str, int]  # bytes by label


class Peak(NamedTuple):
    bytes: int
    rank: int  # of the pipeline stage
    parts: tuple[Tensors, ...]

    @property
    def tensors(self) -> Tensors:
        """Largest first. They sum to `bytes`."""
        named = [(label, size) for part in self.parts for label, size in part.items() if size]
        return dict(sorted(named, key=lambda each: -each[1]))


@lru_cache(maxsize=4096)
def _states(training: Training, degrees: Layout, rank: int) -> tuple[Tensors, Tensors, Tensors]:
    """What stays; what sharding adds during the passes; and what the update adds."""
    tensor, pipeline, zero_stage, dtype = degrees.tensor, degrees.pipeline, degrees.zero_stage, training.grad_dtype
    each, experts = slice_of(training, tensor), expert_parameters(training, tensor, pipeline, degrees.expert)
    resident = state_bytes(stage_parameters(training, tensor, pipeline, rank), degrees.sharding, zero_stage, dtype)
    for label, size in state_bytes(experts, degrees.expert_sharding, zero_stage, dtype).items():
        resident[label] += size
    layer = each.layer + each.experts // degrees.expert
    units = sorted((layer, layer, each.embedding, each.head))
    passes = {
        "gradients awaiting their reduction": units[-1] * ITEM_BYTES[training.grad_dtype] * (zero_stage >= 2),
        "gathered and prefetched weights": sum(units[-2:]) * HALF_BYTES * (zero_stage == 3),
    }
    update = {"gradients cast to fp32": resident["master weights"] * (training.grad_dtype != "fp32")}
    return resident, passes, update


@lru_cache(maxsize=4096)
def _working_set(
    training: Training, split: tuple[int, bool, int], micro_batch: int, recompute: str, first: bool, last: bool
) -> Tensors:
    """The highest of the moments at which one micro-batch needs more than its layers keep."""
    tensor, _, expert = split
    spec, each, layer = training.spec, slice_of(training, tensor), layer_bytes(training, *split)
    hidden = layer.hidden * micro_batch
    table = each.vocab_rows * spec.model_dim * HALF_BYTES
    moments = [
        {
            "one layer, recomputed": (layer.kept["none"] - layer.kept[recompute]) * micro_batch,
            "gradients of one layer's activations": layer.backward * micro_batch,
            "gradient of one weight": max(each.largest_layer_weight, each.experts // expert) * HALF_BYTES,
        }
    ]
    if first:
        moments.append({"gradient of the embedding": table, "gradient of its output": hidden})
    if last:
        logits = micro_batch * training.sequence_len * each.vocab_rows
        inputs = {"inputs of the final norm and the head": 2 * hidden}
        # Megatron's _VocabParallelCrossEntropy turns one fp32 copy into the softmax and then its gradient.
        loss = {
            "logits": logits * HALF_BYTES * (1 + spec.logit_softcap),
            "fp32 softmax of the logits": logits * FP32_BYTES,
        }
        head = {"gradient of the logits": logits * HALF_BYTES, "gradients of the head and its input": table + hidden}
        moments += [inputs | loss, inputs | head]
    return max(moments, key=lambda moment: sum(moment.values()))


def stage_peak(training: Training, layout: Layout, rank: int) -> Peak:
    tensor, splits, b = layout.tensor, layout.splits_sequence, layout.micro_batch
    degrees = Layout(1, tensor, layout.pipeline, 1, layout.sharding, layout.stage, expert=layout.expert)
    resident, passes, update = _states(training, degrees, rank)
    kept = {"activations of the layers": kept_bytes(training, layout, rank)}
    if rank == 0 and training.spec.embedding_dropout:
        mask = layer_bytes(training, tensor, splits).hidden // HALF_BYTES
        kept["embedding dropout masks"] = mask * b * batches_in_flight(training, layout, rank)
    working = _working_set(
        training, (tensor, splits, layout.expert), b, layout.recompute, rank == 0, rank == layout.pipeline - 1
    )
    resident_bytes, update_bytes = sum(resident.values()), sum(update.values())
    pass_bytes = sum(passes.values()) + sum(kept.values()) + sum(working.values())
    if update_bytes > pass_bytes:
        return Peak(resident_bytes + update_bytes, rank, (resident, update))
    return Peak(resident_bytes + pass_bytes, rank, (resident, passes, kept, working))


def peak_of(training: Training, layout: Layout) -> Peak:
    """A middle stage has fewer batches in flight than the first and no embedding, so only the ends compete."""
    first = stage_peak(training, layout, 0)
    if layout.pipeline == 1:
        return first
    last = stage_peak(training, layout, layout.pipeline - 1)
    return last if last.bytes > first.bytes else first


def driver_bytes(layout: Layout, communicator_bytes: int) -> int:
    """NCCL's buffers, outside the allocator: one communicator for each kind of parallelism in use."""
    degrees = (layout.data, layout.tensor, layout.pipeline, layout.sharding, layout.expert)
    return communicator_bytes * sum(degree > 1 for degree in degrees)
