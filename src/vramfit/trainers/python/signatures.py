"""Sorts every keyword of the calls that set a run up. One that is not sorted here is a doubt.

A keyword is modelled if it has a row in `keywords.py`, or holds an object that the readers look into. The .ini files
sort the fields of LoraConfig, TrainingArguments and TRL's configs. Older releases' keywords are included.
"""

from collections.abc import Iterable
from functools import reduce

from vramfit.trainers.common.key_lists import LOW, KeyList, key_list
from vramfit.trainers.python.keywords import ARGUMENTS, CONFIG, LOADER, LORA, PYTHON, QUANTIZATION, TRAINER, Keywords


def _sorted(followed: str, harmless: str, **doubtful: str) -> KeyList:
    unmodelled = {name: (LOW, what) for name, what in doubtful.items()}
    return KeyList(frozenset(followed.split()), frozenset(harmless.split()), unmodelled)


_SPLITS, _KERNELS = "splits the model across GPUs", "chooses other kernels"
_FETCHING = _sorted(
    "pretrained_model_name_or_path",
    """
    cache_dir code_revision force_download local_files_only mirror proxies resume_download token tqdm_class
    use_auth_token _commit_hash _from_auto _from_pipeline
    """,
    gguf_file="takes the model's shapes from that file",
    subfolder="takes the model's shapes from that folder",
)
# from_pretrained sets on the model's config whatever it does not take itself.
_OF_A_CONFIG = _sorted(
    "attn_implementation _attn_implementation dtype torch_dtype revision trust_remote_code",
    """
    architectures bos_token_id classifier_dropout decoder_start_token_id do_sample eos_token_id finetuning_task id2label
    initializer_range keys_to_ignore_at_inference label2id max_length name_or_path _name_or_path pad_token_id
    pretraining_tp problem_type return_dict rope_parameters rope_scaling rope_theta sep_token_id temperature top_k top_p
    """,
)
_OWN = {
    LOADER: _sorted(
        "config quantization_config use_flash_attention_2",
        # Whatever is offloaded leaves the card.
        """
        adapter_kwargs adapter_name allow_all_kernels disable_mmap from_flax from_tf generation_config
        ignore_mismatched_sizes is_trainable key_mapping low_cpu_mem_usage offload_buffers offload_folder
        offload_state_dict output_loading_info use_safetensors variant weights_only _fast_init
        """,
        _adapter_model_path="loads adapters of its own",
        device_mesh=_SPLITS,
        distributed_config=_SPLITS,
        experts_implementation=_KERNELS,
        fusion_config=_KERNELS,
        kernel_config=_KERNELS,
        kernels_mode=_KERNELS,
        state_dict="is a second copy of the weights, which may be on the card",
        tp_plan=_SPLITS,
        tp_size=_SPLITS,
    ),
    QUANTIZATION: _sorted(
        "",
        # BitsAndBytesConfig has no bnb_8bit keywords, and ignores them. Many scripts give them all the same.
        """
        llm_int8_enable_fp32_cpu_offload llm_int8_threshold quant_method _load_in_4bit _load_in_8bit
        bnb_8bit_compute_dtype bnb_8bit_quant_type bnb_8bit_use_double_quant
        """,
        llm_int8_has_fp16_weight="keeps each weight in 16 bits as well",
    ),
    TRAINER: _sorted(
        """
        args callbacks compute_loss_func compute_metrics data_collator eval_dataset formatting_func model model_init
        optimizer_cls_and_kwargs optimizers peft_config preprocess_logits_for_metrics quantization_config ref_model
        reward_funcs train_dataset
        """,
        # GRPOTrainer cuts a completion that calls tools to max_completion_length too.
        """
        chars_per_token dataset_batch_size dataset_num_proc dataset_text_field eval_packing infinite is_encoder_decoder
        label_pad_token_id label_smoothing max_target_length model_adapter_name num_of_sequences padding_value
        processing_class reference_free reward_processing_classes tokenizer tools truncation_mode
        """,
        embedding_func="runs another model",
        embedding_tokenizer="runs another model",
        environment_factory="adds each environment's words to the prompt",
        generate_during_eval="generates text, with a key-value cache",
        ref_adapter_name="keeps a second adapter as the reference",
        ref_model_init_kwargs="changes how the reference model is built",
        rollout_func="samples completions with code of its own",
    ),
}


def _joined(first: KeyList, second: KeyList) -> KeyList:
    """The second has the last word on a keyword that both sort."""
    unmodelled = {name: what for name, what in first.unmodelled.items() if name not in second.known}
    return KeyList(
        first.read - second.known | second.read,
        first.harmless - second.known | second.harmless,
        unmodelled | dict(second.unmodelled),
    )


def signature(call: str, keywords: Keywords = PYTHON, task: str = "sft") -> KeyList:
    """`task` chooses among TRL's configs."""
    if call == ARGUMENTS:
        lists = [key_list("training_arguments"), key_list(f"trl_{task}"), _sorted("trust_remote_code", "")]
    elif call == LORA:
        lists = [key_list("peft")]
    elif call in (LOADER, CONFIG):
        lists = [_FETCHING, _OF_A_CONFIG, *([_OWN[call]] if call == LOADER else [])]
    else:
        lists = [_OWN[call]]
    rows = {} if call == ARGUMENTS else keywords.table[call]
    unmodelled = {name: row.unmodelled for name, row in rows.items() if row.unmodelled}
    own = KeyList(frozenset(rows.keys() - unmodelled), frozenset(keywords.harmless.get(call, "").split()), unmodelled)
    return reduce(_joined, [*lists, own])


def doubtful(call: str, given: Iterable[str], keywords: Keywords = PYTHON, task: str = "sft") -> dict[str, str]:
    """Of the keywords that a call sets, those that could raise memory and that `Script.read` is not told of.

    Each comes with what it does.
    """
    known, read = signature(call, keywords, task), keywords.keys(call)
    unknown = "changes how the model is built" if call in (LOADER, CONFIG) else "is not known to vramfit"
    found = {name: unknown for name in given if name not in known.known}
    unread = () if call == ARGUMENTS else (name for name in given if name in known.unmodelled and name not in read)
    return found | {name: known.unmodelled[name][1] for name in unread}
