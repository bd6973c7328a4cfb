"""Other common names of our options. They are not accepted, but let an error suggest the right name."""

import re
from collections.abc import Collection, Mapping

# The words that are in no trainer's table.
_ALIASES = {
    "model": "model_name model_id model_name_or_path model_path base_model hub_id",
    "sequence_len": "seq seq_len seq_length sequence sequence_length length len max_len max_seq_len context "
    "context_len context_length ctx block_size tokens",
    "batch_size": "batch bs bsz mbs micro_batch train_batch_size per_device_batch_size",
    "effective_batch": "effective_batch_size global_batch_size total_batch_size",
    "epochs": "num_epochs num_train_epochs",
    "lora_r": "rank",
    "lora_targets": "targets",
    "lora_dropout": "dropout",
    "method": "adapter finetuning_type",
    "grad_accum": "accum accumulation gradient_accumulation grad_accum_steps",
    "checkpointing": "grad_checkpointing activation_checkpointing grad_ckpt",
    "optimizer": "opt",
    "attention": "attn attn_impl flash_attention",
    "dtype": "torch_dtype precision",
    "autocast": "mixed_precision amp",
    "quant": "quantization quant_type quantization_bit bits",
    "gpu": "card device gpu_name gpu_type gpu_model",
    "gpus": "num_gpus n_gpus ngpus gpu_count world_size num_processes",
    "test_set_gpu_mem_capacity": "capacity gpu_mem gpu_memory",
    "strategy": "deepspeed zero_stage fsdp",
    "cpu_offload": "offload",
    "padded": "padding",
    "packing": "sample_packing neat_packing",
    "upcast_norms": "upcast_layernorm",
    "loss": "loss_type",
    "format": "json csv",
}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())[:200]


def meant(name: str, known: Collection[str], cutoff: float = 0.8, keys: Mapping[str, str] | None = None) -> str | None:
    """The known option that `name` is another word for, or a near miss of. `keys` adds the trainers' words."""
    from difflib import get_close_matches

    exact = {_letters(key): option for key, option in (keys or {}).items() if option in known}
    exact |= {_letters(alias): option for option in known for alias in _ALIASES.get(option, "").split()}
    own = {_letters(option): option for option in known}
    if found := (exact | own).get(_letters(name)):
        return found
    for spelling, option in own.items():
        if sorted(spelling) == sorted(_letters(name)):  # two letters swapped leave little of a short word
            return option
    # A short alias is near too many honest words.
    spellings = {alias: option for alias, option in exact.items() if len(alias) > 8} | own
    near = get_close_matches(_letters(name), spellings, n=1, cutoff=cutoff)
    return spellings[near[0]] if near else None
