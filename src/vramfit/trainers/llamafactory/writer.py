"""Options in LLaMA-Factory's own keys."""

from collections.abc import Mapping
from typing import Any

from vramfit.run.behaviours import Behaviours
from vramfit.run.options import Run
from vramfit.run.targets import ALL_LINEAR
from vramfit.trainers import arguments
from vramfit.trainers.adapters import renamed
from vramfit.trainers.keys import Keys
from vramfit.trainers.llamafactory.reader import ATTENTION, LORA


def write(options: Mapping[str, Any], keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
    edits = renamed(options, {"task": "stage"})
    method = options.get("method", "qlora" if "quant" in options else None)
    if method:
        edits["finetuning_type"] = "full" if method == "full" else "lora"
        bits = {"int8": 8, "nf4": 4, "fp4": 4}.get(options.get("quant", ""), keys.get("quantization_bit") or 4)
        edits["quantization_bit"] = bits if method == "qlora" else None
    if options.get("quant") in ("nf4", "fp4"):
        edits["quantization_type"] = options["quant"]
    if options.get("kbit_prep") == "norms" or ("kbit_prep" in options and keys.has("upcast_layernorm")):
        edits["upcast_layernorm"] = options["kbit_prep"] == "norms"
    edits |= renamed(options, {"double_quant": "double_quantization", **LORA, "sequence_len": "cutoff_len"})
    for name, key in (("lora_targets", "lora_target"), ("modules_to_save", "additional_target")):
        if name in options:
            edits[key] = "all" if options[name] == (ALL_LINEAR,) else ",".join(options[name]) or None
    edits |= arguments.write_arguments(options, keys)
    if "eval_strategy" in edits and not keys.has("eval_dataset") and not keys.is_on("val_size"):
        edits["val_size"] = 0.05
    if "dtype" in options and edits.get("finetuning_type", keys.get("finetuning_type")) in ("full", "freeze"):
        edits["pure_bf16"] = options["dtype"] == "bf16"
    if options.get("strategy") == "zero3" and edits.get("pure_bf16", keys.is_on("pure_bf16")):
        # LLaMA-Factory refuses the pair, and under ZeRO-3 widens nothing anyway.
        edits |= {"pure_bf16": False, "bf16": True}
    if "checkpointing" in options:
        edits["disable_gradient_checkpointing"] = not options["checkpointing"]
        if isinstance(options["checkpointing"], str):
            edits["use_reentrant_gc"] = options["checkpointing"] == "reentrant"
    if word := {name: word for word, name in ATTENTION.items()}.get(options.get("attention", "unchanged")):
        edits["flash_attn"] = word
    edits |= arguments.write_liger(options, keys, "enable_liger_kernel")
    return {key: value for key, value in edits.items() if value is not None or keys.has(key)}


def boilerplate(run: Run) -> dict[str, Any]:
    return {"do_train": True, "dataset": "YOUR_DATASET", "template": "default", "output_dir": "outputs"}
