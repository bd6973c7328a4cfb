# For each package: a file of src/vramfit, and under it the upstream files and the definitions in them that it follows.
# A name is a function, a class, Class.method or a constant.
torch:
  peak_model/layers/attention/context.py:
    torch/distributed/tensor/experimental/_context_parallel/_attention.py: >-
      _templated_ring_attention _templated_ring_attention_backward _SDPAMerger _AllGatherRotater _partial_update
  peak_model/loop/optimizers.py:
    torch/optim/adam.py: Adam._init_group _multi_tensor_adam _fused_adam
    torch/optim/sgd.py: _multi_tensor_sgd
    torch/nn/utils/clip_grad.py: _get_total_norm _clip_grads_with_norm_
  peak_model/loop/sharding/fsdp1.py:
    torch/distributed/fsdp/_runtime_utils.py: _unshard _reshard _post_backward_hook _reduce_grad _should_free_in_backward
    torch/distributed/fsdp/_optim_utils.py: _allgather_orig_param_states
  peak_model/loop/sharding/fsdp2.py:
    torch/distributed/fsdp/_fully_shard/_fsdp_collectives.py: foreach_all_gather foreach_all_gather_copy_out foreach_reduce
    torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py: FSDPParamGroup.wait_for_unshard FSDPParamGroup.post_backward FSDPParamGroup._set_unsharded_grad_dtypes
    torch/distributed/fsdp/_fully_shard/_fsdp_param.py: FSDPParam.unsharded_grad_dtype FSDPParam.init_dtype_attrs
  peak_model/core/autograd.py:
    torch/utils/checkpoint.py: CheckpointFunction _checkpoint_hook _recomputation_hook
transformers:
  peak_model/layers/blocks.py:
    transformers/models/llama/modeling_llama.py: LlamaDecoderLayer.forward LlamaAttention.forward LlamaModel.forward
  peak_model/layers/attention/functions.py:
    transformers/integrations/sdpa_attention.py: sdpa_attention_forward use_gqa_in_sdpa
    transformers/integrations/flash_attention.py: flash_attention_forward
    transformers/integrations/flex_attention.py: flex_attention_forward
    transformers/modeling_flash_attention_utils.py: _flash_attention_forward _upad_input
  peak_model/objectives/losses.py:
    transformers/loss/loss_utils.py: ForCausalLMLoss fixed_cross_entropy
  peak_model/loop/loading.py:
    transformers/modeling_utils.py: caching_allocator_warmup
    transformers/core_model_loading.py: convert_and_load_state_dict_in_model
  run/parallel/placement.py:
    transformers/integrations/accelerate.py: _get_device_map get_balanced_memory infer_auto_device_map
  peak_model/loop/training.py:
    transformers/trainer.py: Trainer.training_step Trainer.compute_loss
  peak_model/loop/evaluation.py:
    transformers/trainer.py: Trainer.prediction_step Trainer.evaluation_loop
peft:
  peak_model/layers/projections.py:
    peft/tuners/lora/layer.py: Linear.forward ParamWrapper.forward
    peft/tuners/lora/bnb.py: Linear4bit.forward Linear8bitLt.forward
    peft/tuners/lora/dora.py: DoraLinearLayer.forward
  peak_model/loop/preparation.py:
    peft/utils/other.py: prepare_model_for_kbit_training
    peft/tuners/tuners_utils.py: cast_adapter_dtype
trl:
  peak_model/objectives/losses.py:
    trl/trainer/sft_trainer.py: SFTTrainer.compute_loss
    trl/trainer/utils.py: add_fused_lm_head
    trl/kernels/chunked_logprob.py: ChunkedLogProbFunction
  peak_model/objectives/dpo.py:
    trl/trainer/dpo_trainer.py: DPOTrainer._compute_loss
  peak_model/objectives/kto.py:
    trl/trainer/kto_trainer.py: KTOTrainer._compute_loss
  peak_model/objectives/orpo.py:
    trl/experimental/orpo/orpo_trainer.py: ORPOTrainer.concatenated_forward
  peak_model/objectives/reward.py:
    trl/trainer/reward_trainer.py: RewardTrainer.compute_loss
  peak_model/objectives/grpo.py:
    trl/trainer/grpo_trainer.py: GRPOTrainer._get_per_token_logps_and_entropies GRPOTrainer._compute_loss
    trl/generation/vllm_generation.py: VLLMGeneration.sync_weights VLLMGeneration.generate
  peak_model/loop/sharding/zero3.py:
    trl/generation/vllm_generation.py: VLLMGeneration._iter_named_params VLLMGeneration._iter_model_params
    trl/models/utils.py: prepare_deepspeed unwrap_model_for_generation
  run/vllm.py:
    trl/generation/vllm_generation.py: VLLMGeneration._init_vllm
  run/fsdp.py:
    trl/models/utils.py: prepare_fsdp
