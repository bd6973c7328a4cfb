"""What each kind of statement does."""

import ast
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from vramfit.readers.scripts.python import containers, objects
from vramfit.readers.scripts.python.expressions import (
    MOST_COUNTS,
    assign,
    bind,
    define_function,
    for_each,
    holds,
    operate,
    place_of,
)
from vramfit.readers.scripts.python.journal import Dead, Join
from vramfit.readers.scripts.python.machine import Call, Exit, Machine, pushed
from vramfit.readers.scripts.python.operators import is_equal
from vramfit.readers.scripts.python.standard import exception_matches, special
from vramfit.readers.scripts.values import NONE, Instance, Items, Scope, Table, Unknown, Value, one_of, reached


def _branch(py: Machine, node: ast.If, is_met: bool) -> None:
    py.library.assumed(py, node.test, is_met)
    py.block(node.body if is_met else node.orelse)


def _if(py: Machine, node: ast.If) -> None:
    if (is_met := holds(py, node.test)) is None:
        py.either(py.spot(node), partial(_branch, py, node, True), partial(_branch, py, node, False))
    else:
        py.block(node.body if is_met else node.orelse)


def _matches(py: Machine, pattern: ast.pattern, subject: Value) -> bool | None:
    if isinstance(pattern, ast.MatchValue):
        return is_equal(subject, py.value(pattern.value))
    if isinstance(pattern, ast.MatchOr) and all(isinstance(each, ast.MatchValue) for each in pattern.patterns):
        answers = {_matches(py, each, subject) for each in pattern.patterns}
        return True if True in answers else None if None in answers else False
    is_whole = isinstance(pattern, ast.MatchAs) and pattern.pattern is None
    for each in ast.walk(pattern):
        if name := getattr(each, "name", None) or getattr(each, "rest", None):
            old = py.scope.fields.get(name, NONE)
            bind(py, name, subject if is_whole else one_of([subject, old]))
    return True if is_whole else None


def _guard_holds(py: Machine, guard: ast.expr, matches: bool | None) -> bool | None:
    if matches:
        return holds(py, guard)
    py.either(py.spot(guard), partial(holds, py, guard), lambda: None)
    return None


def _match(py: Machine, node: ast.Match) -> None:
    subject = py.value(node.subject)

    def from_here(cases: list[ast.match_case]) -> None:
        for at, case in enumerate(cases):
            is_met = _matches(py, case.pattern, subject)
            if is_met is not False and case.guard:
                is_met = _guard_holds(py, case.guard, is_met)
            if is_met is None:
                ways = partial(py.block, case.body), partial(from_here, cases[at + 1 :])
                return py.either(py.spot(case.pattern), *ways)
            if is_met:
                return py.block(case.body)
        return None

    from_here(node.cases)


def _for(py: Machine, node: ast.For) -> None:
    spot = py.spot(node)

    def turn(member: Value) -> None:
        assign(py, node.target, member)
        py.until("continue", spot, partial(py.block, node.body))

    _loop(py, node, partial(for_each, py, py.value(node.iter), spot, turn))


def _loop(py: Machine, node: ast.For | ast.While, turns: Callable[[], None]) -> None:
    """A `break` in the else-clause is that of the loop around this one."""
    join = Join(py.journal, py.spot(node))
    with suppress(Dead):
        with pushed(py.exits, Exit("break", join)):
            turns()
        py.block(node.orelse)
        join.arrive()
    join.settle()


def _while(py: Machine, node: ast.While) -> None:
    spot = py.spot(node)

    def body() -> None:
        py.until("continue", spot, partial(py.block, node.body))

    def turns() -> None:
        broken, began = py.exits[-1].join, py.steps
        assert broken
        for at in range(MOST_COUNTS):
            with pushed(py.path, at):
                if (is_met := holds(py, node.test)) is False:
                    return
                if is_met is None or broken.arrivals or not py.unrolls(began) or at + 1 == MOST_COUNTS:
                    break
                body()
        ended = Join(py.journal, spot)

        def turn() -> None:
            body()
            if (is_met := holds(py, node.test)) is not True:
                ended.arrive()
            if is_met is False:
                raise Dead

        with pushed(py.journal.forks, None):
            if is_met is None:
                ended.arrive()
            py.repeat(spot, turn)
        ended.settle()

    _loop(py, node, turns)


