"""What each release does to memory, by name. `history.py` has what holds of one family alone."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any

from vramfit.releases.dates import RELEASES, numbers_of, release_of
from vramfit.releases.versions import Versions

# The newest release of each package that vramfit has been compared with. benchmarks/upstream reviews later ones.
VERIFIED_THROUGH = {
    "torch": "2.16.0",
    "transformers": "5.27.1",
    "peft": "0.22.0",
    "trl": "1.21.0",
    "bitsandbytes": "0.51.0",
    "accelerate": "1.16.0",
    "deepspeed": "0.20.4",
    "liger": "0.8.7",
    "axolotl": "0.21.0",
    "llamafactory": "0.9.5",
    "swift": "4.6.0",
    "unsloth": "2026.10.9",
    # No answer depends on which release of these a run has.
    "unsloth-zoo": "2026.12.13",
    "vllm": "0.36.0",
    "fla-core": "0.6.2",
    "cut-cross-entropy": "25.1.1",
}


def is_within(version: str, since: str, before: str = "9999.0") -> bool:
    return numbers_of(since, 0) <= numbers_of(version) < numbers_of(before, 0)


def _holds(library: str, since: str = "0.0", before: str = "9999.0", *, traced: bool = True) -> Any:
    """Not `traced` if the tracer runs none of the code concerned, so that the installed release does not matter."""
    return field(metadata={"library": library, "since": since, "before": before, "traced": traced})


@dataclass(frozen=True)
class Behaviours:
    # torch
    fused_adamw_is_stable: bool = _holds("torch", since="2.8")
    sdpa_takes_grouped_heads: bool = _holds("torch", since="2.5")
    math_attention_upcasts: bool = _holds("torch", since="2.5")
    efficient_attention_takes_grouped_heads: bool = _holds("torch", since="2.14")
    cudnn_attention_comes_first: bool = _holds("torch", since="2.9")
    aotriton_is_recent: bool = _holds("torch", since="2.14", traced=False)  # 0.12 or later; older builds were not read
    addmm_takes_output_dtype: bool = _holds("torch", since="2.8")
    blackwell_has_large_workspace: bool = _holds("torch", since="2.11")
    cublaslt_has_own_workspace: bool = _holds("torch", before="2.11")
    fsdp2_reduces_in_shard_dtype: bool = _holds("torch", since="2.15")  # where its policy names no reduce_dtype
    # 2.15 was not read, so it is given the costlier side of these three.
    fsdp2_frees_last_buffer_early: bool = _holds("torch", since="2.16")  # release_all_gather_state_for_comm_reuse
    fsdp2_accumulates_in_place: bool = _holds("torch", since="2.16")  # in a wider dtype too
    mean_gradient_is_a_view: bool = _holds("torch", since="2.16")

    # transformers: loading
    loading_warms_allocator: bool = _holds("transformers", since="4.50")
    warm_up_counts_quantized_bytes: bool = _holds("transformers", since="5.0")
    loading_outruns_quantization: bool = _holds("transformers", since="5.0", before="5.4")
    quantizing_transposes_on_card: bool = _holds("transformers", since="5.0")
    quantized_weights_return_to_host: bool = _holds("transformers", before="5.0")  # under FSDP's efficient loading
    placeholders_take_memory: bool = _holds("transformers", since="5.0", before="5.27", traced=False)  # they are zeros
    mxfp4_unpacking_retries_on_host: bool = _holds("transformers", since="5.2", traced=False)
    device_map_takes_all_as_quantized: bool = _holds("transformers", before="5.0", traced=False)  # but the head
    device_map_leaves_room_for_largest_module: bool = _holds("transformers", since="5.18", traced=False)
    tokenizers_are_built_by_class: bool = _holds("transformers", since="5.0")
    # transformers: the model
    masks_have_one_builder: bool = _holds("transformers", since="4.53")  # masking_utils
    layer_hooks_run_outside_checkpoints: bool = _holds("transformers", since="5.23", traced=False)
    rotary_keeps_original_frequencies: bool = _holds("transformers", since="5.0")
    attention_passes_grouped_heads: bool = _holds("transformers", since="4.54")
    masks_are_boolean: bool = _holds("transformers", since="4.53")
    bare_calls_get_a_mask: bool = _holds("transformers", since="4.53", before="5.0")
    model_returns_fp32_logits: bool = _holds("transformers", before="4.46")
    loss_copies_shifted_logits: bool = _holds("transformers", before="4.49")
    multimodal_loss_gathers_logits: bool = _holds("transformers", before="5.17")
    sdpa_copies_inputs: bool = _holds("transformers", since="4.48", before="4.56")
    cache_copies_first_states: bool = _holds("transformers", since="4.56")
    cache_gives_values_key_dtype: bool = _holds("transformers", since="4.56", before="5.24")
    experts_are_fused: bool = _holds("transformers", since="5.0")
    experts_are_weighed_while_sorted: bool = _holds("transformers", before="5.26")
    soft_capped_attention_takes_sdpa: bool = _holds("transformers", since="4.48", before="5.21")
    image_masks_refuse_flash: bool = _holds("transformers", since="5.24")
    layers_checkpoint_themselves: bool = _holds("transformers", since="4.52")
    # transformers: Trainer
    trainer_skips_liger_logits: bool = _holds("transformers", since="5.15")
    trainer_prefers_fused_adamw: bool = _holds("transformers", since="4.54")
    trainer_has_ring_attention: bool = _holds("transformers", since="4.56", traced=False)
    trainer_has_ulysses: bool = _holds("transformers", since="5.0", traced=False)
    trainer_evaluates_in_the_ring: bool = _holds("transformers", since="5.27", traced=False)
    trainer_disables_cache: bool = _holds("transformers", since="5.0")
    checkpointing_is_nonreentrant: bool = _holds("transformers", since="5.0")
    checkpointing_makes_inputs_require_grad: bool = _holds("transformers", since="5.0")
    embeddings_keep_32bit_state: bool = _holds("transformers", since="4.52")
    # transformers: a trainer's file
    loading_follows_checkpoint_dtype: bool = _holds("transformers", since="5.0")
    trainer_has_adafactor_switch: bool = _holds("transformers", before="5.0")
    trainer_prefers_fsdp2: bool = _holds("transformers", since="5.10")
    checkpointing_has_new_name: bool = _holds("transformers", since="5.23")
    arguments_announce_fsdp: bool = _holds("transformers", before="5.0")  # with ACCELERATE_USE_FSDP
    arguments_are_those_of_5_6: bool = _holds("transformers", since="5.6", before="5.7", traced=False)

    # accelerate
    fsdp2_upcasts_frozen_weights: bool = _holds("accelerate", before="1.13")
    fsdp2_upcasts_before_sharding: bool = _holds("accelerate", since="1.14")
    accelerate_has_ring_attention: bool = _holds("accelerate", since="1.10", traced=False)
    accelerate_has_ulysses: bool = _holds("accelerate", since="1.12", traced=False)
    fsdp2_splits_root: bool = _holds("accelerate", since="1.14")

    # DeepSpeed. Where a change came between two releases that were read, the costlier way is taken in between.
    zero_makes_buckets_before_backward: bool = _holds("deepspeed", before="0.17.5")  # not for the first gradient
    zero_clones_shard_on_card: bool = _holds("deepspeed", since="0.18.1")  # even a master shard that is offloaded
    zero_accumulates_shard_in_fp32: bool = _holds("deepspeed", since="0.20")  # stages 1 and 2 heed grad_accum_dtype
    zero_shards_bf16_at_stage_0: bool = _holds("deepspeed", before="0.18")  # with BF16_Optimizer

    # peft
    adapters_are_upcast: bool = _holds("peft", since="0.12")
    adapters_start_in_compute_dtype: bool = _holds("peft", since="0.19")
    saved_modules_are_copied_twice: bool = _holds("peft", before="0.15")
    dora_reuses_base_output: bool = _holds("peft", since="0.14")
    dora_drops_identity: bool = _holds("peft", since="0.19")
    experts_keep_former_names: bool = _holds("peft", since="0.19")  # so gate_proj reaches a stack of them
    merged_experts_are_cached: bool = _holds("peft", since="0.19")
    expert_adapters_make_a_delta: bool = _holds("peft", before="0.21")
    mamba_outputs_refuse_adapters: bool = _holds("peft", since="0.20")
    kbit_prep_empties_cache: bool = _holds("peft", since="0.20")

    # bitsandbytes
    matmul_4bit_keeps_input: bool = _holds("bitsandbytes", before="0.43.2")
    matmul_4bit_dequantizes_to_compute_dtype: bool = _holds("bitsandbytes", since="0.50")
    linear_4bit_follows_input_dtype: bool = _holds("bitsandbytes", before="0.47")
    optimizer_blocks_are_small: bool = _holds("bitsandbytes", since="0.44")

    # Liger
    liger_upcasts_chunks: bool = _holds("liger", before="0.5")
    liger_keeps_last_chunk: bool = _holds("liger", before="0.8.3")
    liger_always_sums_in_place: bool = _holds("liger", before="0.6.2")  # the head's gradient, as in the next two
    liger_sums_fp32_in_place: bool = _holds("liger", since="0.8.1")
    liger_sums_16_bits_in_place: bool = _holds("liger", since="0.8.3")
    liger_enlarges_gpt_oss_chunks: bool = _holds("liger", since="0.8.3")
    liger_fuses_experts: bool = _holds("liger", since="0.8")

    # TRL
    trl_prepares_kbit: bool = _holds("trl", before="0.26")
    trl_prepares_wrapped_models: bool = _holds("trl", since="0.20")  # and not only those that it gives adapters
    trl_preparation_narrows_adapters: bool = _holds("trl", before="0.9")
    trl_disables_cache: bool = _holds("trl", since="0.22")
    trl_is_nonreentrant: bool = _holds("trl", since="0.27")
    trl_splits_named_model: bool = _holds("trl", since="0.26", traced=False)  # create_model_from_path's device_map
    trl_refuses_data_parallel: bool = _holds("trl", since="1.15", traced=False)
    trl_measures_accuracy: bool = _holds("trl", since="0.15")
    trl_measures_entropy: bool = _holds("trl", since="0.22")
    trl_entropy_takes_128_rows: bool = _holds("trl", since="0.23")
    trl_entropy_follows_shift: bool = _holds("trl", since="1.3")
    trl_has_log_probability_kernel: bool = _holds("trl", since="1.14")
    trl_skips_liger_logits: bool = _holds("trl", since="0.29")
    trl_chunks_loss: bool = _holds("trl", since="1.7")
    trl_fuses_head: bool = _holds("trl", since="1.15")
    trl_pads_for_cudnn: bool = _holds("trl", since="1.20")
    trl_offers_chunked_loss: bool = _holds("trl", since="1.4", before="1.15")
    trl_offloads_activations: bool = _holds("trl", since="0.18", traced=False)
    trl_packs_by_position: bool = _holds("trl", since="0.19")
    trl_joins_packed_rows: bool = _holds("trl", since="0.19", before="1.18")
    trl_has_accelerate_shard_reference: bool = _holds("trl", since="1.21", traced=False)  # prepare_fsdp, for FSDP2
    # TRL's files
    trl_refuses_auto_padding: bool = _holds("trl", since="0.18", before="1.16")
    trl_cannot_truncate_joined_rows: bool = _holds("trl", since="1.0", before="1.18")
    trl_reads_max_length: bool = _holds("trl", since="0.16")
    trl_reads_max_seq_length: bool = _holds("trl", before="0.20")
    trl_mixes_bf16_by_default: bool = _holds("trl", since="0.19")
    trl_checkpoints_by_default: bool = _holds("trl", since="0.22")
    trl_reads_dtype: bool = _holds("trl", since="0.23")
    trl_reads_torch_dtype: bool = _holds("trl", before="0.27")
    trl_merges_model_kwargs: bool = _holds("trl", since="1.15")
    trl_mixes_datasets: bool = _holds("trl", since="0.22")  # DatasetMixtureConfig
    orpo_is_experimental: bool = _holds("trl", since="0.29")
    # TRL's GRPO
    grpo_has_dapo: bool = _holds("trl", since="0.22")
    grpo_has_reference: bool = _holds("trl", before="0.19")  # by default, as are the next two
    grpo_colocates_vllm: bool = _holds("trl", since="1.0")
    grpo_completions_are_longer: bool = _holds("trl", since="1.10")
    grpo_starts_vllm_on_a_device: bool = _holds("trl", before="0.16")  # vllm_device, from the first process
    grpo_has_vllm_modes: bool = _holds("trl", since="0.18")
    grpo_limits_vllm_context: bool = _holds("trl", since="0.18", before="0.26")  # to a prompt and its completion
    grpo_wakes_vllm_weights_first: bool = _holds("trl", since="0.25")
    grpo_sends_packed_weights: bool = _holds("trl", before="1.18")  # 1.17.1 does, and 1.20 dequantizes them
    vllm_graphs_exceed_share: bool = _holds("trl", before="1.7")  # it takes no vLLM as new as 0.21, which budgets them
    grpo_quantizes_vllm: bool = _holds("trl", since="0.26", before="1.18")
    grpo_gathers_model_to_merge: bool = _holds("trl", before="1.21", traced=False)  # under ZeRO-3, for vLLM
    grpo_reloads_vllm_by_module: bool = _holds("trl", since="1.21", traced=False)  # reload_weights, not load_weights
    grpo_sends_through_buffers: bool = _holds("trl", since="1.11", traced=False)  # to a server
    grpo_refuses_quantized_checkpoints: bool = _holds("trl", since="1.21", traced=False)  # for a colocated vLLM
    # TRL's DPO
    dpo_selects_log_probabilities: bool = _holds("trl", since="0.15")
    dpo_asks_for_hidden_states: bool = _holds("trl", since="0.19", before="0.29")
    dpo_prepares_kbit: bool = _holds("trl", before="0.29")
    dpo_joins_rows: bool = _holds("trl", since="0.15", before="0.29")
    dpo_liger_needs_reference: bool = _holds("trl", since="0.29", before="1.15")
    dpo_can_force_reference: bool = _holds("trl", before="0.29")
    dpo_holds_outputs: bool = _holds("trl", since="0.29")
    dpo_copies_shifted_logits: bool = _holds("trl", since="0.29", before="1.6")

    # Axolotl. Each of its behaviours is false in a run of another trainer, as are LLaMA-Factory's.
    axolotl_has_fsdp1: bool = _holds("axolotl", before="0.20")
    axolotl_stages_nf4: bool = _holds("axolotl", since="0.20")  # in host RAM, so no GPU holds the whole 4-bit model
    axolotl_spares_embeddings: bool = _holds("axolotl", since="0.20")  # _configure_embedding_dtypes
    axolotl_prefers_reentrant: bool = _holds("axolotl", before="0.21")
    axolotl_limits_vllm_context: bool = _holds("axolotl", since="0.21")  # GRPOStrategy.get_vllm_kwargs
    axolotl_requires_scan_kernels: bool = _holds("axolotl", since="0.15")
    axolotl_loads_in_one_thread: bool = _holds("axolotl", since="0.15")  # a model that it quantizes
    axolotl_reads_attn_implementation: bool = _holds("axolotl", since="0.12")
    axolotl_refuses_efficient_4bit: bool = _holds("axolotl", since="0.12", before="0.13")
    axolotl_checks_staging: bool = _holds("axolotl", since="0.19")
    axolotl_refuses_8bit_fsdp2: bool = _holds("axolotl", since="0.8.1")
    axolotl_refuses_quantized_fsdp2_rl: bool = _holds("axolotl", since="0.12")
    axolotl_refuses_reentrant_qlora_rl: bool = _holds("axolotl", since="0.8")

    # LLaMA-Factory
    llamafactory_loads_as_saved: bool = _holds("llamafactory", since="0.9.4")
    llamafactory_expands_segments: bool = _holds("llamafactory", since="0.9.3")
    llamafactory_overrides_fsdp2_checkpointing: bool = _holds("llamafactory", since="0.9.4")
    llamafactory_reads_with_omegaconf: bool = _holds("llamafactory", since="0.9.4")
    llamafactory_fails_on_json: bool = _holds("llamafactory", since="0.9.5", before="0.9.6")
    llamafactory_shards_badam: bool = _holds("llamafactory", since="0.8.3")
    llamafactory_joins_one_row: bool = _holds("llamafactory", since="0.9.5")  # its collator asserts a batch of one
    llamafactory_checks_neat_packing: bool = _holds("llamafactory", since="0.9.4", before="0.9.5")
    llamafactory_checks_pissa: bool = _holds("llamafactory", since="0.8.3")
    llamafactory_checks_mixing: bool = _holds("llamafactory", since="0.8.3")
    llamafactory_refuses_quantized_dora: bool = _holds("llamafactory", since="0.9.3")
    llamafactory_refuses_sharded_4bit_checkpoints: bool = _holds("llamafactory", since="0.8.3")

    # Unsloth, with the unsloth-zoo of the same month. Each month's last release was read, and the costlier way is
    # taken in between.
    trainer_has_fp8_backward: bool = _holds("unsloth", since="2025.10.12")
    adaptive_loss_is_uncapped: bool = _holds("unsloth", before="2026.7.6")
    adaptive_loss_budgets_compiled_chunk: bool = _holds("unsloth", before="2026.9.14")  # 4 bytes a logit, not 16
    adaptive_loss_is_kept_for_evaluation: bool = _holds("unsloth", since="2026.10.9")  # unless metrics need logits
    four_bit_experts_are_grouped: bool = _holds("unsloth", since="2026.7")  # gpt-oss's, as are the next two
    four_bit_experts_take_adapters: bool = _holds("unsloth", since="2026.7")  # get_moe_target_modules
    four_bit_experts_infer_densely: bool = _holds("unsloth", before="2026.10.9")
    unsloth_quantizes_stacked_experts: bool = _holds("unsloth", since="2026.6.9")
    unsloth_heeds_max_length: bool = _holds("unsloth", since="2026.9.14")  # SFTConfig's, beside the model's
    unsloth_drops_kl: bool = _holds("unsloth", since="2026.9.14")  # with the losses dapo and dr_grpo
    unsloth_has_fsdp2: bool = _holds("unsloth", since="2026.10")


@lru_cache(maxsize=64)
def behaviours_of(versions: Versions) -> Behaviours:
    releases = versions.packages()

    def holds(library: str, since: str, before: str, traced: bool) -> bool:
        return library in releases and is_within(releases[library], since, before)

    return Behaviours(**{each.name: holds(**each.metadata) for each in fields(Behaviours)})


def unverified_notices(versions: Versions, used: Collection[str]) -> list[str]:
    """For releases that are known to be out. `Versions.notices` speaks of the others."""
    return [
        f"{library} {version} is not yet verified, and is treated as {VERIFIED_THROUGH[library]}."
        for library, version in versions.packages().items()
        if library in used
        and release_of(version) in RELEASES.get(library, ())
        and numbers_of(version, 0) > numbers_of(VERIFIED_THROUGH[library])
    ]
