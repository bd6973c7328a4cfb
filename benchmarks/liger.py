"""The peak model's Liger against liger-kernel itself, on real CPU tensors.

A Triton kernel allocates nothing, so each launch is skipped; everything around it is Liger's own code.

pip install liger-kernel==0.8.7 triton && python -m benchmarks.liger
"""

import gc
from contextlib import nullcontext
from itertools import product

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from torch.profiler import ProfilerActivity, profile, record_function
from triton.runtime.jit import KernelInterface

from benchmarks.distributed import PHASES, job_for, model_for, peaks_in, predicted, step


def measured(job):
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        model = model_for(job)
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], foreach=True)
        for phase in (nullcontext, record_function):
            step(model, nullcontext, optimizer, job.run, phase)
    return peaks_in(recording)


def main():
    KernelInterface.__getitem__ = lambda kernel, grid: lambda *arguments, **options: None
    apply_liger_kernel_to_llama()
    # On the CPU, Liger sums the head's gradient as it does on a T4.
    fixed = {"gpus": 1, "gpu": "T4", "autocast": "none", "loss": "liger", "layers": 3, "sequence_len": 128}
    for method, checkpointing in product(("lora", "full"), (False, True)):
        job = job_for("single", method=method, checkpointing=checkpointing, **fixed)
        ours, theirs = predicted(job), measured(job)
        print(method, f"{checkpointing=}", *(f"{phase} {ours[phase] / theirs[phase] - 1:+.2%}" for phase in PHASES))


if __name__ == "__main__":
    main()
