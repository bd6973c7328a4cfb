"""GRPOConfig's keys, which TRL takes as they are and Axolotl under `trl`."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.doubt import Doubt
from vramfit.options.objectives import ON_THE_CARD, RUN_LENGTH, USUAL_LENGTH
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.key_lists import HIGH, LOW
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.table import Key, Writing
from vramfit.trainers.common.worst_cases import whole_context

COMPLETION, PROMPT, SHARE = "max_completion_length", "max_prompt_length", "vllm_gpu_memory_utilization"
VLLM_KEYS = {
    "vllm_share": Key(SHARE, float),
    "vllm_max_model_length": Key("vllm_max_model_length", int),
    "vllm_gpus": Key("vllm_tensor_parallel_size", int),
}
_SAMPLING_KEYS = {
    "prompt_len": Key(PROMPT, int),
    "num_generations": Key("num_generations", 8),
    "top_p": Key("top_p", float),
}
GATHER = "ds3_gather_for_generation"
_DEVICE_KEYS = {
    "vllm_share": Key(SHARE, 0.9),
    "vllm_max_model_length": Key("vllm_max_model_len", int),
}  # on vllm_device
_OLD_BETA, _OLD_COMPLETION = 0.04, 256


def read_sampling(reading: Reading, keys: Keys) -> None:
    """Call it once the batch is known."""
    behaviours = reading.behaviours
    usual = USUAL_LENGTH if behaviours.grpo_completions_are_longer else _OLD_COMPLETION
    reading.take("completion_len", keys, COMPLETION, keys.integer(COMPLETION, usual))
    reading.read(keys, _SAMPLING_KEYS)
    reading.take("kl", keys, "beta", keys.number("beta", _OLD_BETA * behaviours.grpo_has_reference) != 0)
    reading.take("generation", keys, "use_vllm", _generation(reading, keys))
    read_sampled_rows(reading, keys)


def _generation(reading: Reading, keys: Keys) -> str:
    if not keys.boolean("use_vllm"):
        return "transformers"
    device = keys.text("vllm_device", "auto")
    if reading.behaviours.grpo_starts_vllm_on_a_device and not keys.has("vllm_mode"):
        return "vllm" if device in (f"cuda:{index}" for index in range(reading.known("gpus", 1))) else "server"
    usual = "colocate" if reading.behaviours.grpo_colocates_vllm and device == "auto" else "server"
    colocated = "vllm-sleep" if keys.boolean("vllm_enable_sleep_mode") else "vllm"
    return str(keys.choice("vllm_mode", {"server": "server", "colocate": colocated}, usual))


def read_vllm(reading: Reading, keys: Keys) -> None:
    """Under TRL's own names. A server is set up elsewhere, and ignores them."""
    behaviours, generation, spec = reading.behaviours, reading.known("generation"), reading.model.spec
    if generation != "transformers" and keys.is_null(COMPLETION):
        note_endless(reading, keys)
    if generation != "transformers" and behaviours.grpo_starts_vllm_on_a_device:
        _read_vllm_device(reading, keys)
    elif generation in ON_THE_CARD:
        reading.read(keys, VLLM_KEYS)
        if behaviours.grpo_limits_vllm_context and spec and keys.is_null(PROMPT):
            reading.take("vllm_max_model_length", keys, PROMPT, spec.max_length)


def note_endless(reading: Reading, keys: Keys) -> None:
    what = "has no value, so vLLM samples until its context is full"
    reading.errs(keys.prefix + COMPLETION, LOW, what, whole_context(reading.model.spec))


def note_vllm_dtype(reading: Reading, keys: Keys, key: str) -> None:
    if keys.text(key) in ("float32", "float"):
        reading.errs(keys.prefix + key, LOW, "doubles vLLM's weights and cache")


def _read_vllm_device(reading: Reading, keys: Keys) -> None:
    reading.read(keys, _DEVICE_KEYS)
    note_vllm_dtype(reading, keys, "vllm_dtype")
    if keys.text("vllm_device", "auto") == "auto" and reading.known("gpus", 1) == 1:
        reason = (
            f"vllm_device is auto, so vLLM takes {reading.known('vllm_share'):g} of the next GPU, or of this one if "
            "there is no other. Set it to cuda:1 or cuda:0."
        )
        reading.doubts.append(Doubt("vllm_device", reason))


def read_sampled_rows(reading: Reading, keys: Keys) -> None:
    """The engine samples one update's completions at once, so a larger batch of them counts as more accumulation."""
    key, steps = keys.first("steps_per_generation", "generation_batch_size"), reading.known("grad_accum")
    each = reading.known("batch_size") * reading.known("gpus", 1) if key == "generation_batch_size" else 1
    sampled = -(-(keys.integer(key) or 0) // each)
    if sampled > steps:
        reading.take("grad_accum", keys, key, sampled)
    grows_to_sample = reading.known("generation") in ("transformers", "vllm-sleep")
    period = sampled * (keys.integer("num_iterations") or 1)
    if period % steps and grows_to_sample and reading.known("method") == "full":
        reading.errs(key, LOW, "samples in the middle of an update, beside its gradients")
    elif 0 < sampled < steps:
        reading.errs(key, HIGH, "samples fewer completions at once than an update takes")


def write_sampling(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    edits = {}
    prompt = options.get("prompt_len") or keys.integer(PROMPT) or USUAL_LENGTH
    if (completion := options.get("completion_len") or options.get("sequence_len", 0) - prompt) > 0:
        edits[COMPLETION] = completion
    if "prompt_len" in options and keys.has(PROMPT):
        edits[PROMPT] = prompt
    if "num_generations" in options:
        edits["num_generations"] = options["num_generations"]
    if "kl" in options and not (options["kl"] and keys.is_on("beta")):
        edits["beta"] = _OLD_BETA if options["kl"] else 0.0
    if generation := options.get("generation"):
        edits["use_vllm"] = generation != "transformers"
        if edits["use_vllm"] and behaviours.grpo_has_vllm_modes:
            edits["vllm_mode"] = "server" if generation == "server" else "colocate"
        elif edits["use_vllm"] and behaviours.grpo_starts_vllm_on_a_device:
            edits["vllm_device"] = f"cuda:{options.get('gpus', 1) if generation == 'server' else 0}"
        if generation == "vllm-sleep" or keys.has("vllm_enable_sleep_mode"):
            edits["vllm_enable_sleep_mode"] = generation == "vllm-sleep"
    table = _DEVICE_KEYS if behaviours.grpo_starts_vllm_on_a_device else VLLM_KEYS
    if behaviours.grpo_limits_vllm_context:  # GRPOConfig has no key for it then
        table = {name: key for name, key in table.items() if name != "vllm_max_model_length"}
    given = {name: value for name, value in options.items() if value != RUN_LENGTH}
    table = table | {"top_p": _SAMPLING_KEYS["top_p"], "gather_for_generation": Key(GATHER)}
    return edits | Writing(given, keys, behaviours).write(table)
