"""The changes that can lower a peak, each with its steps and the tensors that it can shrink."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt

from vramfit.memory.moments import LiveTensors
from vramfit.memory.timeline import WINDOWS
from vramfit.options.declared import FLASH, ONE_PROCESS, WITHOUT_ENGINE, Run
from vramfit.run.checkpoint import loading_outruns_quantization
from vramfit.run.job import Job
from vramfit.run.optimizations import OPTIMIZATIONS, has_plain_layers
from vramfit.run.vllm import least_share
from vramfit.search.fixes.advice import Change
from vramfit.trainers import CONFIG_FORMATS, trainer_named

SHORTEST_LENGTH = 16
_LENGTH_STRIDE = 128  # the last token would take seven more replays to find
_LOWEST_RANK = 4
_SMALLEST_IMAGE = 256
_MOST_SPLIT_GPUS = 8  # in one machine
_MOST_GPUS = 128
_USUAL_NODE, _SMALL_NODE = 8, 4
_LONG_SEQUENCE = 4096  # below it, what a sequence adds is not worth the traffic of sharing it
_LEAN_TRAINERS = ("trl", "unsloth")
_OFFLOADS = {"activation_offload": "activations in host RAM", "checkpointing": "checkpoints in host RAM"}
_LOADING, _UPDATE, _EVALUATION = WINDOWS[0], "optimizer_step", "evaluation"

Reach = Callable[[LiveTensors, str], bool]  # takes a tensor, and the name of a peak at which it is live


@dataclass(frozen=True, eq=False)
class Adjustment:
    name: str
    words: str  # formatted with the change
    steps: Sequence[int]  # from the strongest to the mildest
    at: Callable[[int], Change]
    # Only spares simulations: an adjustment is not tried where all that it reaches would be too little.
    reaches: Reach
    alters_result: bool = False
    leaves: float = 0.0  # the least share of what it reaches that stays
    resizes_update: bool = False  # any other keeps the samples in an update


def _on_or_off(name: str, words: str, change: Change, reaches: Reach, alters_result: bool = False) -> Adjustment:
    return Adjustment(name, words, (0,), lambda _: change, reaches, alters_result)


def _in_steps(option: str, words: str, steps: Sequence[int], reaches: Reach, alters_result: bool = False) -> Adjustment:
    return Adjustment(option, words, steps, lambda value: {option: value}, reaches, alters_result)


def _passing(tensor: LiveTensors, peak: str) -> bool:
    return peak not in (_LOADING, _UPDATE) and tensor.category in ("activations", "gradients", "temporaries")


def _trained(tensor: LiveTensors, peak: str) -> bool:
    updating = peak == _UPDATE and tensor.category == "temporaries"
    return updating or tensor.category in ("adapters", "optimizer", "gradients")


def _state(tensor: LiveTensors, peak: str) -> bool:
    return peak == _LOADING or tensor.category == "weights" or _trained(tensor, peak)


def _anything(tensor: LiveTensors, peak: str) -> bool:
    return True


EXPANDABLE = _on_or_off("expandable_segments", "expandable segments", {"expandable_segments": True}, lambda *_: False)


NO_UPCAST = _on_or_off("dtype", "no fp32 upcast", {"kbit_prep": "none"}, _anything, True)


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _doublings(least: int, below: int) -> list[int]:
    return [least << power for power in range(below.bit_length()) if least << power < below]


def _upcasts_needlessly(job: Job) -> bool:
    """Frozen weights go from the checkpoint's type to fp32, and autocast takes them back for every product."""
    run, spec = job.run, job.model.spec
    frozen = run.method != "full" and not run.modules_to_save
    return frozen and run.dtype == "fp32" and spec is not None and spec.checkpoint_dtype == run.autocast


