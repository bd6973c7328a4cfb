"""A vLLM server that a trainer's library starts, which takes most of the card until it is stopped."""

from dataclasses import dataclass

from vramfit.readers.scripts.python.machine import Call, Foreign, Library, Machine
from vramfit.readers.scripts.training.script import DOUBT, Script
from vramfit.readers.scripts.values import UNKNOWN, Value
from vramfit.trainers.python.keywords import extensions


@dataclass(eq=False, repr=False, kw_only=True)
class Server(Foreign):
    script: Script

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name in ("cleanup", "__exit__"):
            py.journal.store(self.script, DOUBT + self.kind, None)
        return Value(self) if name == "__enter__" else UNKNOWN


class Servers(Library):
    def __init__(self, script: Script) -> None:
        self._script = script

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        name = dotted.removesuffix(".from_pretrained").rpartition(".")[2]
        if not any(name in each.servers for each in extensions()):
            return None
        self._script.doubt(py, name, call.spot, "keeps a vLLM server on the card until its cleanup() is called")
        return Value(Server(kind=name, script=self._script))
