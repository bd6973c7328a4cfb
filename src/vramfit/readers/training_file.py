"""A training file with the flags that override it: the run that it describes, and that run after a change."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vramfit.documents.document import Document, read_document
from vramfit.documents.edit import Edits, edited_text
from vramfit.documents.keys import Keys
from vramfit.doubt import Doubt
from vramfit.errors import TrainerRefuses, VramfitError, either, quoted
from vramfit.estimator import prepare
from vramfit.files import protect, write_text
from vramfit.models.lookup import load_model
from vramfit.models.media import has_tower
from vramfit.models.model import Model
from vramfit.options.declared import CARD, DATA_SETS, RUN_OPTIONS, Run
from vramfit.options.layering import layered
from vramfit.options.quantization import saved_quantization
from vramfit.options.targets import SWITCHES
from vramfit.readers.changes import SHARDING, instructions, write_options
from vramfit.readers.described import under_another_trainer
from vramfit.releases.versions import versions_for
from vramfit.releases.written_for import Choice, written_for
from vramfit.run.adapters import resolve_targets
from vramfit.run.job import Job
from vramfit.search.fixes.advice import Change, Variant
from vramfit.trainers import CONFIG_FORMATS, config_format_named
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.key_lists import known_keys
from vramfit.trainers.common.reading import Reading, Resizing
from vramfit.trainers.common.worst_cases import RESIZED
from vramfit.trainers.launch.configs import LauncherConfigs, is_accelerate, is_deepspeed
from vramfit.trainers.launch.sharding import read_sharding
from vramfit.trainers.python.keywords import PYTHON

_OF_THE_LAUNCH = frozenset((*SHARDING, "expandable_segments", "async_load", "gpu", "scan_kernels", "image_size"))
_OF_THE_ENGINE = ("zero_", "fsdp_", "cpu_offload", "sync_", "efficient_loading", "saving", "reduce_dtype")


@dataclass(frozen=True)
class Setting:
    option: str
    value: Any
    source: str  # file, default or flag
    key: str | None  # the trainer's
    place: str | None  # the file and line


def holds(run: Run, name: str, value: object) -> bool:
    return bool(run.checkpointing) if name == "checkpointing" and value is True else getattr(run, name) == value


def resizing_doubts(job: Job, resizing: Resizing | None) -> tuple[Doubt, ...]:
    """resize_token_embeddings runs once, before training."""
    if not (resizing and job.model.spec):
        return ()
    reason = f"{resizing.cause} resizing the embeddings copies them while loading. {resizing.remedy}"
    return (Doubt(resizing.about, reason, RESIZED),)


class TrainingFile:
    """Flags are written into the file before it is read, so that the trainer's defaults follow from them too."""

    def __init__(
        self,
        document: Document,
        trainer: ConfigFormat,
        model: Model,
        flags: Mapping[str, Any],
        launchers: LauncherConfigs,
        given_edits: Edits,
        *,
        reads_data: bool = True,
        releases: Choice | None = None,
    ) -> None:
        self.document, self.trainer, self.model, self.launchers = document, trainer, model, launchers
        self._given_edits = given_edits
        self.flags, self._releases = dict(flags), releases
        if releases and releases.versions.request.inferred:
            self.flags["versions"] = releases.versions
        self._data: dict[str, Any] = {}
        if model.spec and any(name in flags for name in SWITCHES):  # files name their targets
            self.flags |= resolve_targets(model.spec, {"trainer": trainer.name, **self.flags})
        self.reading, self.edits = self._read(self.flags)
        # A rank asks for a method that has one.
        if (method := layered(self.reading.options, self.flags)["method"]) != self.reading.known("method"):
            self.flags["method"] = method
            self.reading, self.edits = self._read(self.flags)
        self.job = self._job(self.reading, self.flags)
        if reads_data:
            self._use_own_data()
        self.options = self._options(self.reading, self.flags)

    def _use_own_data(self) -> None:
        """Without it, every sample is taken to have the full length, which errs high."""
        keys = self._keys(self.edits)
        try:
            evaluates = bool(self.job.run.eval_batch_size)
            own = self.trainer.named_data(keys).at_hand(self.document.path.parent, evaluates=evaluates)
            own = {name: each for name, each in own.items() if name not in self.flags}
            if own and "dataset" in own | self.flags and not has_tower(self.model):
                self._data = own | (self._epochs(keys) if "dataset" in own else {})
                reading = self._read(self.flags)[0]
                self.job, self.reading = self._job(reading, self.flags), reading
        except VramfitError as error:
            self._data = {}
            self.reading.warnings.append(f"The data is not used, so every sample counts at the full length. {error}")

    def _epochs(self, keys: Keys) -> dict[str, float]:
        key = keys.first("num_train_epochs", "num_epochs")
        return {"epochs": keys.number(key)} if keys.number(key) > 0 else {}

    def _keys(self, edits: Edits) -> Keys:
        return Keys.of(self.document, self.trainer.conversion, edits)

    def _read(self, options: Mapping[str, Any]) -> tuple[Reading, Edits]:
        edits = {**self._given_edits}
        edits |= write_options(self.trainer, options, self._keys(edits), self.launchers)
        keys = self._keys(edits)
        reading = Reading(self.model, versions_for(options.get("versions"), self.trainer.name), options)
        self.trainer.read(keys, reading)
        read_sharding(reading, keys, self.launchers, self.trainer)
        self.trainer.finish(keys, reading)
        reading.data = {name: each for name, each in {**self._data, **options}.items() if name in DATA_SETS}
        if reading.data:
            self.trainer.read_rows(keys, reading)
        if self._releases:
            reading.warnings += self._releases.warnings
            reading.doubts += self._releases.doubts
        if self.trainer.describes_run:
            reading.options.setdefault("trainer", self.trainer.name)
        return reading, edits

    def _options(self, reading: Reading, flags: Mapping[str, Any]) -> dict[str, Any]:
        options = self._data | reading.options
        if flags.get("strategy", options.get("strategy")) != options.get("strategy"):
            options = {name: value for name, value in options.items() if not name.startswith(_OF_THE_ENGINE)}
        if flags.get("task") == "sft":
            options.pop("dpo_reference", None)
        return layered(options, flags)

    def _job(self, reading: Reading, flags: Mapping[str, Any]) -> Job:
        if reading.rejected:
            raise TrainerRefuses(f"{self.document.path}: {' '.join(reading.rejected)}")
        try:
            job = prepare(self.model, self._options(reading, flags), reading.doubts)
        except VramfitError as error:
            raise self.in_own_words(error, reading) from None
        doubts = resizing_doubts(job, reading.resizing)
        return replace(job, doubts=(*job.doubts, *doubts)) if doubts else job

    def in_own_words(self, error: VramfitError, reading: Reading | None = None) -> VramfitError:
        """The estimator speaks of flags. Say which keys those are."""
        origins = (reading or self.reading).origins
        flags = dict.fromkeys(re.findall(r"--([a-z][a-z-]*)", str(error)))
        named = {
            flag: origins[name]
            for flag in flags
            if (name := flag.replace("-", "_")) in origins and name not in self.flags
        }
        keys = [f"--{flag} is {each.key} ({each.place or 'a default'})" for flag, each in named.items()]
        return type(error)(f"{error} Here {'; '.join(keys)}.") if keys else error

    @property
    def fills_rows(self) -> bool:
        """Whether shorter samples could leave the rows as long. A file's keys for that are read only with data."""
        return self._read(self.flags | {"dataset": "any"})[0].fills_rows

    @property
    def place(self) -> str:
        return str(self.document.path)

    @property
    def warnings(self) -> list[str]:
        repeated = [
            f"{key[:80]} is set more than once, and line {line} wins." for key, line in self.document.duplicates
        ]
        return list(dict.fromkeys([*repeated[:20], *self.reading.warnings]))

    @property
    def settings(self) -> list[Setting]:
        """Each option that the file, its trainer's defaults or a flag decided."""
        run, found = self.job.run, []
        for name, option in RUN_OPTIONS.items():
            origin, value = self.reading.origins.get(name), getattr(run, name)
            if name == "versions" and run.versions.request.inferred:
                found.append(Setting(name, value, "file", None, run.versions.request.origin))
            elif name in self.flags and option.group != CARD:
                found.append(Setting(name, value, "flag", origin.key if origin else None, None))
            elif origin and value is not None:
                value = self.reading.options[name] if name == "lora_targets" else value
                found.append(
                    Setting(name, value, "file" if origin.place else "default", origin.key, self._short(origin.place))
                )
        return found

    def _short(self, place: str | None) -> str | None:
        """A line of the file itself needs no name, and a launcher's config no folder."""
        return place and os.path.basename(place.removeprefix(f"{self.document.path}, "))

    def vary(self, change: Change) -> Variant | None:
        if "trainer" in change and change["trainer"] not in self.trainer.hosts:
            return under_another_trainer(self.job, self.options, change) if self.trainer.describes_run else None
        options = layered(self.flags, change)
        kept = {name: value for name, value in options.items() if name not in change}
        try:
            reading, edits = self._read(options)
            job = self._job(reading, kept)
            if unsaid := {name: value for name, value in change.items() if not holds(job.run, name, value)}:
                job = self._job(reading, kept | unsaid)
        except VramfitError:
            return None
        launch = instructions(unsaid, self.job.run, job.run)
        if not self.trainer.describes_run:  # its file describes only the adapters
            launch = (*(f"{key}={value!r}" for key, value in PYTHON.fix(unsaid).items()), *launch)
        elif not _OF_THE_LAUNCH.issuperset(unsaid):
            return None
        before = self._keys(self.edits)
        return Variant(
            job,
            settings={key: value for key, value in edits.items() if before.get(key) != value},
            launch=launch,
            flags=unsaid | {name: value for name, value in change.items() if name in self.flags},
            outside_file=bool(unsaid) and self.trainer.describes_run,
        )

    def save(self, path: Path, change: Change) -> None:
        """With the flags that the file can say, since the estimate holds for them."""
        edits = self._read(layered(self.flags, change))[1]
        if not self.trainer.describes_run:
            edits = {key: value for key, value in edits.items() if key not in self._given_edits}
        original = self._keys({})
        write_text(path, edited_text(self.document, {k: v for k, v in edits.items() if original.get(k) != v}))