def neutral_adjustments(job: Job) -> Iterator[Adjustment]:
    """Those that leave the training result alone, the most usual first."""
    run, spec = job.run, job.model.spec
    if run.batch_size > 1:
        batches = [each for each in _divisors(run.batch_size * run.grad_accum) if each < run.batch_size]
        adjustment = _in_steps("batch_size", "batch {batch_size:,} with more accumulation", batches, _passing)
        yield replace(adjustment, leaves=1 / run.batch_size)
    if spec is None or run.engine == "trace":  # each other change would cost traces of its own
        return
    if loading_outruns_quantization(job):
        yield _on_or_off("async_load", "loading one weight at a time", {"async_load": False}, _anything)
    if _upcasts_needlessly(job):
        yield _on_or_off("dtype", f"frozen weights in their own {run.autocast}", {"dtype": run.autocast}, _anything)
    if not run.checkpointing:
        yield _on_or_off("checkpointing", "gradient checkpointing", {"checkpointing": True}, _passing)

    if run.scan_kernels is False:
        yield _on_or_off("scan_kernels", "flash-linear-attention's kernels", {"scan_kernels": True}, _passing)
    if run.sync_each_batch is False and run.grad_accum > 1:
        yield _on_or_off("sync_each_batch", "reducing the gradients at every step", {"sync_each_batch": True}, _trained)

    def logits(tensor: LiveTensors, peak: str) -> bool:
        return _passing(tensor, peak) and spec.vocab_size in tensor.shape

    if run.loss == "full" and job.objective.supervised:
        loss = job.trainer.memory_efficient_loss(job.behaviours)
        yield _on_or_off(
            "loss", "Liger's chunked loss" if loss == "liger" else f"the {loss} loss", {"loss": loss}, logits
        )
    if run.loss == "full" and job.objective.supervised and "loss" in job.trainer.optimizations:
        yield _on_or_off("loss", "Cut Cross Entropy", {"loss": "cce"}, logits)
    yield from _memory_optimizations(job)
    if run.keep_logits:
        yield _on_or_off("keep_logits", "dropping the logits before backward", {"keep_logits": False}, logits)

    def scores(tensor: LiveTensors, peak: str) -> bool:
        square = len(tensor.shape) > 3 and min(tensor.shape[-2:]) >= run.sequence_len
        # Eager attention also copies the keys and values for each head.
        return _passing(tensor, peak) and (square or (run.attention == "eager" and len(tensor.shape) > 3))

    if run.attention not in FLASH:
        flash = job.capacity.has_bf16 and (run.dtype != "fp32" or run.autocast != "none")
        if flash:
            yield _on_or_off("attention", "FlashAttention", {"attention": "flash_attention_2"}, scores)
        elif run.attention == "eager" and spec.supports_sdpa:
            yield _on_or_off("attention", "SDPA attention", {"attention": "sdpa"}, scores)
    if sizes := _doublings(1, run.eval_batch_size or 0):
        yield _in_steps("eval_batch_size", "evaluation batch {eval_batch_size:,}", sizes, _in_evaluation)
    if (run.eval_samples or 0) > (run.eval_batch_size or 0):
        yield _on_or_off("eval_samples", "no gathered logits", {"eval_samples": 1}, _in_evaluation)
    if run.dpo_reference == "model":
        change = {"dpo_reference": "precomputed"}
        yield _on_or_off("dpo_reference", "precomputed reference scores", change, _anything)
    if run.optimizer == "adamw_torch":
        yield _on_or_off("fused", "fused AdamW", {"optimizer": "adamw_torch_fused"}, _in_update)


