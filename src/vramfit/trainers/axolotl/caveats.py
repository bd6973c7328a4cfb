"""What an Axolotl file can hold that is not modelled. axolotl.ini has the keys that need no code."""

from vramfit.documents.keys import Keys
from vramfit.trainers.common import arguments
from vramfit.trainers.common.adapters import note_initialization, vocabulary_tables
from vramfit.trainers.common.key_lists import HIGH, LOW, key_list
from vramfit.trainers.common.reading import Reading, Resizing

_DEGREES = (
    *("tensor_parallel_size", "context_parallel_size", "expert_parallel_size"),
    *("sequence_parallel_degree", "dp_replicate_size"),
)
_PARTS = {"unfrozen_parameters": "weights", "lisa_n_layers": "layers at a time"}


def _note_trained_weights(reading: Reading, keys: Keys) -> None:
    """freeze_layers_except and LISA turn gradients on as well as off, whatever peft has frozen."""
    is_full = reading.known("method") == "full"
    for key in filter(keys.is_on, _PARTS):
        if is_full:
            reading.errs(key, HIGH, f"trains only some {_PARTS[key]}")
        else:
            reading.errs(key, LOW, "can train the model's own weights beside the adapters")
    if is_full or not keys.is_on(key := "peft_ensure_weight_tying"):
        return
    if set(vocabulary_tables(reading)) <= set(reading.known("modules_to_save") or ()):
        reading.errs(key, HIGH, "lets the embedding and a tied head share their trained copy")
    else:
        reading.errs(key, LOW, "extends the training of a vocabulary table to the one that is tied to it")


def _note_vocabulary(reading: Reading, keys: Keys) -> None:
    """ModelLoader._resize_token_embeddings grows the tables to the tokenizer's length."""
    if keys.is_on(key := "tokenizer_config") and keys.get(key) != keys.get("base_model"):
        reading.errs(key, LOW, "names another tokenizer, to whose size the vocabulary grows")
    if keys.is_on(key := "special_tokens") and keys.boolean("mean_resizing_embeddings", True):
        reading.resizing = Resizing(key, f"If {key} adds a token,", "Set mean_resizing_embeddings: false.")


def _note_patches(reading: Reading, keys: Keys) -> None:
    arguments.note_remote_code(reading, keys)
    if keys.is_on("tiled_mlp") and not keys.boolean(key := "tiled_mlp_use_original_mlp", True):
        reading.errs(key, LOW, "is off, so each MLP is compiled, which changes what is kept")
    if keys.is_on(key := "processor_kwargs") and reading.known("images"):
        reading.errs(key, LOW, "can change how many tokens an image makes")
    second_loss = "sft" in keys.names(key := "dpo_loss_type") and reading.known("task") == "dpo"
    if second_loss and not reading.behaviours.trl_fuses_head:
        reading.errs(key, LOW, "holds sft, a second loss over the logits")
    if keys.get(key := "wandb_watch") in ("all", "gradients", "parameters"):  # wandb's log_tensor_stats
        reading.errs(key, LOW, "takes histograms on the GPU, from an fp32 copy of each tensor")


def note_unmodelled(reading: Reading, keys: Keys) -> None:
    reading.note_unmodelled(keys, key_list("axolotl").unmodelled)
    _note_trained_weights(reading, keys)
    _note_vocabulary(reading, keys)
    _note_patches(reading, keys)
    for key in _DEGREES:
        if (keys.integer(key) or 1) > 1:
            reading.errs(key, LOW, "divides the GPUs in another way than plain sharding")
    for key in ("overrides_of_model_kwargs", "model_kwargs"):
        arguments.note_other_keys(reading, keys.section(key), ("use_cache",))
    arguments.note_revision(reading, keys, keys.first("revision_of_model", "model_revision"))
    if keys.text("nf4_backend") == "torchao":
        reading.errs("nf4_backend", LOW, "keeps the 4-bit weights in torchao's format, with other temporaries")
    if not keys.boolean("experimental_skip_move_to_device", True) and reading.known("strategy") == "fsdp2":
        reading.errs("experimental_skip_move_to_device", LOW, "is off, so each GPU can first hold the whole model")
    reading.note_unmodelled(keys.section("peft"), {"loftq_config": (LOW, "decomposes every weight while loading")})
    note_initialization(reading, keys, "peft_init_lora_weights")
