"""The script's own functions and classes: calling them, and the attributes of their instances."""

import ast
from contextlib import suppress
from dataclasses import dataclass

from vramfit.readers.scripts.python.journal import Dead, Join, merged
from vramfit.readers.scripts.python.machine import Call, Exit, Foreign, Machine, pushed
from vramfit.readers.scripts.python.operators import is_equal, updated
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import (
    BASE,
    ENTRIES,
    NONE,
    REST,
    Class,
    Function,
    Instance,
    Items,
    Name,
    Partial,
    Scope,
    Table,
    Thing,
    Unknown,
    Value,
    any_number_of,
    is_list,
    is_optional,
    one_of,
    present,
)

RETURNED, YIELDED = "return", "yield"  # variables that no script can name
OWNER = "__class__"
# Bases that add nothing that a setting could come from.
_EMPTY_BASES = ("object", "ABC", "Generic", "Protocol", "Exception", "RuntimeError", "ValueError")
_RECORDS = ("typing.NamedTuple", "pydantic.BaseModel")
_SERIALIZERS = ("dataclasses_json", "mashumaro", "dataclass_wizard")  # their bases add methods, and no fields
_HOOKS = ("__new__", "__setattr__", "__getattribute__", "__init_subclass__")


@dataclass(eq=False, repr=False)
class Field(Thing):
    """What dataclasses.field returns. Its fields are that call's keywords."""


@dataclass(eq=False, repr=False, kw_only=True)
class Super(Thing):
    """What super() returns."""

    after: Class
    of: Value


def bound_parameters(function: Function, call: Call) -> dict[str, Value]:
    signature, spot = function.node.args, call.spot
    ordered = [each.arg for each in (*signature.posonlyargs, *signature.args)]
    by_name = [each.arg for each in (*signature.args, *signature.kwonlyargs)]
    known = call.arguments if is_list(call.arguments) else call.arguments[:-1]
    bound = dict(zip(ordered, known, strict=False))
    for name in (*ordered[len(bound) :], *(each.arg for each in signature.kwonlyargs)):
        given = call.keywords.get(name) if name in by_name else None
        if given and not is_optional(given):
            bound[name] = given
            continue
        could_be = [given or call.keywords.get(REST), *(call.arguments[len(known) :] if name in ordered else ())]
        value = function.defaults.get(name)
        for each in filter(None, could_be):
            value = merged(value, present(each), spot) if value else present(each)
        bound[name] = value or Value(Unknown(), spot)
    if signature.vararg:
        extra = call.arguments[len(ordered) :] or call.arguments[len(known) :]
        bound[signature.vararg.arg] = Value(Items(extra, "tuple"))
    if signature.kwarg:
        bound[signature.kwarg.arg] = Value(Table({k: v for k, v in call.keywords.items() if k not in by_name}))
    return bound


def run_function(py: Machine, function: Function, call: Call) -> Value:
    scope, node = Scope(fields=bound_parameters(function, call), outer=function.scope), function.node

    def body() -> None:
        if isinstance(node, ast.Lambda):
            py.journal.store(scope, RETURNED, py.value(node.body))
        else:
            py.block(node.body)
            py.journal.store(scope, RETURNED, NONE)

    with py.within(scope, function.source), pushed(py.calls, (function, scope)), pushed(py.path, call.spot):
        py.until("return", call.spot, body)
    return scope.fields.get(YIELDED) or scope.fields[RETURNED]


