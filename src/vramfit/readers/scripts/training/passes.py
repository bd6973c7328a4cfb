"""Forward passes that a script makes itself, and what it computes from their outputs."""

import re
from dataclasses import dataclass
from typing import Any

from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.training.lengths import Length, Tokens, batch_of, length_of, longest, unbounded
from vramfit.readers.scripts.training.script import Evaluated, Script, Tracked, within
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    UNKNOWN,
    Function,
    Items,
    Method,
    Name,
    Unknown,
    Vague,
    Value,
    any_number_of,
    truth,
)

LOGITS = "torch.Tensor.logits"  # the origin of those that have no graph
_DETACHING = re.compile(r"item|tolist|numpy|detach|argmax|argmin|size|dim|numel|isnan|isinf|isfinite|any|all|__len__")
_FACTS = ("shape", "dtype", "device", "requires_grad", "data")
# With these, a loss from the logits keeps no more than the model's own does.
_AS_THE_MODEL = re.compile(
    r"cross_entropy|CrossEntropyLoss|view|reshape|flatten|contiguous|transpose|permute|float|to|mean|sum|squeeze"
    r"|__getitem__|scale"
)


@dataclass(eq=False, repr=False)
class Context(Foreign):
    """torch.no_grad, or autocast with its `dtype`."""

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name != "__call__":
            return NONE
        if isinstance(function := call.first("").data, Function):
            self.get("script").contexts.setdefault(function.node, []).append(Value(self))
        return call.first("")


def open_contexts(py: Machine, script: Script, kind: str) -> list[Context]:
    decorating = [each for function, _ in py.calls for each in script.contexts.get(function.node, ())]
    return [each for each in within([*decorating, *py.contexts], Context) if each.kind == kind]


@dataclass(frozen=True, eq=False)
class Pass:
    """With a graph."""

    model: Tracked
    spot: Spot
    batch: Value
    length: Length
    autocast: Value | None


def rows_in(script: Script, found: list[Tokens], spot: Spot) -> Value:
    """Of a model's input: a loader's batch, or else the texts that were last made into a tensor."""
    return batch_of(found) or (script.fields.get("texts", Value(1, spot)) if found else Value(Unknown(), spot))


def forward(py: Machine, script: Script, model: Tracked, call: Call) -> Value:
    named, spot = call.named("input_ids"), call.spot
    ids = named.get("input_ids") or named.get(REST) or UNKNOWN
    found = within([ids], Tokens)
    length = longest(length_of(Value(each), spot) for each in found) if found else unbounded(spot)
    batch = rows_in(script, found, spot)
    for key in ("output_hidden_states", "output_attentions"):
        if truth(named.get(key, NONE)) is not False:
            model.doubt(py, key, spot, "keeps more of each layer")
    if any(each.get("is_sure") for each in open_contexts(py, script, "no_grad")):
        py.events.append(Evaluated(model, spot, batch, Value(length)))
        return Value(Unknown(origin="torch.Tensor"))
    autocast = next((each.fields["dtype"] for each in open_contexts(py, script, "autocast")[::-1]), None)
    py.events.append(made := Pass(model, spot, batch, length, autocast))
    return Value(Output(passes=frozenset([made])))


@dataclass(eq=False, repr=False, kw_only=True)
class Output(Vague, Foreign):
    """A tensor that keeps the graphs of these passes, or a model's whole output."""

    kind: str = "tensor"
    passes: frozenset[Pass]
    is_loss: bool = False  # a number, from which nothing large is computed
    own: Spot | None = None  # the first operation on the logits that the model's own loss does not have

    def standing_for(self, objects: frozenset[Any]) -> "Output | None":
        if not all(isinstance(each, Output) for each in objects):
            return None
        return max(objects, key=lambda each: (len(each.passes), bool(each.own), each.born))  # type: ignore[no-any-return]

    def forget(self, py: Machine, cause: Value) -> bool:
        assert cause.spot
        for each in self.passes if not self.is_loss else ():
            each.model.doubt(py, Call([], {}, cause.spot).name, cause.spot, "is given the model's output")
        return True

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        if name in ("loss", "logits"):
            return Value(Output(passes=self.passes, is_loss=name == "loss", own=self.own))
        return UNKNOWN if name in _FACTS else Value(Method(Value(self), name))

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "backward":
            return py.call(Value(Name("torch.autograd.backward")), call._replace(arguments=[Value(self)]))
        if name == "__iter__":
            return Value(Items([any_number_of([Value(self)])], "iterator"))
        if name in ("__getitem__", "get") and call.first("").data in ("loss", 0):
            return self.attribute(py, "loss", call.spot)
        return computed_from([self, *within(call.values, Output)], name, call.spot)


def computed_from(outputs: list[Output], name: str, spot: Spot) -> Value:
    if _DETACHING.fullmatch(name):
        is_whole = name == "detach" and not any(each.is_loss or each.own for each in outputs)
        return Value(Unknown(origin=LOGITS if is_whole else "torch.Tensor"))
    are_losses = all(each.is_loss for each in outputs)
    own = next(
        (each.own for each in outputs if each.own), None if are_losses or _AS_THE_MODEL.fullmatch(name) else spot
    )
    passes = frozenset(made for each in outputs for made in each.passes)
    return Value(Output(passes=passes, is_loss=are_losses or "entropy" in name.lower(), own=own))
