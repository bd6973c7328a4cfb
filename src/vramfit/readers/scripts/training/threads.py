"""The thread by which a script streams the trained model's text."""

from vramfit.readers.scripts.python.machine import Call, Library, Machine
from vramfit.readers.scripts.training.script import Trained
from vramfit.readers.scripts.values import NONE, REST, Method, Unknown, Value


class Threads(Library):
    """Any other thread stays unknown code, as does one that could still be running when training starts."""

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        if dotted != "threading.Thread" or not any(isinstance(each, Trained) for each in py.events):
            return None
        named = call.named("group", "target", "name", "args", "kwargs")
        target, keywords = named.get("target", NONE), named.get("kwargs", NONE).data
        generates = isinstance(target.data, Method) and target.data.name == "generate"
        if not generates or not isinstance(keywords, dict) or {"args", REST} & named.keys():
            return None
        py.call(target, Call([], dict(keywords), target.spot or call.spot))
        return Value(Unknown(origin=dotted))