def _refuse_launcher_config(document: Document) -> None:
    for name, title, found in (("accelerate", "accelerate", is_accelerate), ("deepspeed", "DeepSpeed", is_deepspeed)):
        if found(document):
            raise VramfitError(
                f"{document.path} is {title}'s file, which names no model or run. "
                f"Check the training file that goes with it, and add --{name} {document.path}."
            )


def _recognise(document: Document) -> ConfigFormat:
    """By the key that names the model, and then by the keys that only one of the trainers has."""
    keys, formats = set(document.values), [config_format_named(name) for name in CONFIG_FORMATS]
    if "peft_type" in keys:
        return config_format_named("peft")
    possible = [each for each in formats if each.could_be_own(document.values)]
    naming = [each for each in possible if each.model_key in keys]
    if len(naming) == 1:
        return naming[0]
    if not naming:
        _refuse_launcher_config(document)
    candidates = naming or [each for each in possible if each.describes_run]
    own = {each.name: set().union(*map(known_keys, each.key_lists)) for each in candidates}
    keys -= known_keys("training_arguments")
    votes = {
        name: len(keys & known - set().union(*(own[other] for other in own if other != name)))
        for name, known in own.items()
    }
    best, second = sorted(votes, key=votes.__getitem__, reverse=True)[:2]
    if votes[best] > votes[second] and (naming or votes[best] > 1):
        return config_format_named(best)
    if "trl" in own and naming and not votes[best]:  # the others cannot train without a data key of their own
        return config_format_named("trl")
    cause = f"its keys could be those of {either(each.title for each in naming)}" if naming else "no key names a model"
    raise VramfitError(
        f"{document.path} is not recognised as a file of {either(each.title for each in formats)}: {cause}. "
        f"Name the trainer with --from{'' if naming else ', or check the script that reads this file'}."
    )


