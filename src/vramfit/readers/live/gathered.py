"""Collects what a live trainer holds, under the keys that a script's run would have."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from importlib import import_module
from typing import Any

from vramfit.doubt import Doubt
from vramfit.errors import VramfitError
from vramfit.models.media import has_tower
from vramfit.options.objectives import OBJECTIVES
from vramfit.readers.live import rows
from vramfit.readers.live.launch import one_process_of
from vramfit.readers.live.model import LiveModel, weights_of
from vramfit.readers.live.own_code import is_of_a_library, own_code, path_of
from vramfit.search.grid import length_limit
from vramfit.trainers.common.reading import MODELLED_TASKS
from vramfit.trainers.python import keywords as table
from vramfit.trainers.python.keywords import ARGUMENTS, LOADER, LORA, PYTHON, QUANTIZATION, TRAINER, Keywords
from vramfit.trainers.python.optimizers import optim_of
from vramfit.trainers.python.signatures import doubtful, signature
from vramfit.trainers.trl.tasks import SUBCOMMAND

# These have done their work by now, and the model or the rows show what it was.
_SPENT = ("model_init_kwargs", "trust_remote_code", "chat_template_path", "dataset_kwargs", "deepspeed")
_MODEL, _DATA = "the model", "the data"


def plain(value: Any) -> Any:
    """As a file would hold it."""
    if isinstance(value, Enum):
        return plain(value.value)
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(each) for each in (sorted(value) if isinstance(value, set) else value)]
    return value if isinstance(value, str | int | float | None) else str(value).removeprefix("torch.")


def kind_of(trainer: Any) -> tuple[str, str]:
    """The trainer's record and its task. A library that compiles its own copy of a trainer puts its name in front."""
    kinds = [each.__name__ for each in type(trainer).__mro__ if is_of_a_library(each.__module__)]
    if not any(each.endswith("Trainer") for each in kinds):
        raise VramfitError(f"check takes a file's path or a trainer, and this is of the type {type(trainer).__name__}.")
    known = dict(PYTHON.trainers)
    for each in table.extensions():
        known |= {each.name.title() + name: row for name, row in PYTHON.trainers.items()} | dict(each.trainers)
    if kinds[0] not in known:
        raise VramfitError(f"{kinds[0]} is not modelled. {MODELLED_TASKS}")
    return known[kinds[0]][:2]


