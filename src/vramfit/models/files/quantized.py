"""What a checkpoint's quantization_config fixes about a run."""

import re
from dataclasses import replace

from vramfit.errors import VramfitError, quoted
from vramfit.models.families import Config
from vramfit.models.families.family import Unmodelled
from vramfit.models.files.hf_config import DTYPES, is_mxfp4, section
from vramfit.models.spec import ModelSpec

_WHOLE_ROW = 2**24  # as a group's size
_BEYOND_WILDCARDS = re.compile(r"[(|+?{^$]|\\\w|\]\*")  # of a regular expression, only .* and [0-9] are followed


def quantization_defaults(config: Config) -> dict[str, object]:
    """Run options from the saved config, whose own defaults fill the gaps."""
    saved = section(config, "quantization_config")
    if not saved or is_mxfp4(config):
        return {}
    four_bit, eight_bit = (saved.get(key) or saved.get("_" + key) for key in ("load_in_4bit", "load_in_8bit"))
    method = saved.get("quant_method", "bitsandbytes" if four_bit or eight_bit else None)
    if method in ("gptq", "awq"):
        group = saved.get("group_size", saved.get("q_group_size", 128))
        sizes = {
            "quant_bits": saved.get("bits", saved.get("w_bit", 4)),
            "quant_group": _WHOLE_ROW if group == -1 else group,
        }
        return {"method": "qlora", "quant": method, **sizes}
    if method == "fp8":
        block = saved.get("weight_block_size")
        return {
            "method": "qlora",
            "quant": "fp8",
            "quant_group": block[-1] if isinstance(block, list) and block else _WHOLE_ROW,
        }
    if method != "bitsandbytes":
        raise VramfitError(
            f"the checkpoint is quantized with {quoted(method)}, and vramfit models bitsandbytes, GPTQ, AWQ and FP8. "
            "Name the unquantized model, with --method qlora for a 4-bit run."
        )
    if eight_bit:
        return {"method": "qlora", "quant": "int8"}
    if not four_bit:
        raise VramfitError("quantization_config sets neither load_in_4bit nor load_in_8bit. Set one, or remove it.")
    compute_dtype = str(saved.get("bnb_4bit_compute_dtype") or "float32")
    return {
        "method": "qlora",
        "quant": saved.get("bnb_4bit_quant_type", "fp4"),
        "double_quant": saved.get("bnb_4bit_use_double_quant", False),
        "compute_dtype": DTYPES.get(compute_dtype, compute_dtype),
    }


def with_skipped_modules(config: Config, spec: ModelSpec) -> ModelSpec:
    """Dynamic checkpoints, for one, leave some layers in 16 bits."""
    saved = section(config, "quantization_config")
    for key in ("modules_in_block_to_quantize", "dynamic"):
        if saved.get(key):
            raise VramfitError(
                f"its quantization_config sets {key}, which is not modelled. Name the unquantized model."
            )
    skipped = saved.get("llm_int8_skip_modules") or saved.get("modules_to_not_convert") or []
    entries = tuple(map(str, skipped if isinstance(skipped, list) else [skipped]))
    if pattern := next((each for each in entries if _BEYOND_WILDCARDS.search(each)), None):
        raise Unmodelled(f"{spec.name} skips the modules that match {quoted(pattern)}, a pattern that is not modelled.")
    return replace(spec, unquantized=entries) if spec.prequantized else spec
