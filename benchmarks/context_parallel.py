"""The peak model's context parallelism against PyTorch's ring attention and DeepSpeed's Ulysses.

python -m benchmarks.context_parallel STRATEGY

Both run on real CPU tensors under the fake process group. Only the fused attention kernel is a stand-in, which makes
the CUDA kernel's outputs and none of its scratch space. Exits 1 if a step's peak is more than 2% too low.
"""

import gc
import sys
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate.big_modeling import _attach_context_parallel_hooks
from torch.distributed.tensor.experimental._context_parallel import _attention as ring
from torch.profiler import ProfilerActivity, profile, record_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from benchmarks import distributed, zero
from benchmarks.distributed import PHASES, casting_as_on_cuda, model_for, peaks_in, predicted, process_group
from vramfit.run.sharding import ZERO_SIZES

TOLERANCE = 0.02
_SCRATCH = ("backward row sums", "gradient accumulator", "gradients for every head")
# Wide attention beside a narrow MLP and vocabulary, so that the peak falls within attention.
_SHAPES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 128, "num_attention_heads": 8, "head_dim": 64}


def job_for(strategy, ways, kv_heads=2, **options):
    run = {"gpus": ways, "context_parallel": ways, "sequence_len": 256 * ways, "batch_size": 1, "attention": "sdpa"}
    if strategy == "fsdp2":
        run |= {"trainer": "transformers", "autocast": "bf16"}
    else:
        run |= {"dtype": "bf16", "autocast": "none"}
        run |= {name: size // 5000 for name, size in ZERO_SIZES.items() if name != "zero_sub_group_size"}
    return distributed.job_for(strategy, shapes=_SHAPES | {"num_key_value_heads": kv_heads}, **run | options)


def _kernel(query, key, value, **_):
    return torch.zeros_like(query), torch.zeros(query.shape[:3])


def _kernel_backward(query, key, value, **_):
    return tuple(map(torch.zeros_like, (query, key, value)))


class _Attention(torch.autograd.Function):
    """What DTensor's dispatcher does with a CUDA kernel. It has no entry for the CPU's."""

    @staticmethod
    def forward(context, in_ring, *inputs):
        around = (dist.group.WORLD, 2, _kernel)
        outputs = ring._templated_ring_attention(*around, *inputs, is_causal=True) if in_ring else _kernel(*inputs)
        context.in_ring = in_ring
        context.save_for_backward(*inputs, *outputs)
        return outputs[0]

    @staticmethod
    def backward(context, gradient):
        saved = context.saved_tensors
        if not context.in_ring:
            return None, *_kernel_backward(*saved[:3])
        around = (dist.group.WORLD, 2, _kernel_backward)
        return None, *ring._templated_ring_attention_backward(*around, gradient, "grad_out", *saved, is_causal=True)


def _fused_attention(in_ring):
    def attention(query, key, value, attn_mask=None, **_):
        assert attn_mask is None
        return _Attention.apply(in_ring, query, key, value)

    return patch.object(torch.nn.functional, "scaled_dot_product_attention", attention)


def _loss(model, run):
    ids = torch.zeros(run.batch_size, run.sequence_len // run.context_parallel, dtype=torch.long)
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    return model(input_ids=ids, labels=ids, position_ids=positions, attention_mask=torch.ones_like(ids)).loss


def _measured_ring(job, rank):
    run = job.run
    gc.collect()
    recording = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with process_group(run.gpus, rank), _fused_attention(in_ring=True), casting_as_on_cuda(), recording:
        model, no_sync = distributed.sharded(model_for(job), run)
        _attach_context_parallel_hooks(model)
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], foreach=True)
        gc.collect()
        for phase in (nullcontext, record_function):
            distributed.step(model, no_sync, optimizer, run, phase, _loss)
    return peaks_in(recording)


def measured_ring(job):
    """The highest of the ranks, whose turns differ: the first, the last and the one before it."""
    ranks = [_measured_ring(job, rank) for rank in {0, job.run.gpus - 2, job.run.gpus - 1}]
    return {phase: max(each[phase] for each in ranks) for phase in PHASES}


def measured_ulysses(job):
    import deepspeed
    from deepspeed.runtime.sequence_parallel import parallel_state_sp
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    run, plain = job.run, ALL_ATTENTION_FUNCTIONS["sdpa"]

    def register(model):
        with patch("deepspeed.comm.torch.build_shm_op", lambda: None):  # it compiles, and a fake group has no peers
            deepspeed.init_distributed()
        parallel_state_sp._SEQUENCE_PARALLEL_GROUP = parallel_state_sp._SEQUENCE_DATA_PARALLEL_GROUP = None
        return UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", run.context_parallel, run.batch_size)

    try:
        with _fused_attention(in_ring=False):
            return zero.measured(job, _loss, register)
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = plain


def errors(job):
    ours = predicted(job, *_SCRATCH)
    theirs = (measured_ring if job.run.strategy == "fsdp2" else measured_ulysses)(job)
    found = {phase: ours[phase] / theirs[phase] - 1 for phase in PHASES}
    return found | {"peak": max(ours.values()) / max(theirs.values()) - 1}


def _compare(strategy, ways):
    worst = 0.0
    for kv_heads, batch_size, method, checkpointing in (
        *((2, 1, "full", True), (2, 2, "lora", False)),
        *((8, 1, "full", False), (8, 2, "lora", True)),
    ):
        options = {"kv_heads": kv_heads, "batch_size": batch_size, "method": method, "checkpointing": checkpointing}
        found = errors(job_for(strategy, ways, **options))
        print(strategy, f"{ways=}", options, *(f"{name} {error:+.2%}" for name, error in found.items()), flush=True)
        worst = max(worst, -found["peak"])
    return worst


def main(strategy):
    warnings.simplefilter("ignore")
    if strategy == "fsdp2":
        return int(max(_compare(strategy, ways) for ways in (2, 4, 8)) > TOLERANCE)
    with zero.fullest_rank(strategy[-1]):  # DeepSpeed keeps its groups for the life of the process
        return int(_compare(strategy, zero.RANKS) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