def model_of(document: Document, trainer: ConfigFormat, overrides: Sequence[str]) -> Model:
    keys = Keys.of(document, trainer.conversion)
    key = trainer.config_key if keys.is_on(trainer.config_key) else trainer.model_key
    name = keys.text(key).strip()
    if not name:
        raise VramfitError(f"{document.path} has no {trainer.model_key}. Set it, or name the model with --model.")
    beside = document.path.parent / name
    revision = keys.text(keys.first(*trainer.revision_keys), "main")
    if revision != "main" and not (os.path.exists(name) or os.path.exists(beside)):
        with suppress(VramfitError):  # the reader then raises a doubt
            return load_model(f"{name}@{revision}", overrides)
    try:
        return load_model(str(beside) if os.path.isdir(beside) and not os.path.exists(name) else name, overrides)
    except VramfitError as error:
        raise VramfitError(f"{keys.place(key)}: {key}: {error} --model overrides the file's model.") from None


def _protect_what_flags_override(keys: Keys, trainer: ConfigFormat) -> None:
    """The model and the DeepSpeed file that a training file names are its inputs, even where they are not read."""
    for name in filter(
        lambda each: isinstance(each, str), map(keys.get, (trainer.model_key, trainer.config_key, "deepspeed"))
    ):
        for path in (Path(name), keys.document.path.parent / name):
            protect(path)
            protect(path / "config.json")


