"""Training frameworks that are not modelled: how each is recognised, and the nearest run that is."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise

from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.python.machine import Call, Library, Machine
from vramfit.readers.scripts.shell.state import Word, is_known
from vramfit.readers.scripts.values import Value, plain_or

_COMMANDS = {
    "verl": r"verl(\..*)?",
    "torchtune": r"tune run|torchtune\..*",
    "OpenRLHF": r"openrlhf\..*",
    "MLX": r"mlx_(lm|vlm)(\..*)?",
    "Lightning": r"litgpt|(lightning|fabric) run",
    "Megatron-SWIFT": r"megatron (sft|pt|rlhf)|swift\.cli\._megatron\..*",
    "Megatron": r"megatron(\..*)?|pretrain_(gpt|bert|t5|mamba|vlm)\.py|--tensor-model-parallel-size",
}
PACKAGES = {
    **{name: name for name in ("verl", "torchtune", "diffusers")},
    **{"openrlhf": "OpenRLHF", "megatron": "Megatron", "swift": "ms-swift's Python interface"},
    **dict.fromkeys(("mlx", "mlx_lm", "mlx_vlm"), "MLX"),
    **dict.fromkeys(("lightning", "pytorch_lightning", "lightning_fabric", "litgpt"), "Lightning"),
}
# The ends of those frameworks' keys, for each option of `explain`. A key begins with ^.
_KEYS = {
    "": r"model\.path|partial_pretrain|pretrain|model|model_name_or_path|checkpoint_dir",
    "--batch-size": r"(ppo_)?micro_(train_)?batch_size(_per_gpu)?|per_device_train_batch_size|(?<=\^)batch_size",
    "--sequence-len": r"max_len|max_length|max_seq_len(gth)?|seq_length",
    "--lora-r": r"lora_rank|lora_r",
    "--gpus": r"n_gpus_per_node|nproc_per_node|num_gpus|devices",
}
_LOADERS = re.compile(r".*\.(from_pretrained|get_model_\w+)|mlx_\w+(\.utils)?\.load|litgpt\..*load|openrlhf\..*Actor")
_HELPERS = re.compile(r"(?i)seed|logg|schedule")


def _refusal(title: str, settings: Mapping[str, str]) -> str:
    if title == "diffusers":
        return "diffusers is not modelled. vramfit models language models, so `vramfit explain` has no run near this."
    read = {
        option: value
        for option, ends in _KEYS.items()
        for key, value in reversed([*settings.items()])
        if re.search(rf"[.^]({ends})$", key) and (value.isdecimal() and value != "0" if option else value)
    }
    options = [shlex.quote(read.pop("", "MODEL")), *(f"{option} {value}" for option, value in read.items())]
    options += ["--method lora"] if "--lora-r" in read else []
    options += (
        ["--task grpo"] if any("grpo" in value.lower() for key, value in settings.items() if "estimator" in key) else []
    )
    return f"{title} is not modelled. The nearest run under TRL is `vramfit explain {' '.join(options)}`."


def other_framework(words: Sequence[Word]) -> str | None:
    """Why the command is refused, with the nearest `explain` command."""
    texts = [each.text for each in words]
    names = [os.path.basename(texts[0]), " ".join(texts[:2]), *(each for each in texts if each.startswith("--tensor"))]
    names += [after for before, after in pairwise(texts) if before in ("-m", "--module")]
    title = next((name for name, sign in _COMMANDS.items() if any(re.fullmatch(sign, each) for each in names)), None)
    if title is None:
        return None
    settings = _settings_in(texts)
    settings |= (
        {"^model": texts[2]} if title == "Lightning" and texts[2:] and re.fullmatch(r"[\w.-]+/\S+", texts[2]) else {}
    )
    return _refusal(title, settings)


def _settings_in(texts: Sequence[str]) -> dict[str, str]:
    settings = {}
    for text, after in pairwise([*texts, ""]):
        key, equals, value = text.partition("=")
        if (equals or key.startswith("--")) and is_known(value := value if equals else after):
            settings["^" + key.lstrip("+-").replace("-", "_")] = value
    return settings


class Frameworks(Library):
    """Listens for a Python script's imports of them, and for the settings that it hands to any library."""

    def __init__(self, words: Sequence[Value]) -> None:
        self._title, self._is_used = "", False
        self._settings = _settings_in([str(plain_or(each, "")) for each in words])

    def is_installed(self, py: Machine, dotted: str) -> None:
        self._title = self._title or PACKAGES.get(dotted.partition(".")[0], "")

    def call(self, py: Machine, dotted: str, call: Call) -> None:
        self._is_used |= dotted.partition(".")[0] in PACKAGES and not _HELPERS.search(dotted)
        named = call.named(*["model"] * bool(_LOADERS.fullmatch(dotted)))
        for key, value in named.items():
            if type(value.data) in (int, str):
                self._settings.setdefault("^lora_r" if key == "r" else f"^{key}", str(value.data))

    def refusal(self, runs: Sequence[Found], longest_cut: Value | None) -> str | None:
        """A script may borrow a helper from one of them. A loop that is in doubt is taken to be the framework's."""
        is_theirs = all(self._is_used and each.trainer == "manual" and each.unknowns for each in runs)
        settings = self._settings | ({"^max_length": str(longest_cut.data)} if longest_cut else {})
        return _refusal(self._title, settings) if self._title and is_theirs else None
