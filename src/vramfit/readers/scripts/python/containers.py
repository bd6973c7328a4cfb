"""The methods of texts, paths, lists, sets and dicts, and changes to their members."""

import re
from pathlib import PurePath

from vramfit.readers.scripts.python import operators
from vramfit.readers.scripts.python.journal import merged
from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.python.operators import NO_KEY, computed, entry_of, joined, key_of, members_of, updated
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    SCALARS,
    Items,
    Table,
    Unknown,
    Value,
    any_number_of,
    is_dict,
    is_list,
    is_optional,
    one_of,
    plain_or,
    present,
    wrapped,
)

_OF_TEXTS = re.compile(
    r"lower|upper|title|capitalize|casefold|[lr]?strip|r?split|splitlines|r?partition|(starts|ends)with|join|replace"
    r"|remove(pre|suf)fix|r?find|r?index|count|is[a-z]+|format"
)
_OF_PATHS = ("joinpath", "with_name", "with_suffix", "with_stem", "as_posix", "is_absolute", "relative_to")
_OF_SETS = ("union", "intersection", "difference", "issubset", "issuperset", "isdisjoint")
_MOST_CHARACTERS = 10**6


def of_scalar(py: Machine, owner: Value, name: str, call: Call) -> Value:
    data = owner.data
    if isinstance(data, PurePath) and name not in _OF_PATHS:
        return py.library.method(py, owner, name, call) or Value(Unknown(origin=f"pathlib.Path.{name}"))
    if isinstance(data, str):
        size = len(data) * len(str([plain_or(each) for each in call.values]))
        if not _OF_TEXTS.fullmatch(name) or size > _MOST_CHARACTERS or (name == "format" and _is_odd_format(data)):
            return Value(Unknown(origin="str"))
    elif not isinstance(data, PurePath):
        return Value(Unknown())
    return computed(py, getattr(data, name), call.arguments, call.spot, call.keywords)


def _is_odd_format(text: str) -> bool:
    """One that could be very long, or that reads its arguments' attributes."""
    return operators.is_wide(text) or bool(re.search(r"\{[^}:]*[.\[]", text))


def as_entries(value: Value, members: list[Value] | None, spot: Spot) -> dict[object, Value]:
    """What dict() makes of a mapping, or of a list of pairs."""
    if isinstance(value.data, dict):
        return dict(value.data)
    if members is None or not all(is_list(each.data) and len(each.data) == 2 for each in members):
        return {REST: any_number_of([value], spot)._replace(site=value.site)}
    entries: dict[object, Value] = {}
    for each in members:
        entries |= updated(entries, one_entry(each.data[0], each.data[1], spot), spot)
    return entries


def one_entry(key: Value, value: Value, spot: Spot) -> dict[object, Value]:
    known = key_of(key)
    return {REST: any_number_of([key, value], spot)._replace(site=spot)} if known is NO_KEY else {known: value}