def define_class(py: Machine, node: ast.ClassDef) -> Value:
    bases, spot = [py.value(each) for each in node.bases], py.spot(node)
    made = Class(node.name, call=spot)
    own = [each.data for each in bases if isinstance(each.data, Class)]
    try:
        made.metaclass = type("Shadow", tuple(each.metaclass for each in own), {"of": made})
    except TypeError:
        return py.fail_or_unknown("TypeError")
    made.ancestors = [vars(each)["of"] for each in made.metaclass.__mro__[:-1]]
    imported = [_base_name(each) for each in bases if not isinstance(each.data, Class)]
    imported += [Name("a metaclass") for each in node.keywords if "ABCMeta" not in ast.dump(each.value)]
    made.imported = [each for each in imported if each.last not in _EMPTY_BASES]
    made.imported += [name for each in own for name in each.imported]
    body = Scope("class", outer=Scope(fields={OWNER: Value(made)}, outer=py.scope))
    with py.within(body):
        py.block(node.body)
    made.fields = body.fields
    made.annotations = {
        each.target.id: each.annotation
        for each in node.body
        if isinstance(each, ast.AnnAssign) and isinstance(each.target, ast.Name)
        if "ClassVar" not in ast.dump(each.annotation)
    }
    made.is_record = any(each.dotted in _RECORDS for each in made.imported)
    made.imported = [each for each in made.imported if each.dotted not in _RECORDS or each.last == "BaseModel"]
    if _is_enum(made):
        for name, member in list(made.fields.items()):
            if not (name.startswith("_") or isinstance(member.data, Function)):
                fields = {"name": Value(name), "value": member, "_value_": member}
                made.fields[name] = Value(Instance(made.kind, fields, of=made))
    hooks = [each.fields.get("__init_subclass__") for each in made.ancestors[1:]]
    makers = [py.value(each.value).data for each in node.keywords if isinstance(each.value, ast.Name)]
    makers = [kind for each in makers if isinstance(each, Class) for kind in each.ancestors]
    made.makers = [*makers, *(kind for each in own for kind in each.makers)]
    hooks += [each.fields.get(name) for each in made.makers for name in ("__new__", "__init__")]
    if called := [Value(Partial(each, (Value(made),))) for each in hooks if each]:
        py.escape(called, spot)
    return Value(made)


def _base_name(base: Value) -> Name:
    if isinstance(base.data, Name):
        return base.data
    origin = base.data.origin if isinstance(base.data, Unknown) else ""
    return Name(origin if origin.rpartition(".")[2] in _EMPTY_BASES else "an unknown class")


def _is_enum(kind: Class) -> bool:
    return any(each.dotted.startswith("enum.") for each in kind.imported)


def inherits_fields(kind: Class) -> bool:
    """Whether a library's class could add to a dataclass's fields."""
    return any(each.dotted.partition(".")[0] not in _SERIALIZERS for each in kind.imported)


def member_of(ancestors: list[Class], name: str) -> Value | None:
    return next((each.fields[name] for each in ancestors if name in each.fields), None)


def record_fields(kind: Class) -> dict[str, Value | None]:
    """Each field of a dataclass, in order, with its default or its Field."""
    records = [each for each in kind.ancestors[::-1] if each.is_record]
    return {name: member_of(each.ancestors, name) for each in records for name in each.annotations}


def default_of(py: Machine, declared: Value | None, spot: Spot) -> Value | None:
    if not (declared and isinstance(declared.data, Field)):
        return declared
    factory = declared.data.fields.get("default_factory")
    return py.call(factory, Call([], {}, spot)) if factory else declared.data.fields.get("default")


def construct(py: Machine, kind: Class, call: Call) -> Value:
    if _is_enum(kind):
        members = [each for each in kind.fields.values() if isinstance(each.data, Instance)]
        hits = (each for each in members if is_equal(each.data.fields["value"], call.first("value")))
        return next(hits, None) or one_of([*members, *call.values])
    made = Instance(kind.kind, call=call.spot, of=kind)
    initialize(py, made, kind.ancestors, call)
    is_dict = ENTRIES in getattr(library_part(made), "fields", ())  # which calls its own __setattr__
    if any(member_of(kind.ancestors, name) for name in _HOOKS if not (is_dict and name == "__setattr__")):
        py.escape([Value(made), *call.values], call.spot)
        return one_of([Value(made)], guess=Value(made))
    return Value(made)


def initialize(py: Machine, made: Instance, ancestors: list[Class], call: Call) -> None:
    """With the first __init__ among these classes, or else that of the library's class."""
    kind = next((each for each in ancestors if "__init__" in each.fields or each.is_record), None)
    if kind is None:
        _initialize_base(py, made, call)
        if BASE in made.fields and (after := member_of(made.of.ancestors, "__post_init__")):  # a library's dataclass
            py.call(after, Call([Value(made)], {}, call.spot))
    elif "__init__" in kind.fields:
        py.call(kind.fields["__init__"], call._replace(arguments=[Value(made), *call.arguments]))
    else:
        _initialize_record(py, made, kind, call)


