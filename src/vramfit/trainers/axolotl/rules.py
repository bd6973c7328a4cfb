"""What Axolotl does to a run. benchmarks/axolotl_reference holds this to the real one."""

from collections.abc import Iterator

from vramfit.errors import TrainerRefuses, VramfitError
from vramfit.options.declared import FLASH
from vramfit.options.draft import Draft
from vramfit.options.objectives import OBJECTIVES, ON_THE_CARD
from vramfit.options.workload import Workload
from vramfit.releases.behaviours import Behaviours, behaviours_of
from vramfit.trainers.axolotl.data import preparation
from vramfit.trainers.record import Cast, FsdpRules, Parameter, Reference, Trainer
from vramfit.trainers.trl.rules import require_kto_batch

_ARM_HOSTED = ("GH200", "DGX Spark")
_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_OWN_EMBEDDING = {"gpt_neox": "embed_in", "falcon": "word_embeddings", "nemotron_h": "embeddings"}


def prefers_reentrant(behaviours: Behaviours, strategy: str | None) -> bool:
    """Whether normalize_config makes SFT's checkpointing reentrant by default."""
    return behaviours.axolotl_prefers_reentrant or strategy == "zero3"


def _set_sampling_defaults(draft: Draft) -> None:
    run = draft.run
    if run.gather_for_generation is False:
        raise VramfitError("Axolotl has no key for --gather-for-generation false. Drop it, or use --trainer trl.")
    if run.generation not in ON_THE_CARD or draft.behaviours.axolotl_limits_vllm_context:
        return
    draft.default(vllm_share=0.9)
    if isinstance(run.vllm_max_model_length, int):
        draft.notes.append("Before 0.21, Axolotl gives max_model_len only to a server, and not to this vLLM.")
    run.vllm_max_model_length = None


def embedding_upcast(
    behaviours: Behaviours, method: str, strategy: str, *, needs_16_bits: bool, cuts_loss: bool = False
) -> str:
    """_configure_embedding_dtypes. Attention other than SDPA and eager `needs_16_bits`; `method` is the adapter key."""
    fsdp, spares = strategy.startswith("fsdp"), behaviours.axolotl_spares_embeddings
    narrows = cuts_loss or ((method != "full" or fsdp or needs_16_bits) and not (fsdp and method == "qlora"))
    if narrows:
        return "never" if spares or fsdp else "loading"
    return "never" if fsdp and not spares else "kept"


def _requires_scan_kernels(draft: Draft) -> bool:
    """Axolotl's requirements include flash-linear-attention, except on aarch64."""
    return draft.behaviours.axolotl_requires_scan_kernels and draft.capacity.card not in _ARM_HOSTED


def _set_defaults(draft: Draft) -> None:
    run = draft.run
    draft.default(expandable_segments=run.platform == "linux")
    draft.default(scan_kernels=_requires_scan_kernels(draft) or None)
    _set_sampling_defaults(draft)
    if run.checkpointing in (None, True):
        reentrant = run.task == "sft" and prefers_reentrant(draft.behaviours, run.strategy)
        run.checkpointing = "reentrant" if reentrant else "nonreentrant"
    if run.packing:  # a backend that tells samples apart by itself gets the whole batch as one row
        draft.default(padding_free=run.attention in FLASH)
    if run.method != "full":  # check_auto_enable_lora_kernels
        draft.default(lora_kernels=run.task == "sft" and not run.trust_remote_code)
    if draft.behaviours.trl_fuses_head and run.task in ("grpo", "kto"):
        draft.default(loss="fused")
    if run.method == "lora":
        draft.default(upcast_linears=False)
    if run.method == "qlora":
        _set_quantized_defaults(draft)


def _set_quantized_defaults(draft: Draft) -> None:
    run = draft.run
    if run.kbit_prep not in (None, "none"):
        draft.notes.append("Axolotl has no setting for --kbit-prep: it narrows the norms and the embeddings again.")
    run.kbit_prep = "none"  # `_casts` has what is left of it
    if draft.behaviours.axolotl_loads_in_one_thread:
        draft.default(async_load=False)
    if run.task == "dpo" and not draft.behaviours.dpo_prepares_kbit:  # DPOTrainer adds the adapters
        draft.default(adapter_dtype="bf16")
    if run.strategy == "fsdp2":
        draft.default(efficient_loading=not _cannot_stage(draft))
        is_checked = draft.behaviours.axolotl_refuses_efficient_4bit or draft.behaviours.axolotl_checks_staging
        if run.efficient_loading and is_checked and (cause := _cannot_stage(draft)):
            raise TrainerRefuses(
                f"Axolotl {run.versions.trainer} refuses --efficient-loading under FSDP2 with {cause}. "
                "Turn that off, and each GPU loads the whole model."
            )
        if not draft.behaviours.axolotl_stages_nf4:  # each GPU quantizes the whole model all the same
            run.efficient_loading = False


