"""The peak model's DDP, FSDP1 and FSDP2 against PyTorch's own, on real CPU tensors under its fake process group.

python -m benchmarks.distributed
"""

import gc
from contextlib import contextmanager, nullcontext
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import convert_to_fp32, fsdp2_prepare_model
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.profiler import ProfilerActivity, profile, record_function
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from benchmarks.agreement import levels, without
from vramfit.estimator import prepare, timeline_of
from vramfit.models.files.hf_config import spec_of
from vramfit.models.model import Model
from vramfit.options.declared import parse_options

PHASES = {
    "forward": ("forward", "central_activation"),
    "backward": (
        *("central_autograd", "backward_top", "backward_middle"),
        *("backward_bottom_mid", "backward_bottom_late", "end_of_batch_autograd"),
    ),
    "optimizer": ("optimizer_step",),
}


def job_for(strategy, *, tied=False, layers=4, shapes=None, **options):
    config = {
        "model_type": "llama",
        **{"num_hidden_layers": layers, "hidden_size": 256, "intermediate_size": 1024, "vocab_size": 4096},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": tied},
        **(shapes or {}),
    }
    run = {"gpus": 4, "method": "full", "dtype": "fp32", "sequence_len": 64, "batch_size": 2, "padded": False}
    run |= {"trainer": "manual", "keep_logits": False, "attention": "eager", "optimizer": "adamw_torch"}
    run |= {"use_cache": False, "gpu": "A100-80GB", "strategy": strategy, "versions": "installed"}
    return prepare(Model("llama", spec_of(config, "llama"), config), parse_options(run | options))


@contextmanager
def process_group(size, rank=0):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def casting_as_on_cuda():
    """To add or join tensors into a wider type, the CPU first copies each to it. CUDA casts within its kernel."""

    def add_in_place(self, other):
        is_alike = isinstance(other, torch.Tensor) and other.shape == self.shape and self.ndim
        if not is_alike or other.dtype == self.dtype:
            return self.add_(other)
        longest = self.shape.index(max(self.shape))
        for mine, theirs in zip(self.chunk(64, longest), other.chunk(64, longest), strict=True):
            mine.add_(theirs)
        return self

    def chunk_cat(tensors, dim, num_chunks, out):
        pieces = [each.view(num_chunks, -1) for each in tensors]  # no shape here needs padding
        for place, piece in zip(out.split([each.shape[1] for each in pieces], 1), pieces, strict=True):
            place.copy_(piece)

    with patch.object(torch.Tensor, "__iadd__", add_in_place), patch.object(torch, "_chunk_cat", chunk_cat):
        yield


def model_for(job):
    run = job.run
    config = {name: value for name, value in job.model.config.items() if name != "model_type"}
    model = LlamaForCausalLM(LlamaConfig(**config, use_cache=False, attn_implementation=run.attention)).train()
    if run.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": run.checkpointing == "reentrant"})
    if run.method == "lora":
        model = get_peft_model(model, LoraConfig(r=run.lora_r, target_modules=list(run.lora_targets)))
    return model


def _fsdp1(model, run):
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([LlamaDecoderLayer]) if run.fsdp_wrap == "layers" else None,
        sharding_strategy=ShardingStrategy.FULL_SHARD if run.fsdp_reshard else ShardingStrategy.SHARD_GRAD_OP,
        forward_prefetch=run.fsdp_forward_prefetch,
        device_id=torch.device("cpu"),
    )


def _fsdp2(model, run):
    """A loop of one's own calls fully_shard as PyTorch's tutorial does, and Trainer leaves it to accelerate."""
    half = None if run.autocast == "none" else torch.bfloat16
    unnamed = None if run.trainer == "manual" else half
    policy = MixedPrecisionPolicy(half, {"fp32": torch.float32, "bf16": half, None: unnamed}[run.reduce_dtype])
    by_layer = run.fsdp_wrap == "layers"
    if run.trainer == "manual":
        layers = [each for each in model.modules() if by_layer and isinstance(each, LlamaDecoderLayer)]
        for unit in (*layers, model):
            fully_shard(unit, mp_policy=policy, reshard_after_forward=run.fsdp_reshard)
        return model
    # An Accelerator refuses FSDP without a GPU, so its function is called with the plugin alone.
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap" if by_layer else "no_wrap",
        transformer_cls_names_to_wrap=["LlamaDecoderLayer"],
        reshard_after_forward=run.fsdp_reshard,
        mixed_precision_policy=policy,
        cpu_ram_efficient_loading=False,
    )
    state = SimpleNamespace(fsdp_plugin=plugin)
    mixed = "bf16" if half else "no"
    accelerator = SimpleNamespace(state=state, mixed_precision=mixed, is_main_process=False, device="cpu")
    return fsdp2_prepare_model(accelerator, model)


