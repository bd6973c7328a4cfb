"""The arguments of `swift rlhf --rlhf_type grpo`: its lengths, and how it samples."""

from collections.abc import Iterator

from vramfit.documents.keys import Keys
from vramfit.doubt import Extra, Worst
from vramfit.options.objectives import ON_THE_CARD, RUN_LENGTH, USUAL_LENGTH
from vramfit.options.workload import RunSizes
from vramfit.trainers.common.key_lists import HIGH, LOW
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.sampling import COMPLETION, GATHER, SHARE, read_sampled_rows
from vramfit.trainers.common.table import Key, Writing
from vramfit.trainers.swift.rules import TITLE, USUAL_SHARE
from vramfit.units import ITEM_BYTES

_USUAL_BETA = 0.04
_CONTEXT = "vllm_max_model_len"
_SAMPLING_KEYS = {"num_generations": Key("num_generations", 8), "top_p": Key("top_p", float)}
_VLLM_KEYS = {
    "vllm_share": Key(SHARE, USUAL_SHARE),
    "vllm_max_model_length": Key(_CONTEXT, int),
    "vllm_gpus": Key("vllm_tensor_parallel_size", int),
}
_UNMODELLED = {"chord_sft_dataset": (LOW, "adds a supervised batch to each step")}
_UNMODELLED_ON_THE_CARD = {
    "vllm_engine_kwargs": (LOW, "sets vLLM up further"),
    "vllm_enable_lora": (LOW, "gives vLLM slots for an adapter"),
}
_UNMODELLED_ASLEEP = {
    "offload_model": (HIGH, "moves the weights to the CPU while vLLM samples"),
    "offload_optimizer": (HIGH, "moves the optimizer's state to the CPU while vLLM samples"),
}


def _entropy_terms(sizes: RunSizes) -> Iterator[Extra]:
    """entropy_from_logits runs in the graph, which saves two of its terms. The third is one row's."""
    logits = sizes.tokens * sizes.spec.vocab_size * ITEM_BYTES["fp32"]
    yield Extra("the entropy's terms", 3 * logits)


_ENTROPY = Worst("the entropy is taken in the graph", tensors=_entropy_terms)


def _generation(reading: Reading, keys: Keys) -> str:
    """_init_rollout."""
    if keys.boolean("use_vllm") != keys.has("vllm_mode"):
        reading.rejects(TITLE, "use_vllm without vllm_mode, and vllm_mode without use_vllm")
    if not keys.boolean("use_vllm"):
        return "transformers"
    colocated = "vllm-sleep" if keys.number("sleep_level") > 0 else "vllm"
    return str(keys.choice("vllm_mode", {"server": "server", "colocate": colocated}, "colocate"))


def _completion_key(keys: Keys) -> str:
    """_init_max_completion_length."""
    return next(filter(keys.is_on, ("response_length", "max_new_tokens")), COMPLETION)


def _read_lengths(reading: Reading, keys: Keys) -> None:
    """max_length is the prompt's alone. A vLLM on the card ends a sample where its context does."""
    completion = keys.integer(key := _completion_key(keys)) or USUAL_LENGTH
    reading.take("completion_len", keys, key, completion)
    if prompt := keys.integer("max_length"):
        room = (reading.options.get("vllm_max_model_length") or 0) - completion
        reading.take("prompt_len", keys, "max_length", min(prompt, room) if room > 0 else prompt)
        if keys.text("truncation_strategy", "left") != "delete":  # _prepare_batch_inputs encodes with no limit
            reading.warnings.append(
                "max_length cuts a prompt only for sampling, and a longer one is trained on whole. "
                "Set truncation_strategy to delete, or give --prompt-len."
            )


def _note_values(reading: Reading, keys: Keys) -> None:
    generation = reading.known("generation")
    reading.note_unmodelled(keys, _UNMODELLED)
    if generation in ON_THE_CARD:
        reading.note_unmodelled(keys, _UNMODELLED_ON_THE_CARD)
    if generation == "vllm-sleep":
        reading.note_unmodelled(keys, _UNMODELLED_ASLEEP)
    if generation != "transformers" and keys.is_on("move_model_batches") and keys.is_on("deepspeed"):
        reading.errs("move_model_batches", HIGH, "gathers only some layers at a time for vLLM")
    for key in filter(keys.is_on, ("multi_turn_scheduler", "max_turns", "use_gym_env", "gym_env")):
        reading.errs(key, LOW, "lets a sample grow over several turns")
    if keys.boolean("log_entropy") or keys.number("top_entropy_quantile", 1) < 1:
        key = "log_entropy" if keys.boolean("log_entropy") else "top_entropy_quantile"
        reading.errs(key, LOW, "takes each token's entropy", _ENTROPY)
    if not keys.text("loss_scale", "last_round").startswith("last_round"):
        reading.errs("loss_scale", LOW, "can label the prompt, whose logits are then made too")


def read_grpo(reading: Reading, keys: Keys) -> None:
    """Call it once the batch is known."""
    reading.take("generation", keys, "use_vllm", _generation(reading, keys))
    reading.take("kl", keys, "beta", keys.number("beta", _USUAL_BETA) != 0)
    reading.read(keys, _SAMPLING_KEYS)
    if reading.known("generation") in ON_THE_CARD:
        reading.read(keys, _VLLM_KEYS)
    if keys.has(GATHER):
        reading.take("gather_for_generation", keys, GATHER, keys.boolean(GATHER))
    _read_lengths(reading, keys)
    read_sampled_rows(reading, keys)
    _note_values(reading, keys)


def write_grpo(writing: Writing) -> None:
    """It follows the row that writes sequence_len as max_length, and takes that back."""
    options, keys, edits = writing.options, writing.keys, writing.edits
    if writing.get("rlhf_type") != "grpo":
        return
    edits.pop("max_length", None)
    if prompt := options.get("prompt_len"):
        edits["max_length"] = prompt
    prompt = writing.get("max_length") or USUAL_LENGTH
    if (completion := options.get("completion_len") or options.get("sequence_len", 0) - int(prompt)) > 0:
        edits[_completion_key(keys)] = completion
    if "kl" in options and not (options["kl"] and keys.is_on("beta")):
        edits["beta"] = _USUAL_BETA if options["kl"] else 0.0
    if generation := options.get("generation"):
        edits["use_vllm"] = generation != "transformers"
        edits["vllm_mode"] = {"transformers": None, "server": "server"}.get(generation, "colocate")
        writing.override("sleep_level", int(generation == "vllm-sleep"))
        if generation == "server" and not (keys.has("vllm_server_host") or keys.has("vllm_server_base_url")):
            edits["vllm_server_host"] = "127.0.0.1"
    table = _SAMPLING_KEYS | {"gather_for_generation": Key(GATHER)}
    given = {name: value for name, value in options.items() if value != RUN_LENGTH}
    table |= _VLLM_KEYS if writing.get("vllm_mode") == "colocate" else {}
    edits |= Writing(given, keys, writing.behaviours).write(table)
