"""A change to a run's keys, as changes to the text of its script or its command."""

import ast
import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vramfit.readers.scripts.found import Found, Home
from vramfit.readers.scripts.source import Source, Spot, notebook_json
from vramfit.trainers.python.keywords import DTYPE_KEYWORDS, PREPARED, is_of_arguments, keywords_of

_LITERALS = (ast.Constant, ast.List, ast.Tuple, ast.Attribute, ast.Dict, ast.UnaryOp)


class Patch(NamedTuple):
    words: str  # for people
    source: Source | None = None  # None for a change that must be made by hand
    start: int = 0
    end: int = 0
    text: str = ""


def _python(key: str, value: object, old: str = "torch.") -> str:
    if key in DTYPE_KEYWORDS and not old.startswith(("'", '"')):
        return f"{old.rpartition('.')[0] or 'torch'}.{value}"
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _shell(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_shell, value))
    return shlex.quote(value if isinstance(value, str) else json.dumps(value))


def _short(spot: Spot, found: Found) -> str:
    is_main = spot.source.path == found.start.source.path and found.is_script
    return spot.place.removeprefix(f"{spot.source.path}, " if is_main else f"{spot.source.path.parent}/")


def _replacement(found: Found, key: str, value: object, at_site: bool) -> Patch | None:
    """Replaces the literal that holds the key's value or, with `at_site`, the expression that is passed."""
    entry = found.entries[key]
    literal, site = entry.value.spot, entry.value.site
    is_literal = literal and (isinstance(literal.at, (*_LITERALS, tuple)))
    spot = literal if is_literal and not (at_site and site) else site
    if spot is None:
        return None
    if isinstance(spot.at, ast.AST):
        text = _python(key, value, spot.text if isinstance(spot.at, ast.Attribute | ast.Constant) else "")
        line = spot.source.text.rfind("\n", 0, spot.span[0]) + 1
        lead = spot.source.text[line : spot.span[0]].rpartition(",")[2].rpartition("(")[2].lstrip()
        shown = lead + text if "=" in lead and lead.partition("=")[0].strip() != "default" else f"{entry.name}={text}"
    elif spot.source.path.suffix in (".yaml", ".yml", ".json"):
        text = json.dumps(value)
        shown = f"{key}: {text}"
    else:
        text = f"--{key} {_shell(value)}" if spot.text.startswith("--") else _shell(value)
        shown = f"{entry.name} {_shell(value)}"
    return Patch(f"{_short(spot, found)}: {shown}", spot.source, *spot.span, text)


def _addition(found: Found, key: str, value: object, home: Home) -> Patch:
    call, node = home.call, home.call.at
    if not isinstance(node, ast.Call):
        spelt = home.name.replace("_", found.separator)
        option = f"{home.name}={shlex.quote(json.dumps(value))}" if found.takes_pairs else f"--{spelt} {_shell(value)}"
        return Patch(f"{_short(call, found)}: add {option}", call.source, call.span[1], call.span[1], f" {option}")
    keyword, given = f"{home.name}={_python(key, value)}", [*node.args, *node.keywords]
    if not given:
        end, text = call.span[1] - 1, keyword
    else:
        start, end = max(map(call.source.span, given))
        indent = call.source.text[call.source.text.rfind("\n", 0, start) + 1 : start]
        text = f",\n{indent}{keyword}" if indent.isspace() else f", {keyword}"
    return Patch(f"{_short(call, found)}: add {keyword}", call.source, end, end, text)


def _with_file(patch: Patch, found: Found) -> Patch:
    is_bare = patch.source and patch.source.path == found.start.source.path and found.is_script
    return patch._replace(words=f"{found.start.source.path.name}, {patch.words}") if is_bare else patch


def patches_for(found: Found, values: Mapping[str, Any], *, at_site: bool = False) -> list[Patch]:
    """The patches that give each key its new value, which for a nested key is the whole mapping."""
    patches, manual = [], keywords_of(found.trainer).by_hand
    for key, value in values.items():
        is_argument = not found.is_script or (key not in manual and is_of_arguments(key))
        home = found.homes.get(key) or (Home(found.usual_home, key) if found.usual_home and is_argument else None)
        patch = _replacement(found, key, value, at_site) if key in found.entries else None
        if patch is None and home and not (key in found.entries and found.entries[key].spot) and key != PREPARED:
            patch = _addition(found, key, value, home)
        place = found.entries[key].spot if key in found.entries else None
        by_hand = manual.get(key) or f"{found.entries[key].name if key in found.entries else key}={value!r}"
        patches.append(patch or Patch(f"{_short(place, found)}: {by_hand}" if place else by_hand))
    if len({each.source.path for each in patches if each.source}) > 1:  # a bare line would seem to be the other file's
        patches = [_with_file(each, found) for each in patches]
    return list(dict.fromkeys(patches))


def patched(source: Source, patches: Sequence[Patch]) -> str:
    text = source.text
    own = {(each.start, each.end, each.text) for each in patches if each.source is source}
    for start, end, new in sorted(own, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def patched_file(patches: Sequence[Patch]) -> str:
    """The whole file that all these patches lie in."""
    sources = list(dict.fromkeys(each.source for each in patches if each.source))
    if not sources[0].cell:
        return patched(sources[0], patches)
    notebook = notebook_json(sources[0].path)
    for source in sources:
        notebook["cells"][(source.cell or 0) - 1]["source"] = patched(source, patches).splitlines(keepends=True)
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