def _with(py: Machine, node: ast.With, at: int = 0) -> None:
    if at == len(node.items):
        return py.block(node.body)
    item, spot = node.items[at], py.spot(node.items[at].context_expr)
    manager = py.value(item.context_expr)
    entered = special(py, manager, "__enter__", [], spot)
    if item.optional_vars:
        assign(py, item.optional_vars, entered or manager)

    def body() -> None:
        with pushed(py.contexts, manager):
            _with(py, node, at + 1)

    def close() -> None:
        if isinstance(manager.data, Unknown) and reached([manager]):  # the rest of the script's own generator
            py.escape([manager], spot)
        special(py, manager, "__exit__", [Value(Unknown())] * 3, spot)

    origin = getattr(manager.data, "origin", "")
    if origin == "contextlib.suppress" or isinstance(manager.data, Instance) or (reached([manager]) and origin):
        swallow = ast.ExceptHandler(type=ast.Constant(...), body=[], lineno=node.lineno, col_offset=node.col_offset)
        return _finally(py, spot, partial(_attempt, py, spot, body, [swallow], []), close)
    return _finally(py, spot, body, close) if entered or reached([manager]) else body()


def _finally(py: Machine, spot: Any, body: Callable[[], None], cleanup: Callable[[], None]) -> None:
    def guarded() -> None:
        with pushed(py.exits, Exit("finally", cleanup=cleanup)):
            body()

    done, failed = Join(py.journal, spot), Exit("raise", Join(py.journal, spot), catches=False)
    assert failed.join
    with pushed(py.journal.forks, None):
        with suppress(Dead):
            with pushed(py.exits, failed):
                guarded()
            done.arrive()
        with suppress(Dead):
            failed.join.settle()
            cleanup()
            for error in _distinct(failed.raised):
                py.may_raise(error)
    done.settle()
    return cleanup()


def _distinct(errors: list[Value | None]) -> list[Value | None]:
    return list({each and id(each.data): each for each in errors}.values())


def _attempt(
    py: Machine, spot: Any, body: Callable[[], None], handlers: list[ast.ExceptHandler], orelse: list[ast.stmt]
) -> None:
    """The ways of its fork: nothing fails by chance; or something does."""
    fork, chosen = py.fork(spot, 2)
    done, failed = Join(py.journal, spot), Exit("raise", Join(py.journal, spot), ignores_chance=chosen == 0)
    assert failed.join
    first_event = len(py.events)
    with pushed(py.journal.forks, fork):
        with suppress(Dead):
            with pushed(py.exits, failed):
                if any("NameError" in ast.dump(each.type) for each in handlers if each.type):
                    py.may_raise()
                body()
            if chosen != 1 or not failed.raised:
                py.block(orelse)
                done.arrive()
        if chosen == 1 and failed.raised:  # the reading that succeeds has these
            del py.events[first_event:]
        with suppress(Dead):
            failed.join.settle()
            _handle(py, spot, handlers, _distinct(failed.raised))
            done.arrive()
    done.settle()


def _handle(py: Machine, spot: Any, handlers: list[ast.ExceptHandler], errors: list[Value | None]) -> None:
    ways = []
    for handler in handlers:
        caught = py.value(handler.type) if handler.type else None
        answers = [exception_matches(each, caught) if caught else True for each in errors]
        if any(each is not False for each in answers):
            ways.append(partial(_run_handler, py, handler, one_of(filter(None, errors))))
        errors = [each for each, answer in zip(errors, answers, strict=True) if answer is not True]
    for error in errors:
        py.may_raise(error)
    if not ways:
        raise Dead
    py.either(spot._replace(at=handlers[0]), *ways)