def _cannot_stage(draft: Draft) -> str | None:
    """The setting, if any, that rules out quantizing in host RAM, after STAGED_NF4_CONSTRAINTS."""
    run = draft.run
    if not draft.behaviours.axolotl_stages_nf4:
        return "4-bit weights"
    if run.quant == "fp4":
        return "--quant fp4"
    return "--dora" if run.dora else "--modules-to-save" if run.modules_to_save else None


def _refusals(draft: Draft) -> Iterator[str]:
    """The validators of utils/schemas/validation.py that options alone can fail."""
    run, behaviours = draft.run, draft.behaviours
    four_bits, dpo = run.quant in ("nf4", "fp4"), run.task in ("dpo", "kto", "orpo")
    if run.strategy == "fsdp" and not behaviours.axolotl_has_fsdp1:
        yield "FSDP1, which it dropped in 0.20. Use --strategy fsdp2, or --versions axolotl=0.19."
    if run.strategy == "fsdp" and "8bit" in str(run.optimizer) and run.cpu_offload == "all":
        yield "8-bit optimizers with FSDP1's offloading. Use --optimizer adamw_torch."
    if run.strategy == "fsdp2" and run.optimizer == "adamw_8bit" and behaviours.axolotl_refuses_8bit_fsdp2:
        yield "adamw_8bit with FSDP2. Use another --optimizer."
    if run.strategy == "fsdp2" and dpo and run.quant and behaviours.axolotl_refuses_quantized_fsdp2_rl:
        yield f"quantized weights in {draft.objective.title} with FSDP2. Use --method lora, or --strategy ddp."
    is_reentrant = run.checkpointing == "reentrant"
    if dpo and four_bits and run.gpus > 1 and is_reentrant and behaviours.axolotl_refuses_reentrant_qlora_rl:
        yield f"reentrant checkpointing in QLoRA {draft.objective.title} on several GPUs. Make it nonreentrant."


def _finish(draft: Draft) -> None:
    run, flash = draft.run, draft.run.attention in FLASH
    usual = embedding_upcast(
        draft.behaviours, run.method, run.strategy, needs_16_bits=flash, cuts_loss=run.loss == "cce"
    )
    draft.default(upcast_embeddings=usual)
    require_kto_batch(draft)
    if refused := next(_refusals(draft), None):
        raise TrainerRefuses(f"Axolotl {run.versions.trainer} refuses {refused}")


def _casts(job: Workload) -> Iterator[Cast]:
    """_configure_embedding_dtypes. It finds modules by name, and so passes over GPT-2's ln_1, for one."""
    run, spec = job.run, job.model.spec
    if run.strategy == "zero3":  # a partitioned weight is empty, and DeepSpeed gives them all one type
        return
    embedding = _OWN_EMBEDDING.get(spec.model_type if spec else "", "embed_tokens")
    tied = spec is not None and spec.tied_embeddings

    def is_table(each: Parameter) -> bool:
        shares_head = tied and each.role == "embedding" and each.module not in _POSITION_TABLES
        return (each.role == "head" and each.module != "score") or each.module == embedding or shares_head

    def is_named(each: Parameter) -> bool:
        return "norm" in each.module or is_table(each)

    def is_upcast(each: Parameter) -> bool:
        return run.upcast_embeddings != "never" or not is_table(each)

    fsdp, kept = run.strategy.startswith("fsdp"), run.upcast_embeddings == "kept"
    if kept or not fsdp:
        yield Cast(lambda each: (is_named(each) and is_upcast(each)) or each.module == "gate", "fp32")
    if run.upcast_linears or (run.method == "qlora" and not fsdp):  # prepare_model_for_kbit_training
        yield Cast(is_upcast, "fp32")
    if not kept:
        yield Cast(is_named, run.dtype)


def _casts_after_adapters(job: Workload) -> Iterator[Cast]:
    """DPOTrainer narrows all that is trained in a quantized model."""
    if job.run.task == "dpo" and job.run.method == "qlora" and job.run.adapter_dtype == "bf16":
        yield Cast(lambda each: each.trained, "bf16")


TRAINER = Trainer(
    name="axolotl",
    title="Axolotl",
    preparation=preparation,
    objectives=tuple(OBJECTIVES),
    optimizations=("loss", "checkpointing", "lora_kernels", "tiled_mlp", "activation_offload"),
    own_options=("upcast_embeddings", "upcast_linears", "quantize_experts"),
    reference=lambda job: Reference(casts=tuple(_casts(job))),  # it loads both models with one loader
    turns_cache_off=lambda behaviours: True,
    fsdp=FsdpRules(
        shards_by_itself=True,
        upcasts_shards=False,
        stages_quantized=lambda versions: behaviours_of(versions).axolotl_stages_nf4,
    ),
    set_defaults=_set_defaults,
    finish=_finish,
    casts_before_adapters=_casts,
    casts_after_adapters=_casts_after_adapters,
    pads_to_multiple=lambda job: 64 if job.run.task == "sft" else 1,
    loads_with_device_map=True,
)