def _initialize_record(py: Machine, made: Instance, kind: Class, call: Call) -> None:
    declared, spot = record_fields(kind), call.spot
    defaults = {name: value for name, each in declared.items() if (value := default_of(py, each, spot))}
    is_pydantic = [each.dotted for each in kind.imported] == [_RECORDS[1]]
    if inherits_fields(kind) and not is_pydantic:  # the library's fields come first, and it takes the arguments
        given = defaults | updated(defaults, call.keywords, spot)
        _initialize_base(py, made, call._replace(keywords=given))
    else:
        taken = [name for name, each in declared.items() if not (each and _skips_init(each.data))]
        given = {name: each for name, each in call.named(*taken).items() if name in taken or name == REST}
        values = defaults | updated(defaults, given, spot)
        for name in declared:
            if value := values.get(name) or values.get(REST):
                py.journal.store(made, name, present(value))
    if is_pydantic and _converts(made, kind):
        py.escape([Value(made)], spot)
    if after := member_of(made.of.ancestors, "__post_init__"):
        py.call(after, Call([Value(made)], {}, spot))


def _skips_init(declared: object) -> bool:
    return isinstance(declared, Field) and declared.get("init", True) is False


def _converts(made: Instance, kind: Class) -> bool:
    """Whether pydantic would change a value: it has validators, or a value is not of its field's plain type."""
    members = [each for ancestor in kind.ancestors for name, each in ancestor.fields.items() if name not in made.fields]
    if any(isinstance(each.data, Unknown) and each.data.reaches for each in members):
        return True
    types = {name: ast.unparse(each) for ancestor in kind.ancestors for name, each in ancestor.annotations.items()}
    return any(
        isinstance(each.data, str | dict)
        and type(each.data).__name__.replace("Table", "dict") not in types[name].lower()
        for name, each in made.fields.items()
    )


def _initialize_base(py: Machine, made: Instance, call: Call) -> None:
    if not made.of.imported:
        return
    base = py.call(Value(made.of.imported[0]), call._replace(subclass=made))
    if isinstance(base.data, Foreign):
        for name, value in made.fields.items():  # set before super().__init__
            if name not in base.data.fields:
                base.data.assign(py, name, value, call.spot)
        for name in list(made.fields):
            py.journal.store(made, name, None)
        py.journal.store(made, BASE, base)
    elif not py.library.is_harmless(made.of.imported[0].dotted):
        py.escape([Value(made)], call.spot)


def library_part(data: object) -> object:
    """The library's object that an instance of the script's subclass stands for. Anything else is itself."""
    base = data.get(BASE) if isinstance(data, Instance) else None
    return base if isinstance(base, Thing) else data


def _bound(py: Machine, member: Value, owner: Value, spot: Spot) -> Value:
    """A class's member, as it is got from the class or from an instance."""
    data, is_instance = member.data, isinstance(owner.data, Instance)
    if isinstance(data, Field):
        return data.fields.get("default") or Value(Unknown())
    if isinstance(data, Unknown) and any(isinstance(each, Function) for each in data.reaches):  # a decorated method
        return one_of([member, owner])
    if not isinstance(data, Function) or data.binding == "staticmethod":
        return member
    if data.binding == "classmethod":
        return Value(Partial(member, (Value(owner.data.of) if is_instance else owner,)))
    if data.binding == "property" and is_instance:
        return py.call(member, Call([owner], {}, spot))
    return Value(Partial(member, (owner,))) if is_instance else member


def _or_inherited(own: Value | None, inherited: Value | None, spot: Spot) -> Value | None:
    return merged(present(own), inherited, spot) if own and inherited and is_optional(own) else own or inherited


def attribute_of(py: Machine, owner: Value, name: str, spot: Spot) -> Value | None:
    """Of a Thing. It is optional where it may be absent, and None where it surely is."""
    thing: Thing = owner.data
    if isinstance(thing, Super):
        return _inherited(py, thing, name, spot)
    if name == "__dict__" and ENTRIES not in thing.fields:
        return Value(Attributes.of(thing))
    if isinstance(thing, Foreign):
        return thing.attribute(py, name, spot)
    if isinstance(thing, Class):
        member = Value(thing.kind) if name == "__name__" else member_of(thing.ancestors, name)
        if member:
            return _bound(py, member, owner, spot)
        return member_of(thing.ancestors, REST) or (any_number_of([owner]) if thing.imported else None)
    if not isinstance(thing, Instance):
        return thing.fields.get(name) or thing.fields.get(REST)
    return Value(thing.of) if name == OWNER else _of_instance(py, owner, name, spot)