class Gathered:
    """The keys of a trainer and of all that it holds."""

    def __init__(self, trainer: Any, flags: Mapping[str, Any], overrides: Sequence[str]) -> None:
        self.record, self.task = kind_of(trainer)
        self.trainer, self.flags, self.live = trainer, flags, LiveModel(trainer.model)
        self.model, self.objective = self.live.model(overrides), OBJECTIVES[self.task]
        self.values: dict[str, Any] = {SUBCOMMAND: self.task}
        self.places = {SUBCOMMAND: type(trainer).__name__}
        self.doubts: list[Doubt] = []
        self.options: dict[str, Any] = {}  # those for which no keyword stands
        self.rows = rows.Rows()
        self._take_arguments()
        self._take_model()
        self._take_optimizer()
        self._take_other_models()
        self._take_metrics()
        self._take_rows()
        for name, what in own_code(trainer).items():
            self.doubt(name, what)

    def doubt(self, name: str, what: str) -> None:
        self.doubts.append(Doubt(name, f"{name} {what}."))

    def put(self, place: str, **values: Any) -> None:
        self.values |= plain(values)
        self.places |= dict.fromkeys(values, place)

    def _take(self, call: str, given: Mapping[str, Any], place: str, keywords: Keywords = PYTHON) -> None:
        self.put(place, **{key: value for key, (_, value) in keywords.read(call, given).items()})
        is_set = (name for name, value in given.items() if value)
        for name, what in doubtful(call, is_set, keywords, self.task).items():
            self.doubt(name, what)

    def _take_arguments(self) -> None:
        """The fields that a script adds to its own subclass mean nothing to the trainer."""
        arguments = self.trainer.args
        kind = next(each for each in type(arguments).__mro__ if each.__module__.startswith(("transformers.", "trl.")))
        fields = [each for each in dataclasses.fields(kind) if each.init and each.name not in _SPENT]
        known = signature(ARGUMENTS, task=self.task).known
        given = {each.name: plain(getattr(arguments, each.name)) for each in fields}
        usual = {each.name for each in fields if given[each.name] == plain(each.default)}
        idle = {name for name in given if "token" in name and "hub" in name} | usual - known
        self._take(ARGUMENTS, {name: value for name, value in given.items() if name not in idle}, kind.__name__)
        self.places |= dict.fromkeys(usual, "")
        if not self._evaluated:
            del self.values["per_device_eval_batch_size"]
            self.values |= {"eval_strategy": "no", "eval_on_start": False, "do_eval": False}
        if (precision := self.trainer.accelerator.mixed_precision) == "fp8":
            self.doubt("fp8", "keeps copies of weights and activations")
        elif precision != "no" and not self.values.get(precision):  # the launcher's
            self.put("accelerate", bf16=precision == "bf16", fp16=precision == "fp16")
        self.options |= one_process_of(self.trainer)
        held = {name: getattr(self.trainer, name, None) for name in ("rollout_func", "environment_factory")}
        self._take(TRAINER, held, type(self.trainer).__name__)

    def _take_model(self) -> None:
        live = self.live
        self._take(LOADER, live.loading() | {"model_name": self.model.name}, _MODEL)
        self._take(QUANTIZATION, live.bitsandbytes, "BitsAndBytesConfig")
        loader = live.kind.replace("LMHeadModel", "ForCausalLM")
        self.put(_MODEL, loader=f"Liger{loader}" if live.has_liger else loader, **{table.PREPARED: live.is_prepared})
        if live.adapters:
            self.put("LoraConfig", use_peft=True)
            self._take(LORA, live.lora(self.model.spec), "LoraConfig")
        if live.is_compiled:
            self.put(_MODEL, torch_compile=True)
        names = [f"{each}_checkpointing" for each in ("activation", "gradient")]
        if live.checkpointing is not None and not any(map(self.values.get, names)):
            self.put(_MODEL, **dict.fromkeys(names, True), **{f"{each}_kwargs": live.checkpointing for each in names})
        if wide := live.unfollowed:
            self.doubt(wide[0].name, f"is in float32 in a model of {live.dtype}, which is not modelled")
        for library in (each for each in table.extensions() if each.name in sys.modules):
            if given := import_module(f"vramfit.trainers.{library.name}.live").loader_keywords(live.whole):
                self.record = library.name
                self._take(LOADER, {"load_in_4bit": bool(self.values.get("load_in_4bit"))} | given, _MODEL, library)
                self.put("the environment", **{key: os.environ.get(key) for key in library.keys(table.ENVIRONMENT)})

    def _take_optimizer(self) -> None:
        if optimizer := getattr(self.trainer.optimizer, "optimizer", self.trainer.optimizer):
            kind, groups = type(optimizer), optimizer.param_groups
        elif own := getattr(self.trainer, "optimizer_cls_and_kwargs", None):
            kind, groups = own[0], [own[1]]
        else:
            return
        path = path_of(kind) if isinstance(kind, type) else repr(kind)
        name = optim_of(path, lambda key: max((each.get(key) or False for each in groups), default=None))
        self.put("the optimizer", optim=name if is_of_a_library(path) else path)
        if all(each.get("foreach") is False for each in groups):
            self.put("the optimizer", foreach=False)

    def _take_other_models(self) -> None:
        place = type(self.trainer).__name__
        if (reference := getattr(self.trainer, "ref_model", None)) is not None:
            self.put(place, ref_model=True)
            sizes = [
                sum(each.size * max(each.item_bytes, 0.5) for each in weights)
                for weights in (weights_of(reference), self.live.weights)
            ]
            if sizes[0] > sizes[1]:
                self.doubt("ref_model", "is larger than the model, and is counted as a copy of it")
        scorers = [each for each in getattr(self.trainer, "reward_funcs", ()) if hasattr(each, "parameters")]
        if scorers and (name := getattr(getattr(scorers[0], "config", None), "name_or_path", None)):
            self.put(place, reward_model_name_or_path=name)
            scorers = scorers[1:]
        if scorers:
            self.doubt("reward_funcs", "holds a model that is not counted")

    @property
    def _evaluated(self) -> list[Any]:
        dataset, arguments = self.trainer.eval_dataset, self.trainer.args
        if dataset is None or not (self.values.get("eval_strategy", "no") != "no" or arguments.eval_on_start):
            return []
        return list(dataset.values()) if isinstance(dataset, dict) else [dataset]

    def _take_metrics(self) -> None:
        if self.trainer.compute_metrics is None or not self._evaluated:
            return
        self.put(type(self.trainer).__name__, compute_metrics=True, preprocess_logits_for_metrics=self._drops_logits())
        is_bounded = ("preprocess_logits_for_metrics", "batch_eval_metrics", "eval_accumulation_steps")
        if not any(map(self.values.get, is_bounded)) and all(hasattr(each, "__len__") for each in self._evaluated):
            del self.values["compute_metrics"]
            if "Classification" not in self.live.kind:
                self.options["eval_samples"] = max(map(len, self._evaluated))

    def _drops_logits(self) -> bool:
        """Whether preprocess_logits_for_metrics returns less than a value for each word, as an argmax does."""
        import torch

        words = self.live.config.get_text_config().vocab_size
        try:
            kept = self.trainer.preprocess_logits_for_metrics(torch.zeros(1, 2, words), torch.zeros(1, 2).long())
            return bool(sum(each.numel() for each in (kept if isinstance(kept, tuple | list) else [kept])) < words)
        except Exception:
            return False

    def _measured(self, dataset: Any) -> rows.Rows:
        if rows.has_images(dataset):
            raise rows.Unmeasured("has images")
        if self.objective.generates:
            return rows.prompts(self.trainer, dataset)
        return rows.supervised(self.trainer, dataset) if self.objective.supervised else rows.paired(dataset)

    def _take_rows(self) -> None:
        if self.trainer.train_dataset is None:
            raise VramfitError("The trainer has no train_dataset.")
        collator = type(self.trainer.data_collator)
        is_own = not (self.objective.generates or is_of_a_library(collator.__module__))
        if is_own and not self.objective.supervised:
            self.doubt("data_collator", "makes batches of its own")
        if ("Vision" in collator.__name__ or rows.has_images(self.trainer.train_dataset)) and has_tower(self.model):
            self.put(_DATA, images=collator.__name__)
        key = "max_prompt_length" if self.objective.generates else "max_length"
        if limit := self.values.pop("max_seq_length", None):
            self.values[key] = limit
        try:
            self._take_lengths(key, [self._measured(each) for each in (self.trainer.train_dataset, *self._evaluated)])
        except rows.Unmeasured as reason:
            skips = (getattr(self.trainer.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
            is_uncut = not self.values.get(key) or (self.objective.supervised and (is_own or skips))
            option = "prompt_len" if self.objective.generates else "sequence_len"
            cuts_itself = collator.__name__ in table.keywords_of(self.record).image_collators
            if is_uncut and not cuts_itself and option not in self.flags:
                words = f"A data set {reason}, so its longest row is not known. Pass {option}=N."
                self.doubts.append(Doubt(option, words))
            if not (self.values.get(key) or self.objective.generates):
                self.put(_DATA, **{key: length_limit(self.model)})

    def _take_lengths(self, key: str, measured: list[rows.Rows]) -> None:
        """The training set's come first. The limit stands where they keep within it, and else the longest row."""
        self.rows, limit, longest = measured[0], self.values.get(key), max(each.longest for each in measured)
        if longest > self.rows.longest or (measured[1:] and self.rows.keywords.get("padding_free")):
            self.rows.lengths = None
        if not self.objective.supervised:  # the collator or the trainer cuts
            longest = min(longest, limit or longest)
        if not (limit and self.rows.lengths and longest <= limit) or self.objective.generates:
            self.put(_DATA, **{key: longest})
        unsaid = {name: value for name, value in self.rows.keywords.items() if not self.values.get(name)}
        self.put("the collator", **unsaid)
        if self.rows.target_len:
            self.options["target_len"] = max(each.target_len or 0 for each in measured)
        for what in dict.fromkeys(what for each in measured for what in each.oddities):
            self.doubt("data_collator", f"gives the model {what}, which is not modelled")
