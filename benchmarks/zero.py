"""The peak model's ZeRO against the installed DeepSpeed, on real CPU tensors under PyTorch's fake process group.

python -m benchmarks.zero STAGE

Exits 1 if a step's peak is estimated more than 1% too low.
"""

import gc
import os
import sys
import warnings
from contextlib import nullcontext
from itertools import product

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.distributed import PHASES, job_for, loss_of, model_for, peaks_in, predicted, process_group
from vramfit.run.sharding import ZERO_SIZES

RANKS = 4
# A layer of this model is about this many times smaller than an 8B model's, so DeepSpeed's sizes shrink as much.
SCALE = 200


def _step(engine, run, phase, loss_of):
    for _ in range(run.grad_accum):
        with phase("forward"):
            loss = loss_of(engine, run)
        with phase("backward"):
            engine.backward(loss)
            del loss
        with phase("optimizer") if engine.is_gradient_accumulation_boundary() else nullcontext():
            engine.step()


def measured(job, loss_of=loss_of, groups_for=lambda model: None):
    """The highest count of live bytes in each phase of the third step: stage 3 prefetches only from then on."""
    import deepspeed

    run = job.run
    zero = {
        "stage": int(run.strategy[-1]),
        "reduce_bucket_size": run.zero_bucket_size,
        "stage3_prefetch_bucket_size": run.zero_prefetch_size,
        "stage3_max_reuse_distance": run.zero_reuse_distance,
        "stage3_max_live_parameters": run.zero_max_live,
        "stage3_param_persistence_threshold": run.zero_persistence_threshold,
    }
    config = {"zero_optimization": zero, "bf16": {"enabled": True}, "gradient_clipping": 1.0}
    config |= {"train_micro_batch_size_per_gpu": run.batch_size, "gradient_accumulation_steps": run.grad_accum}
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        model = model_for(job).bfloat16()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], foreach=True)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=groups_for(model))
        gc.collect()
        for phase in (nullcontext, nullcontext, record_function):
            _step(engine, run, phase, loss_of)
    engine.destroy()
    return peaks_in(recording)


def fullest_rank(stage):
    """The last rank's shard is reduced first, so it needs most. Under stage 3 all ranks are alike."""
    rank = 0 if stage == "3" else RANKS - 1
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(RANKS), DS_ACCELERATOR="cpu")
    return process_group(RANKS, rank)


def main(stage):
    warnings.simplefilter("ignore")
    fixed = {"layers": 12, "gpus": RANKS, "dtype": "bf16", "autocast": "none"}
    fixed |= {name: size // SCALE for name, size in ZERO_SIZES.items() if name != "zero_sub_group_size"}
    lowest = 0.0
    with fullest_rank(stage):
        for method, grad_accum, checkpointing in product(("full", "lora"), (1, 2), (True, False)):
            job = job_for(f"zero{stage}", method=method, grad_accum=grad_accum, checkpointing=checkpointing, **fixed)
            ours, theirs = predicted(job), measured(job)
            phases = (f"{phase} {ours[phase] / theirs[phase] - 1:+.2%}" for phase in PHASES)
            peak = max(ours.values()) / max(theirs.values()) - 1
            print(f"zero{stage}", method, f"{grad_accum=} {checkpointing=}", *phases, f"peak {peak:+.2%}")
            lowest = min(lowest, peak)
    return 0 if lowest >= -0.01 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