def attribute_unless_raised(py: Machine, owner: Value, name: str, spot: Spot) -> Value | None:
    """As hasattr finds it: it is absent where the script's own __getattr__ or property raises."""
    result = Table()
    failed = Exit("raise", done := Join(py.journal, spot), ignores_chance=True)
    with pushed(py.journal.forks, None), pushed(py.exits, failed), suppress(Dead):
        py.journal.store(result, name, attribute_of(py, owner, name, spot))
        done.arrive()
    done.settle()
    for error in failed.raised:  # one of another kind goes on to the script's handler
        py.may_raise(error)
    return result.get(name)


def _of_instance(py: Machine, owner: Value, name: str, spot: Spot) -> Value | None:
    made, base = owner.data, library_part(owner.data)
    assert isinstance(base, Thing)
    member = member_of(made.of.ancestors, name)
    is_method = bool(member and isinstance(member.data, Function))
    own = base.fields.get(name) or (None if is_method else made.fields.get(REST))
    if own and not is_optional(own) and not (member and is_method and member.data.binding == "property"):
        return own
    if member:
        return _or_inherited(own, _bound(py, member, owner, spot), spot)
    if isinstance(base, Foreign):
        return _or_inherited(own, base.attribute(py, name, spot), spot)
    if own is None and (fallback := member_of(made.of.ancestors, "__getattr__")):
        return py.call(fallback, Call([owner, Value(name)], {}, spot))
    if name in ("model_dump", "dict", "_asdict") and made.of.is_record:
        return Value(Partial(Value(Name("dataclasses.asdict")), (owner,)))
    return own or member_of(made.of.ancestors, REST) or (any_number_of([owner]) if made.of.imported else None)


def _inherited(py: Machine, parent: Super, name: str, spot: Spot) -> Value | None:
    owner = parent.of.data
    ancestors = (owner.of if isinstance(owner, Instance) else owner).ancestors
    later = ancestors[ancestors.index(parent.after) + 1 :]
    if name == "__init__":
        return Value(Partial(Value(Name("super.__init__")), (Value(parent),)))
    if member := member_of(later, name):
        return _bound(py, member, parent.of, spot)
    base = library_part(owner)
    return base.attribute(py, name, spot) if isinstance(base, Foreign) else one_of([parent.of])


def initialize_parent(py: Machine, call: Call) -> Value:
    parent = call.arguments[0].data
    ancestors = parent.of.data.of.ancestors
    initialize(
        py, parent.of.data, ancestors[ancestors.index(parent.after) + 1 :], call._replace(arguments=call.arguments[1:])
    )
    return NONE


def assign_attribute(py: Machine, thing: Thing, name: str, value: Value | None, spot: Spot) -> None:
    member = member_of(thing.of.ancestors, name) if isinstance(thing, Instance) else None
    if member and isinstance(member.data, Function) and member.data.setter and value:
        py.call(Value(member.data.setter), Call([Value(thing), value], {}, spot))
    elif name in ("__dict__", OWNER) and not (value and value.data is thing and BASE in thing.fields):
        py.escape([Value(thing), value or NONE], spot)
    elif isinstance(base := library_part(thing), Foreign):
        base.assign(py, name, value, spot)
    else:
        py.journal.store(thing, name, value)


@dataclass(eq=False, repr=False)
class Attributes(Foreign):
    """What vars() returns: a dict through which the object itself is changed."""

    @classmethod
    def of(cls, thing: Thing) -> "Attributes":
        return cls("dict", {"owner": Value(thing)})

    def entries(self) -> Table:
        base = library_part(self.get("owner"))
        assert isinstance(base, Thing)
        unlisted = {REST: Value(Unknown(is_optional=True))} if isinstance(base, Foreign) else {}
        return Table(unlisted | base.fields)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        table, owner = self.entries(), self.get("owner")
        before = dict(table)
        result = py.call(py.attribute(Value(table), name, call.spot), call)
        for key in before | table:
            if (value := table.get(key)) is not before.get(key):
                assign_attribute(py, owner, key, value, call.spot)
        return result