bitsandbytes:
  peak_model/formats/four_bit.py:
    bitsandbytes/autograd/_functions.py: MatMul4Bit matmul_4bit
    bitsandbytes/nn/modules.py: Linear4bit.forward Params4bit._quantize
    bitsandbytes/functional.py: quantize_4bit dequantize_4bit
    bitsandbytes/backends/cuda/ops.py: _
  peak_model/formats/int8.py:
    bitsandbytes/autograd/_functions.py: MatMul8bitLt
    bitsandbytes/backends/cuda/ops.py: _int8_linear_matmul_impl
  peak_model/loop/optimizers.py:
    bitsandbytes/optim/optimizer.py: Optimizer2State.init_state Optimizer1State.init_state Optimizer8bit.get_state_buffer
accelerate:
  run/fsdp.py:
    accelerate/utils/fsdp_utils.py: fsdp2_prepare_model fsdp2_load_full_state_dict
    accelerate/accelerator.py: Accelerator.prepare_model Accelerator._prepare_fsdp2
deepspeed:
  peak_model/layers/attention/context.py:
    deepspeed/runtime/sequence_parallel/ulysses_sp.py: UlyssesSPAttentionHF
  peak_model/loop/sharding/zero12.py:
    deepspeed/runtime/zero/stage_1_and_2.py: >-
      DeepSpeedZeroOptimizer.__init__ DeepSpeedZeroOptimizer.step DeepSpeedZeroOptimizer.average_tensor
      DeepSpeedZeroOptimizer.reduce_independent_p_g_buckets_and_remove_grads
  peak_model/loop/sharding/zero3.py:
    deepspeed/runtime/zero/stage3.py: >-
      DeepSpeedZeroOptimizer_Stage3._setup_for_real_optimizer DeepSpeedZeroOptimizer_Stage3.partition_grads
      DeepSpeedZeroOptimizer_Stage3.step
    deepspeed/runtime/zero/partitioned_param_coordinator.py: PartitionedParameterCoordinator
liger:
  peak_model/kernels/liger.py:
    liger_kernel/ops/fused_linear_cross_entropy.py: fused_linear_cross_entropy_forward fused_linear_cross_entropy_backward
    liger_kernel/ops/rms_norm.py: rms_norm_forward rms_norm_backward LigerRMSNormFunction
    liger_kernel/ops/swiglu.py: swiglu_forward swiglu_backward LigerSiLUMulFunction
    liger_kernel/ops/geglu.py: geglu_forward geglu_backward
    liger_kernel/ops/rope.py: rope_forward rope_backward
  peak_model/kernels/liger_experts.py:
    liger_kernel/ops/fused_moe.py: LigerFusedMoEFunction compute_routing_metadata
  releases/liger.py:
    liger_kernel/transformers/monkey_patch.py: MODEL_TYPE_TO_APPLY_LIGER_FN
fla-core:
  peak_model/kernels/linear_attention.py:
    fla/ops/gated_delta_rule/chunk.py: ChunkGatedDeltaRuleFunction
    fla/ops/gated_delta_rule/chunk_fwd.py: chunk_gated_delta_rule_fwd
    fla/ops/gated_delta_rule/chunk_bwd.py: chunk_gated_delta_rule_bwd
    fla/ops/gated_delta_rule/chunk_bwd_wy.py: chunk_gated_delta_rule_bwd_wy_dqkg
cut-cross-entropy:
  peak_model/kernels/lean_losses.py:
    cut_cross_entropy/cce.py: LinearCrossEntropyFunction
    cut_cross_entropy/cce_backward.py: cce_backward_kernel
vllm:
  run/vllm.py:
    vllm/v1/kv_cache_interface.py: KVCacheLayerConfig.max_memory_usage_bytes AttentionSpec MLAAttentionSpec
    vllm/v1/worker/utils.py: request_memory
    vllm/v1/worker/gpu_worker.py: Worker.determine_available_memory
  peak_model/objectives/grpo.py:
    vllm/v1/worker/gpu_worker.py: Worker.sleep Worker.wake_up
    vllm/distributed/weight_transfer/inproc_engine.py: InprocWeightTransferEngine