def _memory_optimizations(job: Job) -> Iterator[Adjustment]:
    run, offered, plain = job.run, job.trainer.optimizations, has_plain_layers(job.model.spec)
    if run.lora_kernels is False and plain and "lora_kernels" in offered and job.objective.supervised:
        yield _on_or_off("lora_kernels", "fused LoRA kernels", {"lora_kernels": True}, _passing)
    if run.checkpointing and run.checkpointing != "offloaded" and not run.activation_offload:
        for name in [each for each in offered if each in _OFFLOADS]:
            yield _on_or_off("offload", _OFFLOADS[name], {name: OPTIMIZATIONS[name]}, _passing)
            if job.objective.supervised:  # every trainer's first will do for that
                break
    if (
        plain
        and "tiled_mlp" in offered
        and not run.tiled_mlp
        and job.model.spec
        and run.sequence_len > job.trainer.mlp_tile_tokens(job.model.spec)
    ):
        yield _on_or_off("tiled_mlp", "the MLP in slices", {"tiled_mlp": True}, _passing)
    if (share := least_share(job)) and share < 1 and share != run.vllm_share:
        yield _on_or_off("vllm_share", "a share of {vllm_share:g} for vLLM", {"vllm_share": share}, _anything)
    if run.gather_for_generation:
        yield _on_or_off(
            "gather_for_generation", "sampling from the shards", {"gather_for_generation": False}, _anything
        )
    if run.generation == "vllm":
        yield _on_or_off("generation", "vLLM asleep during training", {"generation": "vllm-sleep"}, _anything)


def trainer_adjustments(job: Job) -> Iterator[Adjustment]:
    """Trainers that run the same training in less memory. Each is tried alone."""
    for name in _LEAN_TRAINERS if job.run.engine == "model" and job.run.head == "lm" else ():
        if name != job.run.trainer and job.run.task in (trainer := trainer_named(name)).objectives:
            yield _on_or_off(
                "trainer", f"{trainer.title} in place of {job.trainer.title}", {"trainer": name}, _anything
            )


def _in_evaluation(tensor: LiveTensors, peak: str) -> bool:
    return peak == _EVALUATION and _passing(tensor, peak)


def _in_update(tensor: LiveTensors, peak: str) -> bool:
    return peak == _UPDATE and tensor.category == "temporaries"


def altering_adjustments(job: Job) -> Iterator[Adjustment]:
    """Those that change what is learned, the gentlest first."""
    run = job.run
    if run.engine == "model":
        yield from _precision_adjustments(job)
        if ranks := _doublings(_LOWEST_RANK, run.lora_r or 0):
            yield _in_steps("lora_r", "rank {lora_r}", ranks, _trained, True)
        if run.modules_to_save:
            words = f"freezing {' and '.join(run.modules_to_save)}"
            yield _on_or_off("modules_to_save", words, {"modules_to_save": ()}, _state, True)
    if run.image_size and (sides := _doublings(_SMALLEST_IMAGE, max(map(int, run.image_size.split("x"))))):
        yield Adjustment(
            "image_size", "images of {image_size}", sides, lambda side: {"image_size": f"{side}x{side}"}, _passing, True
        )
    if run.num_generations and run.generation == "transformers":  # accumulation multiplies what is sampled at once
        rows = run.batch_size * run.gpus
        if steps := [each for each in range(1, min(run.grad_accum, 256)) if each * rows % run.num_generations == 0]:
            fewer = _in_steps("grad_accum", "accumulation {grad_accum}", steps, _passing, True)
            yield replace(fewer, resizes_update=True)
    if run.train_vision and run.images:
        yield _on_or_off("train_vision", "a frozen vision tower", {"train_vision": False}, _anything, True)
    if run.sequence_len > SHORTEST_LENGTH:
        stride = _LENGTH_STRIDE if run.sequence_len > 4 * _LENGTH_STRIDE else SHORTEST_LENGTH
        lengths: Sequence[int] = range(stride, run.sequence_len, stride)
        if run.engine == "trace":  # each one tried takes seconds
            lengths = _doublings(SHORTEST_LENGTH, run.sequence_len)
        yield _in_steps("sequence_len", "truncation at {sequence_len:,} tokens", lengths, _passing, True)


def _has_unquantized_experts(job: Job) -> bool:
    stacked = job.model.spec and job.model.spec.num_experts and job.behaviours.experts_are_fused
    return bool(stacked and job.format and not (job.format.saved_only or job.run.quantize_experts))