def open_training_file(
    path: Path,
    flags: Mapping[str, Any],
    *,
    trainer: str | None = None,
    model: str | None = None,
    overrides: Sequence[str] = (),
    accelerate: Path | None = None,
    deepspeed: Path | None = None,
) -> TrainingFile:
    if os.path.isdir(path) and os.path.exists(path / "adapter_config.json"):
        path /= "adapter_config.json"
    document = read_document(path)
    reader = config_format_named(trainer) if trainer else _recognise(document)
    if reader.describes_run and flags.get("trainer", reader.name) not in (reader.name, *reader.hosts):
        raise VramfitError(
            f"--trainer {flags['trainer']} contradicts {path}, which is read as {reader.title}'s. Use --from for that."
        )
    reader.refuse_task(Keys.of(document, reader.conversion))
    if deepspeed and not os.path.isfile(deepspeed):
        raise VramfitError(f"--deepspeed {quoted(str(deepspeed))}: there is no such file. Check the path.")
    _protect_what_flags_override(Keys.of(document, reader.conversion), reader)
    loaded = load_model(model, overrides) if model else model_of(document, reader, overrides)
    is_causal = loaded.spec.architecture == "decoder" if loaded.spec else loaded.defaults.get("head", "lm") == "lm"
    if reader.describes_run and not is_causal:
        raise VramfitError(
            f"{path}: {reader.title} files are modelled for causal language models, and {loaded.name} is not one. "
            "Use `vramfit explain`."
        )
    # A preset's or a saved model's run options are not the trainer's defaults.
    loaded = replace(loaded, defaults=saved_quantization(loaded))
    edits = {"deepspeed": str(deepspeed)} if deepspeed else {}
    releases = written_for(flags.get("versions"), reader.name, path) if reader.describes_run else None
    return TrainingFile(document, reader, loaded, flags, LauncherConfigs(accelerate), edits, releases=releases)
