"""Rewrites releases/accepted.json: which releases of TRL, transformers and peft have each name and keyword.

    python -m benchmarks.accepted FOLDER

The wheel of each known release's last patch is downloaded into FOLDER, and read as syntax trees. Nothing is installed.
"""

import ast
import json
import re
import subprocess
import sys
from collections import defaultdict
from email import message_from_bytes
from itertools import groupby
from pathlib import Path
from zipfile import ZipFile

from packaging.requirements import Requirement

from vramfit.releases.dates import RELEASES

TABLE = Path(__file__).parents[1] / "src/vramfit/releases/accepted.json"
# The classes whose keywords are listed, and the files in which to look for them and for their bases.
_CALLS = {
    "trl": (
        r"(SFT|DPO|KTO|ORPO|GRPO|Reward)(Trainer|Config)",
        r".*/(sft|dpo|kto|orpo|grpo|reward|base|training)_(trainer|configs?)\.py",
    ),
    "transformers": (r"(Seq2Seq)?(Trainer|TrainingArguments)", r"\w+/(trainer|training_args)(_seq2seq)?\.py"),
    "peft": (r"LoraConfig", r"peft/(tuners/lora/)?config\.py"),
}
# The modules whose names are listed. Scripts seldom import from others.
_MODULES = {
    "trl": r"trl(\.trainer(\.utils)?|\.core|\.experimental\.(orpo|kto))?",
    "transformers": r"transformers",
    "peft": r"peft",
}
_NOT_FOR_TRAINING = re.compile(r"\w+\.(TF|Flax|tf_|.*(_tf_|_tf$|_tf2|flax|keras|Pipeline|[a-z]Tool$))")


def wheel_of(library, release, folder):
    if not any(folder.glob(pattern := f"{library}-{release}.*.whl")):
        alone = ("--no-deps", "--only-binary", ":all:", "--ignore-requires-python", "--disable-pip-version-check")
        command = [sys.executable, "-m", "pip", "download", *alone, "-d", folder, f"{library}=={release}.*"]
        subprocess.run(command, capture_output=True, check=False)
    return next(map(ZipFile, folder.glob(pattern)), None)  # None where every patch was withdrawn


def _module_of(path):
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _bound(body):
    """Each name that these statements bind, with the module that it is imported from."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, "."
        elif isinstance(node, ast.ImportFrom):
            yield from ((each.asname or each.name, "." * node.level + (node.module or "")) for each in node.names)
        elif isinstance(node, ast.Assign):
            yield from ((each.id, ".") for each in node.targets if isinstance(each, ast.Name))
        elif isinstance(node, ast.If | ast.Try):
            yield from _bound(node.body + node.orelse)


def names_in(wheel, library):
    """The import paths that it has, and those that are not worth listing.

    transformers exports its models with `import *`, so a name that was ever a model's cannot be told to be missing.
    """
    found, unlisted = set(), set()
    for path in (each for each in wheel.namelist() if re.fullmatch(rf"{library}/.*\.py", each)):
        module = _module_of(path)
        if module.count(".") <= (2 if library == "trl" else 1):
            found |= {module, module.rpartition(".")[0] or module}
        if re.fullmatch(_MODULES[library], module):
            tree = ast.parse(wheel.read(path))
            for name, origin in _bound(tree.body):
                found.add(f"{module}.{name}")
                is_a_models = library == "transformers" and origin.startswith(".models")
                if (is_a_models and not name.startswith("AutoModel")) or not origin.startswith("."):
                    unlisted.add(f"{module}.{name}")
            # _LazyModule exports what _import_structure lists, which now and then is more than is imported.
            for node in (each for each in ast.walk(tree) if isinstance(each, ast.List) and "__init__" in path):
                found |= {f"{module}.{each.value}" for each in node.elts if isinstance(each, ast.Constant)}
    if library == "transformers":
        auto = ast.parse(wheel.read("transformers/models/auto/modeling_auto.py"))
        found |= {f"{library}.{name}" for name, _ in _bound(auto.body) if name.startswith("AutoModel")}
    return found, unlisted


def _keywords(name, classes):
    """A dataclass inherits its fields. What TRL's configs inherit from transformers is listed there."""
    found = set()
    for node in classes.get(name, ()):
        init = next((each for each in node.body if getattr(each, "name", "") == "__init__"), None)
        if init and (named := [*init.args.args[1:], *init.args.kwonlyargs]):
            renamed = (each for each in init.decorator_list if ast.unparse(each).startswith("deprecate_kwarg("))
            found |= {each.arg for each in named} | {each.args[0].value for each in renamed}
            assert not init.args.kwarg, f"{name} takes any keyword, which the table cannot say"
        else:
            found |= {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
            found = found.union(*(_keywords(ast.unparse(base), classes) for base in node.bases))
    return found


def keywords_in(wheel, library):
    calls, files = _CALLS[library]
    classes = defaultdict(list)
    for path in (each for each in wheel.namelist() if re.fullmatch(files, each)):
        for node in ast.parse(wheel.read(path)).body:
            if isinstance(node, ast.ClassDef):
                classes[node.name].append(node)
    listed = [name for name in classes if re.fullmatch(calls, name)]
    return {f"{library}.{name}().{keyword}" for name in listed for keyword in _keywords(name, classes)}


def requirements_in(wheel):
    metadata = message_from_bytes(wheel.read(next(each for each in wheel.namelist() if each.endswith("/METADATA"))))
    listed = map(Requirement, metadata.get_all("Requires-Dist"))
    return " ".join(
        sorted(str(each) for each in listed if each.name in RELEASES and each.specifier and not each.marker)
    )


def _spans(releases, having):
    """Such as `..0.12 0.15..0.19`. An end is left open at the first and the last release that was read."""
    runs = [list(run) for has, run in groupby(releases, having.__contains__) if has]
    return " ".join(f"{run[0] * (run[0] != releases[0])}..{run[-1] * (run[-1] != releases[-1])}" for run in runs)


def table_of(library, folder):
    having, unlisted, requires = defaultdict(set), set(), {}
    for release in (f"{major}.{minor}" for major, minor in RELEASES[library]):
        if (wheel := wheel_of(library, release, folder)) is None:
            print(f"{library} {release} has no wheel.", file=sys.stderr)
            continue
        names, others = names_in(wheel, library)
        unlisted |= others
        requires[release] = requirements_in(wheel)
        for name in names | keywords_in(wheel, library):
            having[name].add(release)
    owners = defaultdict(lambda: defaultdict(list))
    for name in sorted(having.keys() - unlisted):
        owner, _, last = name.rpartition(".")
        spans = _spans(list(requires), having[name])
        is_keyword = owner.endswith("()")
        is_name = spans != ".." and last.isidentifier() and not _NOT_FOR_TRAINING.match(name)
        if (is_keyword or is_name) and owner and not last.startswith("_"):
            owners[owner][spans].append(last)
    names = {owner: {spans: " ".join(each) for spans, each in rows.items()} for owner, rows in owners.items()}
    return names, requires


if __name__ == "__main__":
    tables = {library: table_of(library, Path(sys.argv[1])) for library in _CALLS}
    whole = {
        "names": {owner: rows for names, _ in tables.values() for owner, rows in names.items()},
        "requires": {library: tables[library][1] for library in ("trl", "peft")},
    }
    TABLE.write_text(json.dumps(whole, indent=1) + "\n", encoding="utf-8")