def update(py: Machine, table: Table, entries: dict[object, Value], spot: Spot) -> None:
    py.spend(len(table) // 8 if REST in entries else 0, spot.at)
    for key, value in updated(table, entries, spot).items():
        py.journal.store(table, key, value)


def _remove(py: Machine, table: Table, key: Value, spot: Spot) -> None:
    if (known := key_of(key)) is not NO_KEY:
        py.journal.store(table, known, None)
        return
    for name, value in list(table.items()):
        py.journal.store(table, name, merged(value, None, spot))


def set_item(py: Machine, whole: Table | Items, key: Value | slice, value: Value | None, spot: Spot) -> None:
    """None deletes."""
    if isinstance(whole, Table) and isinstance(key, Value):
        return update(py, whole, one_entry(key, value, spot), spot) if value else _remove(py, whole, key, spot)
    if isinstance(whole, Items):
        members, index = list(whole), key.data if isinstance(key, Value) else None
        if is_list(whole) and isinstance(index, int) and -len(whole) <= index < len(whole):
            members[index : index + 1 or None] = [value] if value else []
        else:
            py.may_raise()
            members = [any_number_of([*members, value or NONE], spot)]
        py.journal.fill(whole, members)
    return None


def of_dict(py: Machine, table: Table, name: str, call: Call) -> Value:
    spot, (first, default, *_) = call.spot, [*call.arguments, NONE, NONE]
    if name in ("get", "pop", "setdefault") and call.arguments and is_list(call.arguments):
        found = entry_of(table, first)
        if name == "pop" and not call.arguments[1:]:
            result = present(found) if found else py.fail_or_unknown("KeyError")
        else:
            result = merged(present(found), default, spot) if found and is_optional(found) else found or default
        if name == "pop":
            _remove(py, table, first, spot)
        elif name == "setdefault":
            update(py, table, one_entry(first, result, spot), spot)
        return result
    if name == "update":
        first = (first.data.method(py, "__entries__", call) if isinstance(first.data, Foreign) else None) or first
        given = as_entries(first, members_of(first), spot) if call.arguments else {}
        update(py, table, given | updated(given, call.keywords, spot), spot)
        return NONE
    if name == "copy":
        return Value(Table(table))
    if name in ("keys", "values", "items"):
        pairs = [Value(Items([wrapped(key), each], "tuple")) for key, each in table.items()]
        views = {"keys": members_of(Value(table)) or [], "values": list(table.values()), "items": pairs}
        return Value(Items(views[name] if is_dict(table) else [any_number_of(views[name])]))
    if name == "clear":
        for key in list(table):
            py.journal.store(table, key, None)
        return NONE
    py.escape([Value(table), *call.values], spot)
    return one_of([Value(table), *call.values])


def distinct(members: list[Value]) -> list[Value]:
    """The members of a set."""
    by_key = {key_of(each): each for each in reversed(members)}
    return [any_number_of(members)] if NO_KEY in by_key else sorted(by_key.values(), key=lambda each: repr(each.data))


def of_list(py: Machine, items: Items, name: str, call: Call) -> Value:
    given, first, spot = call.arguments, call.first(""), call.spot
    if name == "copy":
        return Value(Items(items, items.kind))
    if name in ("index", "count") or (name in _OF_SETS and items.kind == "set"):
        return computed(py, lambda whole, *more: getattr(whole, name)(*more), [Value(items), *given], spot)
    if name in ("append", "add", "extend", "update") and len(given) == 1:
        py.library.method(py, Value(items), name, call)
        added = [first] if name in ("append", "add") else members_of(first)
        if added is None and isinstance(first.data, Foreign):
            added = members_of(first.data.method(py, "__members__", call._replace(arguments=[])) or NONE)
        members = joined(items, [any_number_of([first], spot)] if added is None else added)
        py.spend(len(members) // 32, spot.at)
        py.journal.fill(items, distinct(members) if items.kind == "set" else members)
        return NONE
    if name == "clear":
        py.journal.fill(items, [])
        return NONE
    members = list(items)
    if is_list(items) and not call.keywords and _is_plain(name, items, given):
        try:
            result = _applied(members, name, given)
        except (LookupError, TypeError, ValueError) as error:
            return py.fail_or_unknown(type(error).__name__)
        py.journal.fill(items, members)
        return result
    for key in filter(None, [call.keywords.get("key")]):
        py.call_back(key, spot, one_of(members))
    py.journal.fill(items, [any_number_of([*members, *given], spot)])
    return one_of(members)


def _is_plain(name: str, items: Items, given: list[Value]) -> bool:
    """Whether Python's own method can be applied to the members."""
    if name in ("remove", "discard", "sort"):
        return all(isinstance(each.data, SCALARS) for each in (*items, *given))
    return items.kind == "list" and name in ("insert", "pop", "reverse") and all(type(e.data) is int for e in given[:1])


def _applied(members: list[Value], name: str, given: list[Value]) -> Value:
    if name == "sort":
        members.sort(key=lambda each: each.data)
    elif name in ("remove", "discard"):
        scalars = [each.data for each in members]
        if name == "remove" or given[0].data in scalars:
            del members[scalars.index(given[0].data)]
    else:
        return getattr(members, name)(*(each.data for each in given[:1]), *given[1:]) or NONE
    return NONE
