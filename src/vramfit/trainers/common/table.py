"""The rows of a trainer's table of keys, which reads a file, writes one, words a fix and names batch columns.

A table maps each option to its row, in the order in which a new file lists them. An option's further keys stand under
labels, as do the functions that write keys which depend on each other. The trainer's own `read` reads both kinds.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.releases.behaviours import Behaviours

Options = Mapping[str, Any]
_READERS: dict[type, Any] = {bool: Keys.boolean, int: Keys.integer, float: Keys.number, str: Keys.text}


@dataclass
class Writing:
    """Options on their way into a file."""

    options: Options
    keys: Keys  # the file as it stands
    behaviours: Behaviours
    task: str = "sft"
    edits: dict[str, Any] = field(default_factory=dict)

    def write(self, table: "Table", *, keeps_nulls: bool = True) -> dict[str, Any]:
        """The edits. Without `keeps_nulls`, a null is written only over a value."""
        for option, key in table.items():
            if key.write:
                key.write(self)
            elif (key.of or option) in self.options and key.is_for(self.task):
                key.set(self, self.options[key.of or option])
        return {
            key: value for key, value in self.edits.items() if keeps_nulls or value is not None or self.keys.has(key)
        }

    def get(self, key: str) -> Any:
        """Its value after the edits so far."""
        return self.edits.get(key, self.keys.get(key))

    def is_on(self, key: str) -> bool:
        return bool(self.edits.get(key, self.keys.is_on(key)))

    def switch(self, key: str, on: bool) -> None:
        if on != self.keys.is_on(key):
            self.edits[key] = on

    def override(self, key: str, value: object) -> None:
        """A false value is written only over one that the file has."""
        if value or self.keys.has(key):
            self.edits[key] = value


@dataclass(frozen=True)
class Key:
    name: str = ""
    # The trainer's default. A type in its place: the key is read only where it is set. None: a function reads it.
    default: Any = None
    _: KW_ONLY
    of: str = ""  # its option, where that has another row first
    when: Callable[[Keys, Options], object] = lambda keys, options: True  # the trainer ignores it otherwise
    tasks: tuple[str, ...] = ()  # those that have it, if not all
    spelled: Callable[[Keys, Behaviours, str], str] | None = None  # its name in this file, release and task
    values: Mapping[Any, Any] | None = None  # the key's value for each of the option's. Others are not written.
    write: Callable[[Writing], None] | None = None  # in place of writing the value under the name

    def is_for(self, task: str) -> bool:
        return not self.tasks or task in self.tasks

    def name_in(self, keys: Keys, behaviours: Behaviours, task: str) -> str:
        return self.spelled(keys, behaviours, task) if self.spelled else self.name

    def get(self, keys: Keys, name: str, options: Options) -> Any:
        """The option's value, or None where this key does not decide it."""
        if self.default is None or not self.when(keys, options):
            return None
        if isinstance(self.default, type):
            return _READERS[self.default](keys, name) if keys.has(name) else None
        return _READERS[type(self.default)](keys, name, self.default)

    def set(self, writing: Writing, value: object) -> None:
        if self.values is None or value in self.values:
            name = self.name_in(writing.keys, writing.behaviours, writing.task)
            writing.edits[name] = _plain(value) if self.values is None else self.values[value]


@dataclass(frozen=True, kw_only=True)
class Switch(Key):
    """A key that is off by default. Without `values`, it is written only where the file says otherwise."""

    means: Any = True  # the option's value where it is on
    on: Any = True
    off: Any = False
    test: Callable[[Keys, str], object] = Keys.boolean
    spellings: tuple[str, ...] = ()  # where any of several keys turns it on

    def name_in(self, keys: Keys, behaviours: Behaviours, task: str) -> str:
        return next(filter(keys.is_on, self.spellings), self.name)

    def get(self, keys: Keys, name: str, options: Options) -> Any:
        return self.means if self.test(keys, name) and self.when(keys, options) else None

    def set(self, writing: Writing, value: object) -> None:
        turned_on = list(filter(writing.keys.is_on, self.spellings or [self.name]))
        if self.values is not None:
            super().set(writing, value)
        elif value != self.means:
            writing.edits |= dict.fromkeys(turned_on, self.off)
        elif not turned_on:
            writing.edits[self.name] = self.on


Table = Mapping[str, Key]
REENTRANT = {"reentrant": True, "nonreentrant": False}
CHECKPOINTS = {False: False} | dict.fromkeys((True, "offloaded", *REENTRANT), True)


def _plain(value: object) -> object:
    """An empty list is written as null."""
    return (list(value) or None) if isinstance(value, tuple) else value


def same(*values: object) -> dict[Any, Any]:
    return {value: value for value in values}


def with_adapters(keys: Keys, options: Options) -> bool:
    return bool(options["method"] != "full")


def evaluates(keys: Keys, options: Options) -> bool:
    strategy = keys.first("eval_strategy", "evaluation_strategy")
    return keys.choice(strategy, {"no": False, "steps": True, "epoch": True}, "no") or keys.boolean("eval_on_start")


# TrainingArguments', which TRL and LLaMA-Factory take as they are.
ARGUMENT_KEYS = {
    "batch_size": Key("per_device_train_batch_size", 8),
    "grad_accum": Key("gradient_accumulation_steps", 1),
    "eval_batch_size": Key("per_device_eval_batch_size", 8, when=evaluates),
    "optimizer": Key("optim"),
}


def lora_keys(table: Table) -> tuple[str, ...]:
    return tuple(table[each].name for each in ("lora_r", "lora_dropout", "dora", "lora_targets", "modules_to_save"))