axolotl:
  trainers/axolotl/rules.py:
    axolotl/loaders/model.py: ModelLoader._configure_embedding_dtypes
    axolotl/utils/config/__init__.py: normalize_config
  peak_model/kernels/fused_lora.py:
    axolotl/kernels/lora.py: matmul_lora LoRA_MLP LoRA_QKV LoRA_O
  peak_model/kernels/tiled_mlp.py:
    axolotl/monkeypatch/tiled_mlp/base.py: TiledMLP GradientAccumulator
llamafactory:
  trainers/llamafactory/rules.py:
    llamafactory/model/adapter.py: init_adapter _setup_lora_tuning
    llamafactory/model/model_utils/checkpointing.py: prepare_model_for_training
  trainers/llamafactory/checks.py:
    llamafactory/hparams/parser.py: get_train_args
    llamafactory/model/model_utils/quantization.py: configure_quantization
swift:
  trainers/swift/rules.py:
    swift/trainers/mixin.py: SwiftMixin._fix_gradient_checkpointing SwiftMixin._prepare_gradient_checkpointing
    swift/pipelines/train/tuner.py: TunerMixin.prepare_model get_target_modules get_modules_to_save
  trainers/swift/keys.py:
    swift/arguments/sft_args.py: SftArguments
    swift/arguments/rlhf_args.py: RLHFArguments
    swift/arguments/base_args/model_args.py: ModelArguments
    swift/arguments/base_args/quant_args.py: QuantizeArguments
    swift/trainers/arguments.py: TrainArgumentsMixin
    swift/trainers/seq2seq_trainer.py: Seq2SeqTrainer.compute_loss
    swift/utils/env.py: is_mp
  trainers/swift/media.py:
    swift/model/models/qwen.py: patch_qwen_vl_utils compat_qwen_vl_utils
  peak_model/objectives/dpo.py:
    swift/rlhf_trainers/rlhf_mixin.py: RLHFTrainerMixin.get_per_token_logps RLHFTrainerMixin.concatenated_forward
    swift/rlhf_trainers/dpo_trainer.py: DPOTrainer.concatenated_forward
unsloth:
  peak_model/kernels/fused_lora.py:
    unsloth/kernels/fast_lora.py: LoRA_MLP LoRA_QKV LoRA_W
    unsloth/kernels/utils.py: matmul_lora
  peak_model/loop/colocated.py:
    unsloth/kernels/utils.py: fast_dequantize
    unsloth/models/llama.py: LlamaRotaryEmbedding
  peak_model/layers/blocks.py:
    unsloth/models/llama.py: LlamaAttention_fast_forward LlamaDecoderLayer_fast_forward LlamaModel_fast_forward
  trainers/unsloth/rules.py:
    unsloth/models/llama.py: FastLlamaModel.get_peft_model FastLlamaModel.patch_peft_model
  trainers/unsloth/checkpoints.py:
    unsloth/models/loader_utils.py: BAD_MAPPINGS
  peak_model/layers/network.py:
    unsloth/models/_utils.py: skip_checkpointing
unsloth-zoo:
  peak_model/kernels/lean_losses.py:
    unsloth_zoo/fused_losses/cross_entropy_loss.py: UnslothFusedLoss compute_fused_ce_loss get_chunk_size _get_chunk_multiplier
    unsloth_zoo/rl_replacements.py: chunked_hidden_states_selective_log_softmax UnslothEfficientGRPO
  peak_model/kernels/tiled_mlp.py:
    unsloth_zoo/tiled_mlp.py: patch_mlp
    unsloth_zoo/_legacy_tiled_mlp.py: TiledMLP
  peak_model/kernels/four_bit_experts.py:
    unsloth_zoo/temporary_patches/gpt_oss.py: GptOssExpertsBnb4bit torch_native_forward
    unsloth_zoo/temporary_patches/gpt_oss_grouped_qlora.py: grouped_qlora_forward _Fp16StackProvider
  peak_model/engine.py:
    unsloth_zoo/gradient_checkpointing.py: UnslothCheckpointFunction initialize_unsloth_gradient_checkpointing
  trainers/unsloth/rules.py:
    unsloth_zoo/model_lists.py: FORCE_FLOAT32
    unsloth_zoo/vllm_utils.py: load_vllm approximate_vllm_memory_usage
