"""Composes small programs from ordinary constructs. `outside` is a module that the reader cannot see into."""

import random
from itertools import count

PRELUDE = """\
import contextlib, copy, dataclasses, functools, itertools
from types import SimpleNamespace
import outside
from stand_in import record

@dataclasses.dataclass
class Config:
    x: int = 1
    y: int = 2
    more: list = dataclasses.field(default_factory=list)
    def __post_init__(self):
        self.z = self.x + self.y

class Base:
    y = 7
    def __init__(self, x=3, **more):
        self.x = x
        for key, value in more.items():
            setattr(self, key, value)
    def grow(self, by=1):
        self.x += by
        return self
    @property
    def both(self):
        return self.x + self.y

class Child(Base):
    def __init__(self, x=4, **more):
        super().__init__(x + 1, **more)
    def grow(self, by=1):
        self.y = by
        return super().grow(by * 2)
    @classmethod
    def of(cls, values):
        return cls(**values)
    def __enter__(self):
        self.x += 1
        return self
    def __exit__(self, *error):
        self.y = 11

def merge(base, over):
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merge(base[key], value)
        else:
            base[key] = value
    return base

def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)
        return function(*args, **kwargs)
    return wrapper

a, b, c = 1, 2, 3
d, e = {"x": 1, "y": 2}, {"x": 5, "y": 6, "z": 7}
l, m = [1, 2, 3], [4, 5]
o, p = Base(), Child()
q = Config()
box = {"d": {"x": 8, "y": 9}, "l": [6, 7], "o": SimpleNamespace(x=2, y=3)}
def f(u=1, v=2, **w):
    return u + v
g = f
"""

# A letter in braces is filled with a random choice of its kind. Those after a | are not knowable.
PARTS = {
    "n": "a; b; c",
    "k": '"x"; "y"; "x"; "y"; "z"',
    "t": "x; y",
    "1": "0; 1; 2; 3; 4; 8; 16; 64",
    "d": 'd; e; box["d"]',
    "l": 'l; m; box["l"]; q.more',
    "o": 'o; p; q; box["o"]',
    "N": """{1}; {n}; {n}; {n}; {o}.{t}; {d}.get({k}, {1}); {d}["x"]; len({l}); len({d}); ({N} + {N}); ({N} * 2);
        ({N} // 2); ({N} % 5); max({N}, {N}); sum({l}); ({N} if {B} else {N}); ({N} or {N}); ({N} and {N}); f({N});
        g(v={N}); f(**{D}); f(*{l}[:2]); int(str({N})); int(f"{{{n}}}1"); o.both; p.both; q.z; getattr({o}, {k}, {1});
        ({l} + [{N}])[-1]; ({l} + [1])[0]; next(iter({l}), {1}); (lambda u=a: u + b)();
        functools.partial(f, {N})(v={N});
        {d}.setdefault({k}, {N}); ({l}.pop() if {l} else 0); sum(v for v in {l} if v > {1}); vars({o}).get({k}, 0);
        (c := {N}); min({L} + [9]); sum({D}.values()) | outside.number(); outside.use({X});
        outside.mapping().get({k}, {1});
        {d}.get(outside.key(), {1}); eval("a")""",
    "B": """{N} > {N}; {N} == {N}; {k} in {d}; not {B}; ({B} and {B}); ({B} or {B}); {l}; hasattr({o}, "z"); {d} is {d};
        {1} in {l}; {d}.get("z") is None; 1 < {N} < 8; any(v > 4 for v in {l}); isinstance({o}, Base); {d} == {D}
        | outside.flag(); outside.flag(); outside.number() > 4""",
    "D": """{d}; {d}; {{"x": {N}, "y": {N}}}; dict({d}, x={N}); {{**{d}, **{D}}}; ({d} | {{"y": {N}}}); {d}.copy();
        copy.deepcopy(box)["d"]; copy.copy(box)["d"]; {{key: v + 1 for key, v in {d}.items()}};
        merge({d}, {{"x": {N}}});
        dict(zip(("x", "y"), ({N}, {N}))); ({d} if {B} else {d}); dict(vars(box["o"]))
        | {{**{d}, **outside.mapping()}}; {{**outside.mapping(), "x": {N}}}; outside.same({d})""".replace(
        ' | {{"y', ' ¦ {{"y'
    ),
    "L": """{l}; {l}; [{N}, {N}]; [*{l}, {N}]; {l}[1:]; sorted({l}); list(range({1} % 4)); [v * 2 for v in {l} if {B}];
        list({d}.values()); list(reversed({l})); [u + v for u, v in zip({l}, {l})]; list(itertools.chain({l}, {l}))
        | outside.numbers(); [*outside.numbers(), {N}]; outside.same({l})""",
    "O": """Base({N}); Child(y={N}); Child.of({D}); copy.copy(o); copy.deepcopy(p); o.grow({N}); p.grow(); o; p;
        (o if {B} else p) | outside.same(o)""",
    "X": "{d}; {l}; {o}; box; [{d}]; f; g; o.grow; vars({o}); lambda *_: {d}.update(x={1}); ({d}, {l})",
}
SIMPLE = """{n} = {N}; {n} = {N}; {n} += {N}; {n}, {n} = {N}, {N}; {n}, *m = [{N}, *{L}];
    {d}[{k}] = {N}; {d}.update({D});
    {d}.update(y={N}); {d}.pop("z", None); d = {D}; e = {D}; box["d"] = {D}; d ¦= {D}; l = {L};
    m = {L}; {l}.append({N});
    {l}.extend(list({L})); l += [{N}]; {l}.insert(0, {N}); {l}.sort(); {l}.reverse(); {l}[:1] = [{N}]; {o}.{t} = {N};
    {o}.{t} += 1; setattr({o}, {k}, {N}); vars({o}).update({D}); {o}.__dict__[{k}] = {N}; o = {O}; o.grow({N});
    p.grow(); Base.y = {N}; q = Config({N}, y={N}); q = dataclasses.replace(q, x={N}); merge(box, {{"d": {D}}});
    f({N}); g(); g = f; g = functools.partial(f, v={N}); print({X}); assert {B} or True; (a if {B} else b)
    | outside.use({X}); outside.keep({X}); outside.use(); outside.risky(); {d}[outside.key()] = {N};
    {d}.update(outside.mapping()); setattr({o}, outside.key(), {N}); exec("a = 32", globals());
    globals()["b"] = 9; outside.mapping()["k"] = {d}; outside.same({d})["x"] = {N}; outside.same({l}).append({N})"""