def sharded(model, run):
    """The wrapped model, and its context for a micro-step without reduction."""
    if run.strategy == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, noop_hook)  # the fake group's all-reduce returns no tensor
        return model, model.no_sync
    if run.strategy == "fsdp":
        model = _fsdp1(model, run)
        return model, model.no_sync
    model = _fsdp2(model, run)

    @contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    return model, no_sync


def loss_of(model, run):
    ids = torch.zeros(run.batch_size, run.sequence_len, dtype=torch.long)
    output = model(input_ids=ids, labels=ids)
    return (output if run.trainer == "manual" else convert_to_fp32(output)).loss


def step(model, no_sync, optimizer, run, phase, loss_of=loss_of):
    for left in reversed(range(run.grad_accum)):
        with no_sync() if left and not run.sync_each_batch else nullcontext():
            with phase("forward"):
                loss = loss_of(model, run)
            with phase("backward"):
                loss.backward()
                del loss
    with phase("optimizer"):
        optimizer.step()
        optimizer.zero_grad()


def peaks_in(recording):
    events = recording.profiler.kineto_results.events()
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")
    spans = [(each.name(), each.start_ns(), each.end_ns()) for each in events if each.name() in PHASES]
    peaks, live = dict.fromkeys(PHASES, 0), 0
    for moment, change in changes:
        for name, start, end in spans:
            if start <= moment <= end:
                peaks[name] = max(peaks[name], live, live + change)
        live += change
    return peaks


def measured(job):
    """The highest count of live bytes in each phase of the second step, from the CPU allocator's own events."""
    run = job.run
    gc.collect()
    recording = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with process_group(run.gpus), casting_as_on_cuda(), recording:
        model, no_sync = sharded(model_for(job), run)
        # CUDA's default, where the CPU's is a loop.
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], foreach=True)
        gc.collect()
        for phase in (nullcontext, record_function):
            step(model, no_sync, optimizer, run, phase)
    return peaks_in(recording)


def predicted(job, *left_out):
    """Without what saving gathers, since the reference writes no checkpoint."""
    found = levels(without(timeline_of(job), "in a state dict", "moment to gather", *left_out), job.point)
    return {phase: found["resident"] + max(found[name] for name in names) for phase, names in PHASES.items()}


def errors(job):
    ours, theirs = predicted(job), measured(job)
    return {phase: ours[phase] / theirs[phase] - 1 for phase in PHASES}


def cases():
    """Each case's engine and options."""
    plain = product(("ddp", "fsdp", "fsdp2"), ("full", "lora"), (False, True), (False, True), (1, 2), ("none", "bf16"))
    for strategy, method, tied, checkpointing, grad_accum, autocast in plain:
        # FSDP1 needs peft's own wrapping for adapters, and accelerate's upcast for mixed precision.
        if (autocast == "none" or strategy == "fsdp2") and (strategy, method) != ("fsdp", "lora"):
            options = {"method": method, "checkpointing": checkpointing, "grad_accum": grad_accum, "autocast": autocast}
            yield strategy, options | {"tied": tied, "trainer": "transformers" if strategy == "fsdp2" else "manual"}
    for change, grad_accum in product(({}, {"fsdp_wrap": "model"}, {"fsdp_reshard": False}), (1, 2)):
        options = change | {"grad_accum": grad_accum}
        yield "fsdp", options | {"autocast": "none", "fsdp_forward_prefetch": not change}
        yield "fsdp2", options | {"autocast": "bf16"}
        for trainer, reduce_dtype in product(("manual", "transformers"), ("bf16", "fp32")):
            yield "fsdp2", options | {"autocast": "bf16", "trainer": trainer, "reduce_dtype": reduce_dtype}


def main():
    worst = {}
    for strategy, options in cases():
        found = errors(job_for(strategy, **options))
        print(strategy, options, *(f"{phase} {error:+.2%}" for phase, error in found.items()), flush=True)
        worst.setdefault(strategy, []).append(max(map(abs, found.values())))
    for strategy, found in worst.items():
        print(f"{strategy}: {len(found)} runs, worst phase {max(found):.2%}")


if __name__ == "__main__":
    main()