def _precision_adjustments(job: Job) -> Iterator[Adjustment]:
    run, half = job.run, job.capacity.half_dtype
    if half == "fp16" and run.autocast == "bf16":  # emulated, and with only the math kernel for attention
        change: Change = {"autocast": half, "dtype": "fp32" if run.method == "full" else half}
        yield _on_or_off("dtype", "fp16 in place of emulated bf16", change, _anything, True)
    elif run.dtype == "fp32" and not _upcasts_needlessly(job):
        half = half if run.autocast == "none" else run.autocast
        yield _on_or_off("dtype", f"weights in {half}", {"dtype": half}, _anything, True)
    elif run.kbit_prep == "all" and run.trainer not in CONFIG_FORMATS:
        yield NO_UPCAST
    # bitsandbytes' optimizers take neither FSDP2's tensors nor offloaded ones.
    if run.optimizer in ("adamw_torch", "adamw_torch_fused") and run.cpu_offload == "none":
        name, words = ("adamw_torch_8bit", "torchao's ") if run.strategy == "fsdp2" else ("adamw_8bit", "")
        yield _on_or_off("optimizer", f"{words}8-bit AdamW", {"optimizer": name}, _trained, True)
    if run.method == "full":
        yield _on_or_off("lora", "LoRA in place of full training", {"method": "lora"}, _anything, True)
    if run.method != "qlora" or run.quant == "int8":
        change = {"method": "qlora", "quant": "nf4", "double_quant": True}
        words = "QLoRA in place of full training" if run.method == "full" else "4-bit weights"
        yield _on_or_off("qlora", words, change, _state if run.method == "lora" else _anything, True)
    elif "quantize_experts" in job.trainer.own_options and _has_unquantized_experts(job):
        yield _on_or_off("qlora", "4-bit experts", {"quantize_experts": True}, _state, True)
    elif run.double_quant is False:
        yield _on_or_off("qlora", "double quantization", {"double_quant": True}, _state, True)


def sharding_adjustments(job: Job, *, last_resort: bool) -> Iterator[Adjustment]:
    """A stronger strategy on the same cards, then more cards.

    Streaming every weight to a lone card is so slow that it is offered only as a `last_resort`.
    """
    run = job.run
    splitting = list(_splitting_adjustments(job))
    if run.strategy in ONE_PROCESS:  # it needs no launcher, so it comes first
        yield from splitting
        splitting = []
    if run.engine == "trace" or (job.format and not job.format.shardable):
        yield from splitting
        return
    fsdp = run.strategy.startswith("fsdp")
    whole = run.strategy if fsdp else "zero3"
    ladder = [(whole, "all")] if last_resort or run.strategy != "single" else []
    if not fsdp and run.method == "full":
        ladder.append(("zero3" if run.gpus > 1 or run.strategy == "zero3" else "zero2", "optimizer"))
    if run.gpus > 1:
        ladder.append((whole, "none"))
    if (run.strategy, run.cpu_offload) in ladder:
        ladder = ladder[: ladder.index((run.strategy, run.cpu_offload))]
    # DeepSpeed does not offload quantized weights, and accelerate swaps in its CPU Adam for another optimizer.
    # FSDP updates offloaded weights on the CPU, where bitsandbytes' optimizers do not run.
    by_bitsandbytes = "bit" in run.optimizer  # torchao's are counted with them
    if by_bitsandbytes if fsdp else run.method == "qlora" or "adam" not in run.optimizer:
        ladder = [each for each in ladder if each[1] == "none"]
    steps = [{"strategy": strategy, "cpu_offload": offload} for strategy, offload in ladder]
    if steps:
        yield Adjustment("strategy", "{strategy}{offloading}", range(len(steps)), steps.__getitem__, _state)
    yield from splitting
    if run.method == "qlora" and run.gpus > 1 and not by_bitsandbytes:
        yield from _offloaded_4bit_adjustments(job)
    yield from _more_gpus_adjustments(run, whole)


def samples_per_update(run: Run) -> int:
    return run.batch_size * run.grad_accum * run.replicas