COMPOUND = """\
if {B}:<
if {B}:<else:<
if {B}:<elif {B}:<else:<
for v in list({L})[:4]:@
for v in {l}[:3]:@else:<
for i, v in enumerate(list({L})[:3]):@
for key, c in list({d}.items()):@
for each in (d, e):~each["x"] = {N}@
for _ in range({N} % 3):@
while a % 4 and next(fuel, 0):~a += 1@
while True:~if {B} or not next(fuel, 0): break@
try:<except ValueError:<
try:<except KeyError:<except Exception:<else:<
try:<finally:<
try:~if {B}: raise ValueError<except ValueError:<finally:<
with p as w:<
with contextlib.suppress(ValueError):<
match {N}:~case 1:>~case 2 ¦ 4 if {B}:>~case _:>
def f(u={N}, v=2, **w):~global a, b, c, d, e, l, m, o, q, g!
@twice^def g(u=1, v={N}, **w):~global a, b, c, d, e, l, m, o, q, g!
@outside.register^def h(*w):~global a, b, c, d, e, l, m, o, q, g!
def h():~global a, b, c, d, e, l, m, o, q, g~yield {N}<~yield 1^for v in h():@
def h(b, c, d=d):~global a, e, l, m, o, q, g~def up():~    nonlocal b~    b += {N}~up()<~return b + c^a = h({N}, {N})
""".splitlines()
RECORDED = "{n}; {n}; {N}; {N}; {d}; {l}; {o}.{t}; {B}"


class Composer:
    def __init__(self, seed):
        self.chance, self.sites = random.Random(seed), count()
        self.opacity = self.chance.choice((0, 0.03, 0.1, 0.25))  # how often a part is one that cannot be known

    def pick(self, choices, depth=0):
        known, _, opaque = choices.partition(" | ") if " | " in choices else (choices, "", "")
        options = opaque if opaque and self.chance.random() < self.opacity else known
        options = [each.strip() for each in options.split(";")]
        return self.fill(self.chance.choice(options[: 4 if depth > 2 else None]), depth + 1)

    def fill(self, template, depth=0):
        composer = self

        class Parts(dict):
            def __missing__(self, kind):
                return composer.pick(" ".join(PARTS[kind.lstrip("_")].split()), depth)

        return template.replace("{1}", "{_1}").format_map(Parts()).replace("¦", "|")

    def block(self, depth, leaves=()):
        lines = []
        for _ in range(self.chance.randint(1, 3) if depth else self.chance.randint(4, 10)):
            roll = self.chance.random()
            if roll < 0.25:
                lines.append(self.record())
            elif roll < 0.35 and leaves:
                lines.append(self.fill(f"if {{B}}: {self.chance.choice(leaves)}"))
            elif roll < 0.72 or depth > 2:
                lines.append(self.pick(" ".join(SIMPLE.split())))
            else:
                lines += self.compound(depth, leaves)
        return lines

    def record(self):
        return f"record({next(self.sites)}, {self.pick(RECORDED)})"

    def compound(self, depth, leaves):
        """< is a block, @ a loop's, ! a function's and > a case's. ~ starts an indented line, and ^ a plain one."""
        template = self.chance.choice([each for each in COMPOUND if depth == 0 or "def " not in each])
        lines, text, indent = [], "", ""
        for at, mark in enumerate(f"{template}^"):
            if mark not in "<@!>~^" or (mark == "@" and not text and template[at + 1 : at + 2].isalpha() and not at):
                text += mark
                continue
            lines += [indent + self.fill(text)] if text else []
            text, indent = "", "    " if mark == "~" else ""
            if mark in "<@!>":
                inner = {"@": (*leaves, "break", "continue"), "!": ("return {N}",)}.get(mark, leaves)
                body = self.block(depth + 1, inner) + ["return 1"] * (mark == "!")
                lines += [" " * (8 if mark == ">" else 4) + each for each in body]
        return lines


def program(seed):
    composer = Composer(seed)
    lines = [*composer.block(0), *(composer.record() for _ in range(3))]
    return PRELUDE + "fuel = iter([1] * 12)\n" + "\n".join(lines) + "\n"
