"""What a model's architecture makes the estimate assume, or makes a run do that its options do not suggest."""

from collections.abc import Iterator

from vramfit.models.families import FAMILIES
from vramfit.models.spec import ModelSpec
from vramfit.run.job import Job
from vramfit.run.targets import excluded_paths, modules_built
from vramfit.run.versions import NEWEST
from vramfit.units import ITEM_BYTES, format_bytes


def architecture_caveats(job: Job) -> list[str]:
    spec, run = job.model.spec, job.run
    if spec is None:
        return []
    found = list(_of_experts(job, spec)) if spec.num_experts else []
    family = FAMILIES.get(spec.model_type, FAMILIES["llama"])
    if family.dropped:
        found.append(
            f"This is approximate: transformers has dropped {spec.model_type}, so nothing checks it. "
            f"It assumes Zipf's law for word frequencies, and {spec.memory_length:,} tokens of memory."
        )
    elif job.history.is_written_otherwise and run.engine == "model":
        found.append(
            f"This follows {spec.model_type} as transformers {NEWEST.transformers} writes it, and earlier releases "
            "differ. With yours installed, use --engine trace --versions installed."
        )
    if job.history.ignores_checkpointing:
        found.append(f"transformers {run.versions.transformers} accepts checkpointing for {spec.name} and does none.")
    if spec.has_bare_projections and run.method != "full":
        found.append(f"{spec.name}'s attention has no linear layers, so it is neither adapted nor quantized.")
    if spared := excluded_paths(spec, run.lora_targets, run.lora_attn):
        found.append(f"To leave attention unadapted, LoraConfig also needs exclude_modules={spared}.")
    return found


def _of_experts(job: Job, spec: ModelSpec) -> Iterator[str]:
    run = job.run
    if job.behaviours.experts_are_fused:
        yield (
            f"Routing is taken to be even: {spec.experts_per_token} of {spec.num_experts} experts a token. "
            "transformers 5 runs them in one product, so uneven routing needs no more."
        )
    else:
        yield (
            f"Routing is taken to be even: {spec.experts_per_token} of {spec.num_experts} experts a token. "
            "An expert that gets more than its share needs larger temporaries."
        )
    modules = modules_built(spec, run.head, run.num_labels, job.behaviours).counted()
    stacked = sum(module.parameters * count for module, count in modules if module.group == "experts")
    if run.method == "qlora" and stacked:
        dtype = "fp32" if run.kbit_prep == "all" else run.dtype
        upcast = " --kbit-prep all upcasts them; --kbit-prep none does not." if dtype != run.dtype else ""
        yield (
            f"The experts are not quantized: transformers stacks them in tensors that bitsandbytes skips. "
            f"They load in {run.dtype} and take {format_bytes(stacked * ITEM_BYTES[dtype])}.{upcast}"
        )
    if stacked and (job.behaviours.experts_are_fused or spec.checkpoint_dtype == "mxfp4"):
        one_layer = format_bytes(stacked // spec.num_layers * ITEM_BYTES[run.dtype])
        yield f"Loading may copy a layer's experts ({one_layer}) to convert them. That copy is not counted."
    if spec.checkpoint_dtype == "mxfp4":
        yield (
            f"The checkpoint is mxfp4, which cannot be trained. This is for its weights dequantized to {run.dtype}, "
            "as with Mxfp4Config(dequantize=True)."
        )
