"""Axolotl's plugins, fused kernels and offloads, read and written."""

from vramfit.documents.keys import Keys
from vramfit.trainers.common.key_lists import HIGH, LOW
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.table import Writing

KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
LIGER_LOSS = "liger_fused_linear_cross_entropy"
LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
_CUT_PLUGIN = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
_LIGER_LAYERS = ("liger_rope", "liger_rms_norm", "liger_layer_norm", "liger_swiglu", "liger_glu_activation")
LOSSES = ("cut_cross_entropy", "chunked_cross_entropy", "liger_cross_entropy", LIGER_LOSS)  # it allows one
OFFLOADING = "activation_offloading"
OLDER_ATTENTION = {
    "xformers_attention": "xformers",
    "sage_attention": "sage",
    "flex_attention": "flex_attention",
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}


def _read_plugins(reading: Reading, keys: Keys) -> None:
    plugins = [name.rpartition(".")[2] for name in keys.names("plugins")]
    sft = reading.options["task"] == "sft"
    reading.leave("loss", "plugins")
    if "LigerPlugin" not in plugins:
        reading.note_idle(keys, (LIGER_LOSS, *_LIGER_LAYERS), "without LigerPlugin in plugins")
    else:
        if sft:
            reading.take("loss", keys, LIGER_LOSS, "liger" if keys.boolean(LIGER_LOSS) else "full")
        glu = keys.first("liger_glu_activation", "liger_swiglu")
        reading.take("liger", keys, glu, whole := all(map(keys.boolean, ("liger_rope", "liger_rms_norm", glu))))
        if on := [key for key in (*(() if whole else _LIGER_LAYERS), "liger_cross_entropy") if keys.is_on(key)]:
            reading.errs(on[0], HIGH, "fuses part of the model")
    if "CutCrossEntropyPlugin" not in plugins:
        reading.note_idle(keys, ("cut_cross_entropy",), "without CutCrossEntropyPlugin in plugins")
    elif sft and keys.boolean("cut_cross_entropy", True):
        reading.take("loss", keys, "plugins", "cce")
        reading.options.setdefault("liger", False)
    for plugin in plugins[:20]:
        if plugin not in ("LigerPlugin", "CutCrossEntropyPlugin", "SwanLabPlugin"):  # the last only logs
            reading.errs("plugins", LOW, f"holds {plugin[:80]}, which can change anything")


def _read_lora_kernels(reading: Reading, keys: Keys) -> None:
    """Where the file names none of them, the trainer's record decides."""
    if reading.options["method"] == "full" or not any(map(keys.has, KERNELS)):
        return
    on = [key for key in KERNELS[:3] if keys.is_on(key)]
    reading.take("lora_kernels", keys, KERNELS[0], len(on) == 3)
    if 0 < len(on) < 3:
        reading.errs(on[0], HIGH, "fuses some of the adapters into their layers")


def _read_offloading(reading: Reading, keys: Keys) -> None:
    key = OFFLOADING if keys.is_on(OFFLOADING) else "gradient_checkpointing"
    if keys.get(key) == "hidden_states":
        reading.take("checkpointing", keys, key, "offloaded")
    elif keys.is_on(OFFLOADING) or keys.get(key) in ("offload", "offload_disk"):
        reading.take("activation_offload", keys, key, True)
        if reading.options["method"] != "full":
            reading.warnings.append(
                f"With adapters, {key} sends every activation away, which takes far more host RAM than is shown. "
                f"{OFFLOADING}: hidden_states sends only each layer's input."
            )


def read_kernels(reading: Reading, keys: Keys) -> None:
    _read_plugins(reading, keys)
    _read_lora_kernels(reading, keys)
    _read_offloading(reading, keys)
    if keys.boolean("tiled_mlp") and keys.has("tiled_mlp_num_shards"):
        reading.errs("tiled_mlp_num_shards", HIGH, "cuts the MLP into slices of its own size")


def write_plugins(writing: Writing) -> None:
    options, keys = writing.options, writing.keys
    loss, plugins = options.get("loss"), keys.names("plugins")
    wanted = {LIGER_PLUGIN: loss == "liger" or options.get("liger"), _CUT_PLUGIN: loss == "cce"}
    if missing := [each for each, on in wanted.items() if on and each.rpartition(".")[2] not in str(plugins)]:
        writing.edits["plugins"] = [*plugins, *missing]
    if options.get("liger"):
        glu = keys.first("liger_glu_activation", "liger_swiglu")  # Axolotl refuses both
        writing.edits |= dict.fromkeys(("liger_rope", "liger_rms_norm", glu), True)
    if key := {"liger": LIGER_LOSS, "cce": LOSSES[0]}.get(loss or ""):
        writing.edits |= dict.fromkeys(filter(keys.is_on, LOSSES), False) | {key: True}


def write_kernels(writing: Writing) -> None:
    options = writing.options
    if "lora_kernels" in options:
        writing.edits |= dict.fromkeys(KERNELS[:3], options["lora_kernels"])
    if options.get("checkpointing") == "offloaded":
        writing.edits[OFFLOADING] = "hidden_states"
    elif "activation_offload" in options:
        writing.switch(OFFLOADING, options["activation_offload"])
