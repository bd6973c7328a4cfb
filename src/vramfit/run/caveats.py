"""Notes on what the estimate assumes, from a run's options and its model's architecture."""

from collections.abc import Iterator

from vramfit.models.media import has_tower
from vramfit.models.spec import ModelSpec
from vramfit.options.targets import excluded_paths, modules_built
from vramfit.releases import liger
from vramfit.releases.behaviours import unverified_notices
from vramfit.releases.versions import NEWEST
from vramfit.run.images import image_tokens
from vramfit.run.job import Job
from vramfit.run.packages import packages_of
from vramfit.run.parallel.placement import placement_notes
from vramfit.run.rocm import rocm_notes
from vramfit.run.routing import experts_run_one_by_one
from vramfit.run.vllm import vllm_notes
from vramfit.units import ITEM_BYTES, format_bytes

_VOLTA, _TURING = (7, 0), (7, 5)


def caveats(job: Job) -> list[str]:
    versions, used = job.run.versions, packages_of(job.run)
    notices = versions.notices(used) + unverified_notices(versions, used)
    return [*job.model.warnings, *job.notes, *notices, *_of_architecture(job), *_of_options(job)]


def _of_options(job: Job) -> Iterator[str]:
    run, spec = job.run, job.model.spec
    if spec and run.sequence_len > spec.max_length:
        yield f"{run.sequence_len:,} tokens is past the {spec.max_length:,} that {spec.name} was built for."
    if image_tokens(job) >= run.sequence_len:
        yield f"The images alone take {image_tokens(job):,} tokens, so {job.point.length:,} are counted."
    elif job.point.length > run.sequence_len:
        yield f"The trainer pads {run.sequence_len:,} tokens to {job.point.length:,}, so that many are counted."
    if job.trainer.bare_loop and not job.objective.supervised:
        title = job.objective.title
        yield f"{title} is counted as TRL's {title}Trainer runs it with whole logits. For that, use --trainer trl."
    if not job.capacity.has_bf16 and "bf16" in (run.dtype, run.autocast, run.compute_dtype):
        yield f"{run.gpu} has no native bf16: it is emulated, and attention falls back to the math kernel."
    if job.capacity.capability < _TURING:
        since = "2.8" if job.capacity.capability < _VOLTA else "2.11"
        yield f"From {since} on, torch's default build cannot run on {run.gpu}. Install a CUDA 12.6 build, up to 2.14."
    if run.versions == NEWEST and _older_torch_takes_math(job):
        yield (
            "Before torch 2.14, a batch without padding gets the math attention kernel here, which needs far more "
            "memory. If your torch is older, say so: --versions torch=2.13,transformers=5.27"
        )
    if job.format and job.format.has_outliers:
        yield (
            "int8 also copies each input's outlier columns, whose number depends on the data. The peak has none, "
            "and a run fits only if it has room for every column to be one."
        )
    yield from vllm_notes(job)
    yield from rocm_notes(job)
    yield from placement_notes(job)
    if has_tower(job.model) and not run.images:
        yield "This is for batches of text only. For images, add --images N and --image-size."
    if spec and run.liger and not liger.fuses_loss(spec, run.versions):
        lacks = "fused loss" if liger.patches(spec, run.versions) else "kernels"
        yield f"Liger has no {lacks} for {spec.model_type} in {run.versions.liger}, so the model's own are counted."
    if run.strategy == "zero3" and run.method == "qlora":
        yield (f"This assumes bnb_4bit_quant_storage={run.dtype}, without which 4-bit weights are not sharded.")


def _older_torch_takes_math(job: Job) -> bool:
    """Grouped heads need flash attention there, which needs 16 bits and an Ampere card."""
    run, spec = job.run, job.model.spec
    flash_runs = job.capacity.has_bf16 and (run.autocast != "none" or run.dtype != "fp32")
    if job.capacity.architecture.uses_aotriton:  # there, every release does
        return False
    return bool(spec and run.attention == "sdpa" and spec.num_kv_heads < spec.num_query_heads and not flash_runs)


def _of_architecture(job: Job) -> list[str]:
    spec, run = job.model.spec, job.run
    if spec is None:
        return []
    found = list(_of_experts(job, spec)) if spec.num_experts else []
    if run.scan_kernels is False:
        found.append("This is for the delta net in plain PyTorch. With flash-linear-attention, add --scan-kernels.")
    if "m" in spec.mixer_pattern:
        found.append("This is for Mamba-2 in plain PyTorch. With the kernels of mamba-ssm, a run needs less.")
    if job.history.ignores_checkpointing:
        found.append(f"transformers {run.versions.transformers} accepts checkpointing for {spec.name} and does none.")
    if spec.has_bare_projections and run.method != "full":
        found.append(f"{spec.name}'s attention has no linear layers, so it is neither adapted nor quantized.")
    if spared := excluded_paths(spec, run.lora_targets, run.lora_attn):
        found.append(f"To leave attention unadapted, LoraConfig also needs exclude_modules={spared}.")
    return found


def _of_experts(job: Job, spec: ModelSpec) -> Iterator[str]:
    run = job.run
    if experts_run_one_by_one(job):
        yield (
            f"The peak is for even routing, at {spec.experts_per_token} of {spec.num_experts} experts a token. "
            "A run fits only if it also has room for one expert to get every token."
        )
    modules = modules_built(spec, run.head, run.num_labels, job.behaviours).counted()
    stacked = sum(module.parameters * count for module, count in modules if module.group == "experts")
    if job.format and stacked and not (job.format.saved_only or run.quantize_experts):
        dtype = "fp32" if run.kbit_prep == "all" else run.dtype
        upcast = " --kbit-prep all upcasts them; --kbit-prep none does not." if dtype != run.dtype else ""
        yield (
            f"The experts are not quantized: transformers stacks them in tensors that bitsandbytes skips. "
            f"They load in {run.dtype} and take {format_bytes(stacked * ITEM_BYTES[dtype])}.{upcast}"
        )
    if spec.checkpoint_dtype == "mxfp4":
        yield (
            f"The checkpoint is mxfp4, which cannot be trained. This is for its weights dequantized to {run.dtype}, "
            "as with Mxfp4Config(dequantize=True)."
        )
