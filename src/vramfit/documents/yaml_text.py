"""Between values and YAML text, through PyYAML, which is what every trainer reads its file with."""

from collections.abc import Mapping
from contextlib import suppress
from math import inf

import yaml

_PLAIN_TAGS = tuple(f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float"))


def unquoted_value(text: str) -> object:
    """Dates, and numbers too long to convert, stay text."""
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    with suppress(ValueError):
        return (
            yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(tag, text))
            if tag in _PLAIN_TAGS
            else text
        )
    return text


class _Dumper(yaml.SafeDumper):
    """Lists and texts stay on their key's line."""

    def ignore_aliases(self, data: object) -> bool:
        return True


for _kind in (list, tuple):
    _Dumper.add_representer(_kind, lambda out, items: out.represent_sequence("tag:yaml.org,2002:seq", items, True))
_Dumper.add_representer(
    str, lambda out, text: out.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')
)


def _dumped(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, width=inf, allow_unicode=True, sort_keys=False)


def as_yaml(value: object) -> str:
    """One line, which reads the same inside a list or a mapping."""
    return _dumped([value]).strip()[1:-1]


def as_yaml_lines(values: Mapping[str, object], indent: str = "") -> list[str]:
    return [indent + line for line in _dumped(dict(values)).splitlines()]


def as_comment(text: str) -> str:
    """One line, in YAML or Python, whatever the text holds."""
    return "# " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
