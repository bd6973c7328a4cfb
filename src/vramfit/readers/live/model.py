"""A live model: its architecture from its config, and how it was loaded from its parameters."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from vramfit.errors import VramfitError
from vramfit.models.files.documents import model_of_config
from vramfit.models.files.hf_config import DTYPES
from vramfit.models.files.spec_file import overridden
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.modules import modules_of
from vramfit.options.quantization import saved_quantization
from vramfit.readers.live.own_code import is_of_a_library, modules_behind
from vramfit.units import ITEM_BYTES


class Weight(NamedTuple):
    name: str
    size: int  # in elements
    dtype: str  # torch's name; empty for a quantized one
    is_trained: bool
    is_vector: bool

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[DTYPES[self.dtype]] if self.dtype in DTYPES else 8 if self.dtype else 0


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def weights_of(model: Any) -> list[Weight]:
    found = []
    for name, each in model.named_parameters():
        count, dtype = getattr(each, "ds_numel", each.numel()), _dtype_name(each.dtype)  # ZeRO-3 keeps a shard
        if type(each).__name__ == "Params4bit":
            count, dtype = count * 2 * each.element_size() if each.bnb_quantized else count, ""
        dtype = dtype if re.match(r"b?float(16|32|64)", dtype) else ""
        is_vector = len(getattr(each, "ds_shape", each.shape)) < 2
        found.append(Weight(name, count, dtype, each.requires_grad, is_vector))
    return found


def _widest(weights: Iterable[Weight]) -> str | None:
    widest = max(weights, key=lambda each: each.item_bytes, default=None)
    return DTYPES.get(widest.dtype) if widest else None


class LiveModel:
    def __init__(self, model: Any) -> None:
        self.is_compiled = any(getattr(each, "_compiled_call_impl", None) for each in model.modules())
        self.is_compiled |= any(hasattr(each, "_orig_mod") for each in model.modules())
        self.whole = model
        base = next((each for each in model.modules() if hasattr(type(each), "config_class")), None)
        if base is None:
            raise VramfitError(f"{type(model).__name__} holds no model of transformers, so it has no config to size.")
        self.base, self.config = base, base.config
        self.adapters = self._adapters()
        self.weights: list[Weight] = []
        self.spare: list[Weight] = []  # of adapters that are switched off
        for each in weights_of(model):
            is_spare = any(f".{name}." in f"{each.name}." for name in self._idle_adapters) and not each.is_trained
            (self.spare if is_spare else self.weights).append(each)

    def _adapters(self) -> Any:
        configs = getattr(self.whole, "peft_config", None) or {}
        names = getattr(self.whole, "active_adapters", None) if configs else ()
        active = list(names() if callable(names) else names or ())
        self._idle_adapters = [name for name in configs if name not in active]
        config = configs[active[0]] if active else None
        if config and type(config).__name__ != "LoraConfig":
            raise VramfitError(f"The model's adapters are a {type(config).__name__}. vramfit models only LoRA.")
        return config

    @property
    def kind(self) -> str:
        """The class of transformers that it is, or derives from."""
        kinds = type(self.base).__mro__
        named = (each for each in kinds if is_of_a_library(each.__module__) and "PreTrained" not in each.__name__)
        return next((each.__name__ for each in named if hasattr(each, "config_class")), kinds[0].__name__)

    @cached_property
    def _quantization(self) -> dict[str, Any]:
        saved = getattr(self.config, "quantization_config", None) or {}
        return dict(saved if isinstance(saved, dict) else saved.to_dict())

    @property
    def bitsandbytes(self) -> dict[str, Any]:
        """Its BitsAndBytesConfig. The modules that it skips are part of the model's spec."""
        saved = self._quantization
        if not (saved.get("load_in_4bit") or saved.get("load_in_8bit")):
            return {}
        idle = ("llm_int8_skip_modules", *(name for name in saved if "bnb_4bit" in name and saved["load_in_8bit"]))
        return {name: value for name, value in saved.items() if name not in idle}

    def model(self, overrides: Sequence[str]) -> Model:
        config = self.config.to_dict() | {"architectures": [self.kind]}
        if is_of_a_library(type(self.base).__module__):
            config.pop("auto_map", None)
        if self.bitsandbytes and not self._quantization.get("llm_int8_skip_modules"):
            del config["quantization_config"]
        kernel = getattr(self.config, "_experts_implementation", None)
        config["experts_implementation"] = None if kernel == "auto" else kernel
        path = self.config.name_or_path
        name = os.path.basename(os.path.abspath(path)) if os.path.isdir(path) else path or self.kind
        model = model_of_config(config, name, path or None)
        # The other doubts ask whether the config describes the model, which its parameters settle.
        doubts = tuple(each for each in model.doubts if each.about == "experts_implementation")
        model = replace(model, defaults=saved_quantization(model), doubts=doubts)
        return overridden(model, overrides) if overrides else model

    @cached_property
    def _loaded(self) -> list[Weight]:
        """The checkpoint's own that are not quantized, less those that transformers keeps in fp32."""
        kept = (getattr(self.base, f"_keep_in_fp32_modules{how}", None) or () for how in ("", "_strict"))
        apart = ["lora_", "modules_to_save", *(name for names in kept for name in names)]
        return [each for each in self.weights if each.dtype and not any(name in each.name for name in apart)]

    @cached_property
    def _usual_dtype(self) -> str:
        counts = Counter[str]()
        for each in self._loaded:
            counts[each.dtype] += each.size
        return counts.most_common(1)[0][0]

    @property
    def dtype(self) -> str:
        """In which it was loaded. prepare_model_for_kbit_training leaves the config as it was."""
        said = _dtype_name(vars(self.config).get("dtype") or vars(self.config).get("torch_dtype"))
        return said if self._quantization and self._usual_dtype == "float32" and said in DTYPES else self._usual_dtype

    @property
    def is_prepared(self) -> bool:
        return self.dtype != self._usual_dtype

    @cached_property
    def _upcast(self) -> list[Weight]:
        return [each for each in self._loaded if each.dtype == "float32" != self._usual_dtype]

    @property
    def unfollowed(self) -> list[Weight]:
        """Those that are wider than any option could say."""
        return [each for each in self._upcast if not (each.is_vector and self.adapters)]

    def casts(self, method: str) -> dict[str, Any]:
        """The options that say what has been done to its parameters."""
        has_wide_norms = any(each.is_vector for each in self._upcast)
        found = {
            "adapter_dtype": _widest(each for each in self.weights if re.search(r"lora_(embedding_)?[AB]", each.name)),
            "kbit_prep": "all" if self.is_prepared else "norms" if has_wide_norms else "none",
            "upcast_norms": has_wide_norms or None,
        }
        copies = _widest(each for each in self.weights if "modules_to_save" in each.name)
        found["saved_modules_dtype"] = "fp32" if copies == "fp32" != DTYPES.get(self._usual_dtype) else None
        idle = {"full": found, "lora": ("kbit_prep",), "qlora": ("upcast_norms",)}[method]
        return {name: value for name, value in found.items() if value is not None and name not in idle}

    def loading(self) -> dict[str, Any]:
        """As from_pretrained's keywords."""
        found = {"dtype": self.dtype, "attn_implementation": self.config.get_text_config()._attn_implementation}
        found["use_cache"] = getattr(self.config.get_text_config(), "use_cache", None)
        return found | ({"num_labels": self.config.num_labels} if "Classification" in self.kind else {})

    @property
    def has_liger(self) -> bool:
        return any(each.startswith("liger_kernel") for each in modules_behind(self.base.forward))

    @property
    def checkpointing(self) -> dict[str, Any] | None:
        """Its keywords, if gradient_checkpointing_enable was called."""
        layer = next((each for each in self.base.modules() if getattr(each, "gradient_checkpointing", False)), None)
        function = getattr(layer, "_gradient_checkpointing_func", None)
        return None if layer is None else dict(getattr(function, "keywords", {}))

    @cached_property
    def _unadapted(self) -> set[str]:
        return {name.rpartition(".")[2] for name, each in self.whole.named_modules() if not hasattr(each, "lora_A")}

    def _shortened(self, target: str) -> str:
        """peft turns all-linear into each layer's paths."""
        name = target.rpartition(".")[2]
        return target if name in self._unadapted else name

    def _converted(self, spec: ModelSpec | None) -> dict[str, tuple[str, ...]]:
        """peft's _convert_peft_config_moe turned these targets into parameters, and doubled a fused one's rank."""
        bare = [each for each, _ in modules_of(spec).counted() if each.kind == "tensor"] if spec else []
        return {
            parameter: module.former_names
            for parameter in getattr(self.adapters, "target_parameters", None) or ()
            for module in bare
            if f".{parameter}".removesuffix(".weight").endswith(f".{module.name}")
            and (len(module.former_names) == 1 or (module.former_names and self.adapters.rank_pattern))
        }

    def lora(self, spec: ModelSpec | None) -> dict[str, Any]:
        """As LoraConfig's keywords. The adapters exist, so how they began is past, and their sizes are counted."""
        past = ("init_lora_weights", "rank_pattern", "revision")
        found = {name: value for name, value in vars(self.adapters).items() if name not in past and name[0] != "_"}
        if not isinstance(targets := found["target_modules"] or (), str):
            found["target_modules"] = sorted(set(map(self._shortened, targets)))
            for parameter, names in self._converted(spec).items():
                found["target_modules"] += names
                found["target_parameters"] = [each for each in found["target_parameters"] if each != parameter]
        heads = (
            "classifier",
            "pre_classifier",
            "score",
        )  # peft adds these, and the engines train a head of their own accord
        return found | {"modules_to_save": [name for name in found["modules_to_save"] or () if name not in heads]}