def _run_handler(py: Machine, handler: ast.ExceptHandler, error: Value) -> None:
    if handler.name:
        bind(py, handler.name, error)
    py.block(handler.body)


def _try(py: Machine, node: ast.Try) -> None:
    spot, body = py.spot(node), partial(py.block, node.body)
    attempt = partial(_attempt, py, spot, body, node.handlers, node.orelse) if node.handlers else body
    _finally(py, spot, attempt, partial(py.block, node.finalbody)) if node.finalbody else attempt()


def _raise(py: Machine, node: ast.Raise) -> None:
    py.fail(py.value(node.exc) if node.exc else Value(Unknown()))


def _assert(py: Machine, node: ast.Assert) -> None:
    if (is_met := holds(py, node.test)) is False:
        py.fail("AssertionError")
    elif is_met is None:
        py.may_raise()
        py.library.assumed(py, node.test, True)


def _assign(py: Machine, node: ast.Assign) -> None:
    value = py.value(node.value)
    for target in node.targets:
        assign(py, target, value)


def _augment(py: Machine, node: ast.AugAssign) -> None:
    (read, write), spot = place_of(py, node.target), py.spot(node)
    old, other = read(), py.value(node.value)
    call = Call([other], {}, spot)
    if isinstance(old.data, Table):
        containers.of_dict(py, old.data, "update", call)
    elif isinstance(old.data, Items) and old.data.kind != "tuple":
        adds = isinstance(node.op, ast.Add | ast.BitOr)
        containers.of_list(py, old.data, "extend" if adds else "__isub__", call)
    else:
        if isinstance(old.data, Unknown | Instance) and reached([old]):  # it may change in place
            py.escape([old], spot)
        result = operate(py, node.op, [old, other], spot)
        write(result._replace(spot=spot))


def _declare(py: Machine, node: ast.Global | ast.Nonlocal) -> None:
    for name in node.names:
        scope: Scope = py.scope
        while scope.outer and (scope is py.scope or isinstance(node, ast.Global) or name not in scope.fields):
            is_last_function = isinstance(node, ast.Nonlocal) and scope.outer.outer is None
            if is_last_function:
                break
            scope = scope.outer
        py.scope.declared[name] = scope


def _define(py: Machine, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
    decorators = [(py.value(each), py.spot(each)) for each in node.decorator_list]
    value = objects.define_class(py, node) if isinstance(node, ast.ClassDef) else define_function(py, node)
    for decorator, spot in reversed(decorators):
        value = py.call(decorator, Call([value], {}, spot, decorates=True))
    bind(py, node.name, value)


def _return(py: Machine, node: ast.Return) -> None:
    py.journal.store(py.scope, objects.RETURNED, py.value(node.value))
    py.leave("return")


def _delete(py: Machine, node: ast.Delete) -> None:
    for target in node.targets:
        assign(py, target, None)


STATEMENTS: dict[type, Callable[[Machine, Any], object]] = {
    ast.Expr: lambda py, node: py.value(node.value),
    ast.Assign: _assign,
    ast.AnnAssign: lambda py, node: assign(py, node.target, py.value(node.value)) if node.value else None,
    ast.AugAssign: _augment,
    ast.Delete: _delete,
    ast.If: _if,
    ast.Match: _match,
    **dict.fromkeys((ast.For, ast.AsyncFor), _for),
    ast.While: _while,
    **dict.fromkeys((ast.With, ast.AsyncWith), _with),
    ast.Try: _try,
    ast.Raise: _raise,
    ast.Assert: _assert,
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), _define),
    **dict.fromkeys((ast.Global, ast.Nonlocal), _declare),
    ast.Return: _return,
    ast.Break: lambda py, node: py.leave("break"),
    ast.Continue: lambda py, node: py.leave("continue"),
    ast.Pass: lambda py, node: None,
}
