"""Treats a run that a script or a command starts as a training file, so that `check` can estimate and fix it."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vramfit.documents.edit import edited_values
from vramfit.documents.keys import Keys
from vramfit.doubt import Doubt
from vramfit.errors import VramfitError
from vramfit.files import write_text
from vramfit.models.lookup import load_model
from vramfit.models.model import Model
from vramfit.options.declared import ONE_PROCESS, RUN_OPTIONS, flag, parse_options
from vramfit.options.objectives import OBJECTIVES
from vramfit.options.quantization import saved_quantization
from vramfit.options.targets import ALL_LINEAR
from vramfit.readers.scripts.found import Found, placed
from vramfit.readers.scripts.patches import Patch, patched_file, patches_for
from vramfit.readers.scripts.values import Unknown, Value, guessed, plain_or
from vramfit.readers.scripts.visible import fewer_visible
from vramfit.readers.scripts.worst_cases import of_call, of_setting, of_targets
from vramfit.readers.training_file import Setting, TrainingFile, model_of
from vramfit.releases.requirements import wanted
from vramfit.releases.written_for import written_for
from vramfit.search.fixes.advice import Change, Variant
from vramfit.search.grid import length_limit
from vramfit.trainers import config_format_named
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.key_lists import LOW, key_list
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import MAY_PAD, hold_at_limit
from vramfit.trainers.common.sampling import COMPLETION, PROMPT
from vramfit.trainers.launch.configs import LauncherConfigs
from vramfit.trainers.python.cards import IS_LAUNCHED
from vramfit.trainers.python.keywords import LOOP, MODEL_LENGTH, PYTHON, VISIBLE, settling_options
from vramfit.trainers.python.script import NEWER_SPELLINGS, script_of
from vramfit.trainers.trl.data import WORDING
from vramfit.units import round_up

# The option that makes up for each key whose value could not be worked out.
_SUPPLIED_BY = settling_options() | {"use_peft": "method", "adapter": "method"}
ASK_THE_TRAINER = "A script can also size itself: put `vramfit.check(trainer).require()` before `trainer.train()`."
# Where one is not known, a run fails for certain only if it does with a single row.
_BATCHES = {"per_device_train_batch_size": "batch_size", "per_device_eval_batch_size": "eval_batch_size"}
_IDLE = ("device_map", "max_memory", VISIBLE, "do_eval", "model_name_or_path", "base_model", "dataset_name")


@dataclass(frozen=True)
class Request:
    """What the command line says beside the script."""

    flags: Mapping[str, Any]
    half_dtype: str
    model: str | None = None
    overrides: Sequence[str] = ()
    accelerate: Path | None = None
    deepspeed: Path | None = None


class ScriptFile(TrainingFile):
    def __init__(self, found: Found, request: Request, reread: Callable[[Path, str], "ScriptFile"]) -> None:
        """`reread` gives this run again, with another text in the place of one file's."""
        said = _launch_options(found)
        if harmless := (*request.flags.get("harmless", ()), *said.pop("harmless", ())):
            request = replace(request, flags={**request.flags, "harmless": tuple(dict.fromkeys(harmless))})
        self.beside: tuple[Doubt, ...] = ()  # of what else the script keeps on the card
        self.found, self.request, self.reread, self._said = found, request, reread, said
        self.script = script_of(found.trainer, request.half_dtype)
        config_format = self.script.format if found.is_script else config_format_named(found.trainer)
        if found.is_script:
            config_format = replace(config_format, named_data=lambda _: found.data)
        if request.flags.get("trainer", found.trainer) not in (found.trainer, *config_format.hosts):
            raise VramfitError(f"--trainer contradicts {found.start.place}, which trains with {config_format.title}.")
        self._bound_completion()
        self._fill_in_guesses()
        if found.start.source.path.suffix == ".ipynb" and IS_LAUNCHED not in found.entries:
            found.put(IS_LAUNCHED, Value("gpus" in found.options, found.start))  # notebook_launcher gives a count
        if (trusts := found.entries.get("trust_remote_code")) and not trusts.is_known:  # on is the costlier reading
            found.put("trust_remote_code", Value(True, trusts.spot))
        document = found.document(found.start.source.path)
        config_format.refuse_task(Keys.of(document, config_format.conversion))
        model, flags = self._model(config_format), said | dict(request.flags)
        flags |= self._cards_in_sight(flags)
        if "dataset" in flags and "sequence_len" not in flags and self._lacks_length():
            flags["sequence_len"] = length_limit(model)  # nothing is cut, so the longest sample decides
        places = dict.fromkeys(found.launcher or (), found.start.place)
        launcher = placed(document.path, found.launcher, places) if found.launcher else None
        edits = {"deepspeed": str(request.deepspeed)} if request.deepspeed else {}
        launchers = LauncherConfigs(request.accelerate or launcher)
        installs = [one for each in found.requirements for one in wanted(each.data, (each.spot or found.start).place)]
        releases = written_for(flags.get("versions"), found.trainer, document.path, installs, found.uses)
        super().__init__(document, config_format, model, flags, launchers, edits, releases=releases)

    def _cards_in_sight(self, flags: Mapping[str, Any]) -> dict[str, int]:
        """A script that no launcher starts runs on the cards that it sees, however many the machine has."""
        found, gpus = self.found, flags.get("gpus", 1)
        is_launched = found.get(IS_LAUNCHED) or self.request.accelerate or self.request.deepspeed or "strategy" in flags
        visible = fewer_visible(found, gpus)
        if not found.is_script:  # ms-swift is one process too, unless something counts its processes
            is_launched = is_launched or found.get("NPROC_PER_NODE") or plain_or(found.options.get("gpus")) != visible
        if is_launched or not visible:
            return {}
        found.warnings.append(f"{found.entries[VISIBLE].name} lets the script see only {visible} of the {gpus} cards.")
        return {"gpus": visible}

    def _lacks_length(self) -> bool:
        is_bounded = self.found.get("max_length") or self.found.get(MODEL_LENGTH)
        return "max_length" in self.found.entries and not is_bounded

    def _fill_in_guesses(self) -> None:
        """The library's default says nothing of a setting that the script computes. It stays in doubt all the same."""
        waived = self.request.flags.get("harmless", ())
        guesses = {key: Value(1) for key, option in _BATCHES.items() if option not in waived}
        for key, guess in (guesses | {"lora_target_modules": Value(ALL_LINEAR)}).items():
            if (entry := self.found.entries.get(key)) and not entry.is_known and self.found.guess(key) is None:
                unknown = entry.value.data if isinstance(entry.value.data, Unknown) else Unknown()
                if not unknown.most:
                    self.found.put(key, entry.value._replace(data=replace(unknown, guess=guess)), entry.name)

    def _bound_completion(self) -> None:
        """The loader's limit bounds a prompt or a completion whose length is computed from the data."""
        entries = self.found.entries
        unknown = [key for key in (PROMPT, COMPLETION) if key in entries and not entries[key].is_known]
        if not self.found.get(MODEL_LENGTH):
            return
        if COMPLETION in unknown:
            self.found.put("completion_is_unknown", Value(True))
        for key in unknown:
            del entries[key]

    def _model(self, config_format: ConfigFormat) -> Model:
        found, request = self.found, self.request
        if request.model:
            model = load_model(request.model, request.overrides)
        elif isinstance(found.guess(config_format.model_key), str):
            model = model_of(found.document(found.start.source.path), config_format, request.overrides)
        else:
            entry = found.entries.get(config_format.model_key)
            place = ((entry and (entry.value.site or entry.spot)) or found.start).place
            remedy = " ".join(found.causes) or self._what_else(config_format.model_key)
            raise VramfitError(f"{place}: the model's name could not be worked out. {remedy} {ASK_THE_TRAINER}")
        words = found.get("words") or (model.spec and model.spec.vocab_size + (found.get("added_words") or 0))
        if model.spec and type(words) is int and not self._has_vocabulary():
            words = round_up(words, found.get("words_multiple") or 1)
            model = replace(model, spec=replace(model.spec, vocab_size=max(words, model.spec.vocab_size)))
        return replace(model, defaults=saved_quantization(model))

    def _what_else(self, model_key: str) -> str:
        """For a run whose model is not known."""
        found, known = self.found, {*_SUPPLIED_BY, *self.found.homes, *key_list("training_arguments").known}
        keys = (key for key in found.settings() if key in known - {model_key, *_IDLE} and key in found.entries)
        others = [*(found.entries[key].name for key in keys if not found.entries[key].is_known), *found.unknowns]
        if not others:
            return "Give it with --model."
        left = ", ".join(others[:8])
        return f"--model would leave {left} in doubt. Give the whole command, or describe the run to `vramfit explain`."

    def _has_vocabulary(self) -> bool:
        return any("vocab_size" in each for each in self.request.overrides)

    def _read(self, options: Mapping[str, Any]) -> tuple[Reading, Mapping[str, Any]]:
        reading, edits = super()._read(options)
        if reading.data:
            self._read_rows(reading, self._keys(edits))
        reading.doubts += (doubts := self._doubts(reading))
        if doubts and self.found.is_script and self.found.trainer != PYTHON.trainers[LOOP][0]:
            reading.warnings.insert(0, ASK_THE_TRAINER)
        reading.warnings += [*self.found.warnings, *(self.found.causes if doubts else ())]
        if self.found.lacks_gpu_count and reading.known("gpus") is None and not reading.lacks_gpu_count:
            reading.lacks_gpu_count = True
            reading.warnings.append("The launcher takes every GPU, so the run is estimated on one. Add --gpus N.")
        return reading, edits

    def _read_rows(self, reading: Reading, keys: Keys) -> None:
        """A setting that is not known counts as the one that makes the longest rows."""
        unknown = [key for key, entry in self.found.entries.items() if not entry.is_known]
        if "assistant_only_loss" in unknown:
            reading.take("keep_thinking", keys, "assistant_only_loss", True)
        own = [*self.found.own_rows, *(key for key in unknown if key in WORDING)]
        reading.fills_rows |= any(key not in ("formatting_func", *WORDING) for key in own)
        if own and self._lacks_length() and "sequence_len" not in self.request.flags:
            if "full_rows" not in reading.flags:
                reading.errs(own[0], LOW, "may make rows longer than the data, and nothing cuts them")
        else:
            hold_at_limit(reading, keys, ((key, MAY_PAD) for key in own))

    def _unresolved(self, task: str) -> dict[str, Value]:
        """Each setting that bears on memory and is not known, by the option that supplies it or else by its key."""
        names = [name for name in self.trainer.key_lists if name.rpartition("_")[2] not in OBJECTIVES.keys() - {task}]
        lists = [key_list(name) for name in ("training_arguments", *names)]
        by_key = {key.name: option for option, key in self.trainer.keys.items()} | _SUPPLIED_BY
        by_key |= {name: name for name in RUN_OPTIONS if name in self.found.entries and name not in by_key}
        harmless = set(_IDLE).union(*(each.harmless for each in lists))
        known = set(_SUPPLIED_BY).union(self.found.homes, *(each.known for each in lists))
        return {
            by_key.get(key, key): entry.value
            for key, entry in self.found.entries.items()
            if key in known - harmless and (not entry.is_known or (key == "max_length" and self._lacks_length()))
        } | {name: value for name, value in self.found.options.items() if plain_or(value) is None}

    def _doubts(self, reading: Reading) -> list[Doubt]:
        certain = (name for name in self._said if plain_or(self.found.options.get(name)) is not None)
        given, doubts = {*self.request.flags, *certain}, []
        supplied = {*given, *["set vocab_size=N"] * self._has_vocabulary()}
        supplied |= {"sequence_len", "prompt_len"} if "dataset" in given else set()
        supplied |= {"lora_targets"} if {"lora_attn", "lora_mlp"} & supplied else set()
        for name, value in self._unresolved(reading.known("task")).items():
            if name not in supplied:
                is_option = name in RUN_OPTIONS or " " in name
                remedy = f"Give {flag(name) if ' ' not in name else '--' + name}." if is_option else _harmless(name)
                spot = value.spot or value.site or self.found.start
                what = "The length" if name == "sequence_len" else name.partition(" ")[2].partition("=")[0] or name
                worst = of_setting(name, value, self.model.spec) or of_targets(name, self.found, reading)
                doubts.append(Doubt(name, f"{spot.place}: {what} could not be worked out. {remedy}", worst))
        doubts += self._placing_doubts(reading)
        entry = self.found.entries.get(self.trainer.model_key)
        if entry and not entry.is_known and not self.request.model:
            place = (entry.spot or self.found.start).place
            doubts.append(Doubt("model", f"{place}: the model's name could be changed here. Give it with --model."))
        for name, (spot, what) in self.found.unknowns.items():
            if not {name, name.rpartition(".")[2]} & supplied:
                worst = of_call(name, self.found) if self.model.spec else None
                doubts.append(Doubt(name, f"{spot.place}: {name} {what}. {_harmless(name)}", worst))
        return doubts

    def _placing_doubts(self, reading: Reading) -> Iterator[Doubt]:
        """These keywords matter only to one process on several cards."""
        strategy, found = reading.known("strategy"), self.found
        if reading.known("gpus", 1) == 1 or found.get(IS_LAUNCHED) or strategy not in (None, *ONE_PROCESS):
            return
        for key, option in (("device_map", "strategy"), ("max_memory", "max_memory")):
            entry = found.entries.get(key)
            if entry is None or entry.is_known or option in self.request.flags:
                continue
            if strategy == "split" or (key == "device_map" and isinstance(entry.value.data, Unknown)):
                place = (entry.spot or found.start).place
                yield Doubt(key, f"{place}: {key} could not be worked out. Give {flag(option)}.")

    @property
    def place(self) -> str:
        return self.found.start.place

    @property
    def settings(self) -> list[Setting]:
        """The settings under the script's own keywords. Options of the launch get the line that set them."""
        entries, found = self.found.entries, []
        for each in super().settings:
            value = self.found.options.get(each.option) if each.option not in self.request.flags else None
            if value and value.spot:
                each = replace(each, source="file", place=self._short(value.spot.place))
            key = NEWER_SPELLINGS.get(each.key or "", each.key)
            if key != each.key and each.source == "default" and key in entries and (spot := entries[key].spot):
                each = replace(each, source="file", place=self._short(spot.place))
            found.append(replace(each, key=entries[key].name) if key in entries else each)
        return found

    def _whole(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        values = edited_values(self._keys(self.edits).values, settings)
        return {key: values[key] for key in dict.fromkeys(each.partition(".")[0] for each in settings)}

    def vary(self, change: Change) -> Variant | None:
        variant = super().vary(change)
        if variant and self.beside:
            variant = replace(variant, job=replace(variant.job, doubts=(*variant.job.doubts, *self.beside)))
        if variant is None or not variant.settings:
            return variant
        patches = patches_for(self.found, self._whole(variant.settings))
        return replace(variant, lines=tuple(each.words for each in patches))

    def save(self, path: Path, change: Change) -> None:
        """Writes the fixed script. If other settings share a literal, only this use of it is changed."""
        own, variant = self.found.start.source, self.vary(change) if change else None
        if variant is None or not variant.settings:
            return write_text(path, _as_saved(patched_file([Patch("", own)]), own.path))
        for at_site in (False, True):
            patches = patches_for(self.found, self._whole(variant.settings), at_site=at_site)
            files = {each.source.path if each.source else None for each in patches}
            if len(files) == 1 and (file := files.pop()):
                text = patched_file(patches)
                if self._gives(file, text, variant):
                    return write_text(path, _as_saved(text, file))
        steps = "; ".join(variant.lines)
        raise VramfitError(f"This fix is more than a change of values in one file. Make it by hand: {steps}.")

    def _gives(self, file: Path, text: str, variant: Variant) -> bool:
        try:
            run = self.reread(file, text).job.run
        except VramfitError:
            return False
        return replace(run, **{name: getattr(variant.job.run, name) for name in variant.flags}) == variant.job.run


def _as_saved(text: str, original: Path) -> str:
    """With the original's line ends."""
    is_windows = os.path.isfile(original) and b"\r\n" in original.read_bytes().replace(b"\0", b"")
    return text.replace("\n", "\r\n") if is_windows else text


def _harmless(name: str) -> str:
    return f"If it leaves memory alone, add --harmless {shlex.quote(name)}."


def _launch_options(found: Found) -> dict[str, Any]:
    """The options that come from the run's launcher, environment and comments."""
    options: dict[str, Any] = {}
    for name, value in found.options.items():
        try:
            options |= parse_options({name: plain_or(guessed(value))})
        except VramfitError as error:
            raise VramfitError(f"{(value.spot or found.start).place}: {error} {flag(name)} overrides that.") from None
    return options