def takes_one_sample_each(run: Run) -> bool:
    """Then an update has no size of its own to keep: it is the number of GPUs."""
    return run.batch_size * run.grad_accum == 1


def _more_gpus_adjustments(run: Run, strategy: str) -> Iterator[Adjustment]:
    """Counts among which an update's samples divide, then those for which it grows as little as it can."""
    most, samples, ways = max(_MOST_GPUS, 4 * run.gpus), samples_per_update(run), run.context_parallel
    words = "{strategy} on {gpus:,} GPUs"

    def keeping(gpus: int) -> Change:
        return {"strategy": strategy, "gpus": gpus}

    def growing(gpus: int) -> Change:
        return {**keeping(gpus), "batch_size": 1} if run.batch_size > 1 else keeping(gpus)

    dividing = (each * ways for each in reversed(_divisors(samples)))
    # Part of a node, or whole nodes.
    if counts := [
        each for each in dividing if run.gpus < each <= most and (each < _USUAL_NODE or each % _SMALL_NODE == 0)
    ]:
        yield Adjustment("gpus", words, counts, keeping, _state)
    if counts := [each for each in reversed(_doublings(2 * run.gpus, most + 1)) if samples * ways % each]:
        words, reaches = (f"batch 1, {words}", _anything) if run.batch_size > 1 else (words, _state)
        yield Adjustment("gpus", words, counts, growing, reaches, resizes_update=True)


def context_adjustments(job: Job) -> Iterator[Adjustment]:
    """Sharing each sequence among the cards at hand, and then among more. The run's own engine comes first."""
    run = job.run
    if run.engine == "trace" or (job.format and not job.format.shardable) or run.sequence_len < _LONG_SEQUENCE:
        return
    engines = {"fsdp2": "ring attention", "zero3": "Ulysses"}
    if "bit" in run.optimizer and not run.optimizer.startswith("adamw_torch"):  # bitsandbytes' take no DTensor
        del engines["fsdp2"]
    at_hand = [each for each in _divisors(run.gpus) if each > run.context_parallel]
    counts = [*at_hand, *_doublings(2 * run.gpus, max(_USUAL_NODE, 2 * run.gpus) + 1)][::-1]

    def change(strategy: str, ways: int) -> Change:
        return {"strategy": strategy, "context_parallel": ways} | ({"gpus": ways} if ways > run.gpus else {})

    for strategy in sorted(engines, key=lambda name: name[:4] != run.strategy[:4]):
        words = f"each sequence shared by {{context_parallel}} GPUs, with {{strategy}} and {engines[strategy]}"
        yield Adjustment("context_parallel", words, counts, partial(change, strategy), _anything)


def _splitting_adjustments(job: Job) -> Iterator[Adjustment]:
    run = job.run
    if run.strategy == "split":
        if run.device_map != "auto":
            yield _on_or_off("strategy", "layers split evenly", {"device_map": "auto"}, _anything)
        counts = range(_MOST_SPLIT_GPUS, run.gpus, -1)
        if counts:
            yield Adjustment("gpus", "layers split over {gpus:,} GPUs", counts, lambda gpus: {"gpus": gpus}, _anything)
    elif run.gpus > 1 and run.strategy in WITHOUT_ENGINE:
        yield _on_or_off("strategy", "layers split over the cards", {"strategy": "split"}, _anything)


def _offloaded_4bit_adjustments(job: Job) -> Iterator[Adjustment]:
    """Only FSDP offloads 4-bit weights. transformers 5 first loads all of them on each card, and Axolotl does not."""
    if not job.run.strategy.startswith("fsdp"):
        yield _on_or_off("strategy", "{strategy}{offloading}", {"strategy": "fsdp", "cpu_offload": "all"}, _anything)
    if not job.trainer.fsdp.stages_quantized(job.run.versions):
        change = {"trainer": "axolotl", "strategy": "fsdp2", "cpu_offload": "all"}
        yield _on_or_off("strategy", "Axolotl's {strategy}{offloading}", change, _anything)
