"""The value of each kind of expression, and assignment to each kind of target."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from vramfit.readers.scripts.python import containers, objects, operators
from vramfit.readers.scripts.python.machine import Call, Machine, pushed
from vramfit.readers.scripts.python.operators import joined, updated
from vramfit.readers.scripts.python.standard import (
    entries_in,
    is_builtin,
    is_generator,
    iterated,
    seen_through,
    special,
)
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    SCALARS,
    Class,
    Function,
    Instance,
    Items,
    Name,
    Scope,
    Table,
    Thing,
    Unknown,
    Vague,
    Value,
    any_number_of,
    fork_of,
    guessed,
    is_list,
    is_optional,
    one_of,
    present,
    reached,
    summarized,
    truth,
)

MOST_TURNS = 128  # of a loop over known values; a longer one is read with its variable unknown
MOST_COUNTS = 32  # of a loop over numbers, which is seldom about settings
STARRED = "*"  # the variable that names the library whose names were all imported
_METHODS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.BitOr: "or",
    ast.Mod: "mod",
}


def look_up(py: Machine, name: str) -> Value:
    scope: Scope | None = py.scope.declared.get(name, py.scope)
    while scope:
        if name in scope.fields:
            return scope.fields[name]
        top, scope = scope, scope.outer and scope.outer.declared.get(name, scope.outer)
    if is_builtin(name):
        return py.imported(name)
    if STARRED in top.fields and REST not in top.fields:
        return py.imported(f"{top.get(STARRED).dotted}.{name}")
    # A notebook's cell may have been deleted, or have failed.
    return present(top.fields[REST]) if REST in top.fields else Value(Unknown(origin=f".{name}"))


def bind(py: Machine, name: str, value: Value | None) -> None:
    py.journal.store(py.scope.declared.get(name, py.scope), name, value)


def define_function(py: Machine, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Value:
    signature = node.args
    ordered = [*signature.posonlyargs, *signature.args]
    last = ordered[len(ordered) - len(signature.defaults) :]
    written: list[tuple[ast.arg, ast.expr | None]] = [*zip(last, signature.defaults, strict=True)]
    written += zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    defaults = {each.arg: py.value(default) for each, default in written if default}
    outer = py.scope.outer if py.scope.kind == "class" else py.scope
    assert outer
    return Value(Function(node, py.source, outer, defaults))


def members_in(py: Machine, nodes: Sequence[ast.expr]) -> list[Value]:
    parts = [
        iterated(py, py.value(node.value), py.spot(node))
        if isinstance(node, ast.Starred)
        else [py.value(node)._replace(site=py.spot(node))]
        for node in nodes
    ]
    return joined(*parts)


def _collection(py: Machine, node: ast.List | ast.Tuple | ast.Set) -> Value:
    members = members_in(py, node.elts)
    if isinstance(node, ast.Set):
        return Value(Items(containers.distinct(members), "set"))
    return Value(Items(members, "list" if isinstance(node, ast.List) else "tuple"))


def _dictionary(py: Machine, node: ast.Dict) -> Value:
    entries: dict[Any, Value] = {}
    for key, each in zip(node.keys, node.values, strict=True):
        spot = py.spot(each)
        if key is None:
            given = entries_in(py, py.value(each)._replace(site=spot), spot)
        else:
            given = containers.one_entry(py.value(key), py.value(each)._replace(site=spot), spot)
        entries |= updated(entries, given, spot)
    return Value(Table(entries))


def _call(py: Machine, node: ast.Call) -> Value:
    callee = py.value(node.func)
    is_consumed = len(node.args) > 0 and isinstance(node.args[0], ast.GeneratorExp)
    first = [_comprehension(py, node.args[0])] if is_consumed else []  # type: ignore[arg-type]
    if is_consumed and isinstance(callee.data, Name) and callee.data.dotted in ("next", "any", "all"):
        first = [Value(Items(first[0].data, "iterator"))]
    arguments, keywords = joined(first, members_in(py, node.args[len(first) :])), dict[str, Value]()
    for each in node.keywords:
        spot = py.spot(each.value)
        value = py.value(each.value)._replace(site=spot)
        for key, given in ({each.arg: value} if each.arg else entries_in(py, value, spot)).items():
            # Python refuses a keyword that is given twice, so one that is surely given stands.
            if key == REST and key in keywords:
                keywords[key] = any_number_of([keywords[key], given], spot)
            elif key not in keywords or not is_optional(given):
                keywords[key] = given
    return py.call(callee, Call(arguments, keywords, py.spot(node)))


def _key(py: Machine, node: ast.expr) -> Value | slice:
    return slice(*map(py.value, (node.lower, node.upper, node.step))) if isinstance(node, ast.Slice) else py.value(node)


def _as_value(key: Value | slice, spot: Spot) -> Value:
    """`spot` is that of the slice, or of its subscript."""
    if not isinstance(key, slice):
        return key
    at = spot.at.slice if isinstance(spot.at, ast.Subscript) else spot.at
    return Value(Thing("slice", {"start": key.start, "stop": key.stop, "step": key.step}, spot._replace(at=at)))


def item_of(py: Machine, whole: Value, key: Value | slice, spot: Spot) -> Value:
    whole = seen_through(whole)
    data = whole.data
    if isinstance(data, Items) and isinstance(key, slice):
        sliced = py.library.method(py, whole, "__getitem__", Call([_as_value(key, spot)], {}, spot))
        return sliced or operators.item_of(py, whole, key, spot)
    if isinstance(data, (*SCALARS, list, dict)):
        return operators.item_of(py, whole, key, spot)
    if isinstance(data, Class) and isinstance(key, Value) and data.imported:  # an Enum's member, by name
        return data.fields.get(key.data) or one_of([whole]) if isinstance(key.data, str) else one_of([whole])
    if isinstance(data, Thing):
        if own := special(py, whole, "__getitem__", [_as_value(key, spot)], spot):
            return own
        is_row = isinstance(data, Instance) and data.of.is_record and not data.of.imported
        return operators.item_of(py, Value(Items(iterated(py, whole, spot))), key, spot) if is_row else one_of([whole])
    if isinstance(key, Value) and (rows := reached([whole])) and all(isinstance(each, Table) for each in rows):
        entries = [each.get(operators.key_of(key), NONE) for each in rows]
        if all(isinstance(summarized(each).data, Vague) for each in entries):  # any of a list of rows
            return one_of(entries)
    guess = guessed(whole).data
    known = guess.get(operators.key_of(key)) if isinstance(guess, dict) and isinstance(key, Value) else None
    return one_of([whole], guess=known, origin=getattr(data, "origin", getattr(data, "dotted", "")))


def operate(py: Machine, op: ast.AST, values: list[Value], spot: Spot) -> Value:
    values = list(map(seen_through, values))
    if not any(isinstance(each.data, Thing) for each in values):
        return operators.operate(py, op, values, spot)
    name = _METHODS.get(type(op), "")
    own = special(py, values[0], f"__{name}__", values[1:], spot) or special(
        py, values[-1], f"__r{name}__", values[:1], spot
    )
    if own is None and name != "mod":  # % only formats its right side
        py.escape([each for each in values if isinstance(each.data, Instance)], spot)
    return own or one_of(values)


def _unary(py: Machine, node: ast.UnaryOp) -> Value:
    operand = py.value(node.operand)
    if not isinstance(node.op, ast.Not):
        return operate(py, node.op, [operand], py.spot(node))
    return Value(Unknown(fork=fork_of([operand])) if (holds := truth(operand)) is None else not holds)


def _comparison(py: Machine, node: ast.Compare) -> Value:
    spot = py.spot(node)

    def from_here(left: Value, at: int) -> Value:
        op, right = node.ops[at], seen_through(py.value(node.comparators[at]))
        own = isinstance(op, ast.In | ast.NotIn) and special(py, right, "__contains__", [left], spot)
        if own:
            holds = truth(own)
            result = Value(Unknown() if holds is None else holds == isinstance(op, ast.In))
        else:
            result = operators.compare(py, op, left, right, spot)
        return result if at + 1 == len(node.ops) else _unless(py, result, False, lambda: from_here(right, at + 1), spot)

    return from_here(py.value(node.left), 0)


def _unless(py: Machine, first: Value, decides: bool, rest: Callable[[], Value], spot: Spot) -> Value:
    """`first or rest()`, or with `decides` false, `first and rest()`."""
    if (holds := truth(first)) is not None:
        return first if holds is decides else rest()
    others: list[Value] = []

    def other() -> Value:
        others.append(rest())
        return others[-1]

    result = py.choose(spot, lambda: first, other)
    is_decided = others and truth(others[0]) is decides and isinstance(result.data, Unknown)
    return result._replace(data=replace(result.data, holds=decides)) if is_decided else result


def _boolean(py: Machine, node: ast.BoolOp) -> Value:
    def from_here(at: int) -> Value:
        value = py.value(node.values[at])
        if at + 1 == len(node.values):
            return value
        return _unless(py, value, isinstance(node.op, ast.Or), lambda: from_here(at + 1), py.spot(node.values[at]))

    return from_here(0)


def holds(py: Machine, test: ast.expr) -> bool | None:
    """Whether a condition is met."""
    value = py.value(test)
    if isinstance(value.data, Instance):
        value = (
            special(py, value, "__bool__", [], py.spot(test))
            or special(py, value, "__len__", [], py.spot(test))
            or value
        )
    if (found := truth(value)) is None:
        py.library.tested(py, test)
    return found


def _conditional(py: Machine, node: ast.IfExp) -> Value:
    if (is_met := holds(py, node.test)) is not None:
        return py.value(node.body if is_met else node.orelse)

    def way(is_met: bool) -> Value:
        py.library.assumed(py, node.test, is_met)
        return py.value(node.body if is_met else node.orelse)

    return py.choose(py.spot(node), lambda: way(True), lambda: way(False))


def _text(py: Machine, node: ast.JoinedStr) -> Value:
    text = operators.computed(py, lambda *parts: "".join(parts), list(map(py.value, node.values)), py.spot(node))
    return text._replace(data=replace(text.data, origin="str")) if isinstance(text.data, Unknown) else text


def _formatted(py: Machine, node: ast.FormattedValue) -> Value:
    value, spec = py.value(node.value), py.value(node.format_spec) if node.format_spec else Value("")
    if operators.is_wide(spec.data):
        return Value(Unknown())
    convert: Callable[[Any], Any] = {115: str, 114: repr, 97: ascii}.get(node.conversion, lambda each: each)
    return operators.computed(py, lambda each, how: format(convert(each), how), [value, spec], py.spot(node))


def for_each(py: Machine, iterable: Value, spot: Spot, turn: Callable[[Value], object]) -> None:
    """Takes a turn for each member, as far as they are known, and then any number of turns for the rest."""
    data, members = iterable.data, iterated(py, iterable, spot)
    if isinstance(data, Items) and data.kind == "list":
        members = data  # which may change on the way
    elif isinstance(data, Items) and data.kind == "set" and members[1:]:  # in no known order
        members = [any_number_of(members)]
    at, began = 0, py.steps
    most = MOST_COUNTS if all(type(each.data) is int for each in members) else MOST_TURNS
    while at < len(members) <= most and not is_optional(members[at]) and py.unrolls(began):
        with pushed(py.path, at):
            turn(members[at])
        at += 1

    def any_turn() -> None:
        turn(_any_of(members[min(at, len(members) - 1) :]))
        if isinstance(data, Unknown) and any(map(is_generator, data.reaches)):
            # It goes on between the turns, and sees their changes
            members[-1:] = iterated(py, iterable, spot)

    if at < len(members) or not is_list(members):
        py.repeat(spot, any_turn)


def _any_of(members: Sequence[Value]) -> Value:
    if len(members) != 1:
        return one_of(members, guess=next(iter(members), None))
    row = members[0].data.guess if is_optional(members[0]) else None
    is_row = row and isinstance(row.data, Items) and row.data.kind == "tuple" and reached([row]) == reached(members)
    return row if row and is_row else present(members[0])


def _comprehension(py: Machine, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Value:
    spot, made = py.spot(node), Table() if isinstance(node, ast.DictComp) else Items()

    def add() -> None:
        if isinstance(node, ast.DictComp):
            containers.set_item(py, made, py.value(node.key), py.value(node.value), spot)
        else:
            containers.of_list(py, made, "append", Call([py.value(node.elt)], {}, spot))  # type: ignore[arg-type]

    def tested(conditions: list[ast.expr], then: Callable[[], None]) -> None:
        if not conditions:
            then()
        elif (is_met := holds(py, conditions[0])) is None:
            py.either(py.spot(conditions[0]), lambda: tested(conditions[1:], then), lambda: None)
        elif is_met:
            tested(conditions[1:], then)

    def loop(at: int, iterable: Value) -> None:
        def turn(member: Value) -> None:
            assign(py, node.generators[at].target, member)
            is_last = at + 1 == len(node.generators)
            tested(
                node.generators[at].ifs,
                add if is_last else lambda: loop(at + 1, py.value(node.generators[at + 1].iter)),
            )

        for_each(py, iterable, spot, turn)

    first = py.value(node.generators[0].iter)
    with py.within(Scope("comprehension", outer=py.scope)):
        loop(0, first)
    return Value(Items(containers.distinct(made), "set") if isinstance(node, ast.SetComp) else made, spot)  # type: ignore[arg-type]


def _generator(py: Machine, node: ast.GeneratorExp) -> Value:
    """It runs later, by when its variables may have changed."""
    members = _comprehension(py, node)
    return Value(Items([any_number_of(members.data)], "iterator"))


def _named(py: Machine, node: ast.NamedExpr) -> Value:
    value, scope = py.value(node.value), py.scope
    while scope.kind == "comprehension" and scope.outer:
        scope = scope.outer
    with py.within(scope):
        assign(py, node.target, value)
    return value


def _yield(py: Machine, node: ast.Yield | ast.YieldFrom) -> Value:
    earlier = py.scope.fields.get(objects.YIELDED, NONE)
    py.journal.store(py.scope, objects.YIELDED, one_of([earlier, py.value(node.value)]))
    py.pause()
    return Value(Unknown())


def _constant(py: Machine, node: ast.Constant) -> Value:
    return operators.bounded(node.value, py.spot(node))


EXPRESSIONS: dict[type, Callable[[Machine, Any], Value]] = {
    ast.Constant: _constant,
    ast.Name: lambda py, node: look_up(py, node.id),
    ast.Attribute: lambda py, node: py.attribute(py.value(node.value), node.attr, py.spot(node)),
    ast.Subscript: lambda py, node: item_of(py, py.value(node.value), _key(py, node.slice), py.spot(node)),
    ast.Call: _call,
    **dict.fromkeys((ast.List, ast.Tuple, ast.Set), _collection),
    ast.Dict: _dictionary,
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp), _comprehension),
    ast.GeneratorExp: _generator,
    ast.BinOp: lambda py, node: operate(py, node.op, [py.value(node.left), py.value(node.right)], py.spot(node)),
    ast.UnaryOp: _unary,
    ast.Compare: _comparison,
    ast.BoolOp: _boolean,
    ast.IfExp: _conditional,
    ast.JoinedStr: _text,
    ast.FormattedValue: _formatted,
    ast.Lambda: define_function,
    ast.NamedExpr: _named,
    **dict.fromkeys((ast.Yield, ast.YieldFrom), _yield),
    ast.Await: lambda py, node: one_of([py.value(node.value)]),
    ast.Slice: lambda py, node: _as_value(_key(py, node), py.spot(node)),
}


def assign(py: Machine, target: ast.expr, value: Value | None) -> None:
    """None deletes."""
    if isinstance(target, ast.Name):
        bind(py, target.id, value)
    elif isinstance(target, ast.Tuple | ast.List):
        parts = _unpacked(py, target, value) if value else [None] * len(target.elts)
        for each, part in zip(target.elts, parts, strict=True):
            assign(py, each.value if isinstance(each, ast.Starred) else each, part)
    elif isinstance(target, ast.Attribute | ast.Subscript):
        place_of(py, target)[1](value)


def _unpacked(py: Machine, target: ast.Tuple | ast.List, value: Value) -> Iterable[Value | None]:
    members, count = iterated(py, value, py.spot(target)), len(target.elts)
    star = next((at for at, each in enumerate(target.elts) if isinstance(each, ast.Starred)), None)
    if is_list(members) and star is None and len(members) == count:
        return members
    if is_list(members) and star is not None and len(members) >= count - 1:
        end = len(members) - (count - star - 1)
        return [*members[:star], Value(Items(members[star:end])), *members[end:]]
    py.may_raise()
    guess, known = guessed(value).data, len(members) - 1 if not is_list(members) else 0
    guesses = guess if is_list(guess) and len(guess) == count else [None] * count
    origin = getattr(members[-1].data, "origin", "") if members else ""
    return [
        members[at]
        if at < min(known, count if star is None else star)
        else one_of(members, value.spot, guess=each, origin=origin)
        for at, each in enumerate(guesses)
    ]


def place_of(py: Machine, target: ast.expr) -> tuple[Callable[[], Value], Callable[[Value | None], None]]:
    """How to read and write a target. What leads to it is evaluated once."""
    if not isinstance(target, ast.Attribute | ast.Subscript):
        return lambda: py.value(target), lambda value: assign(py, target, value)
    owner, spot = py.value(target.value), py.spot(target)
    if isinstance(target, ast.Attribute):
        name = target.attr
        return lambda: py.attribute(owner, name, spot), lambda value: _set_attribute(py, owner, name, value, spot)
    key = _key(py, target.slice)
    return lambda: item_of(py, owner, key, spot), lambda value: set_item(py, owner, key, value, spot)


def _set_attribute(py: Machine, owner: Value, name: str, value: Value | None, spot: Spot) -> None:
    data, value = owner.data, value and value._replace(site=None)
    if isinstance(data, Thing):
        objects.assign_attribute(py, data, name, value, spot)
    elif isinstance(data, Name):
        py.journal.store(py.patches, f"{data.dotted}.{name}", value)
        py.library.patched(py, f"{data.dotted}.{name}", value or NONE, spot)
    elif not isinstance(data, Function):
        _store_in_unknown(py, owner, value, spot)


def set_item(py: Machine, whole: Value, key: Value | slice, value: Value | None, spot: Spot) -> None:
    if isinstance(whole.data, Table | Items):
        containers.set_item(py, whole.data, key, value, spot)
    elif not special(
        py, whole, "__setitem__" if value else "__delitem__", [_as_value(key, spot), *filter(None, [value])], spot
    ):
        _store_in_unknown(py, whole, value, spot)


def _store_in_unknown(py: Machine, owner: Value, value: Value | None, spot: Spot) -> None:
    py.may_raise()
    py.escape([owner], spot)
    py.lend([value or NONE])
