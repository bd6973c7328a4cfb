"""Records the keywords of Unsloth's loaders and of get_peft_model. It needs a GPU to import, so its source is parsed.

python -m benchmarks.unsloth_signatures FOLDER

FOLDER is where the verified release is kept, as unsloth-RELEASE.
"""

import ast
import re
import sys
from pathlib import Path

from benchmarks.trainer_environment import save_results
from benchmarks.upstream.packages import source_of
from vramfit.releases.behaviours import VERIFIED_THROUGH

# The loaders' own get_peft_model passes everything on to these.
FUNCTIONS = {
    "from_pretrained": {"FastLanguageModel": "loader", "FastModel": "loader"},
    "get_peft_model": {"FastLlamaModel": "llama", "FastBaseModel": "vision"},
}


def keywords_in(path, owner, name):
    """Its parameters in order, and then what it takes out of its **kwargs."""
    (body,) = (
        each.body for each in ast.parse(path.read_text(encoding="utf-8")).body if getattr(each, "name", "") == owner
    )
    (function,) = (each for each in body if getattr(each, "name", "") == name)
    taken = re.findall(r"\bkwargs\.(?:pop|get)\('(\w+)'", ast.unparse(function))
    return [*dict.fromkeys([*(each.arg for each in (*function.args.args, *function.args.kwonlyargs)), *taken])]


def main():
    release = VERIFIED_THROUGH["unsloth"]
    models = source_of("unsloth", release, Path(sys.argv[1])) / "unsloth" / "models"
    found = {
        name: {owner: keywords_in(models / f"{file}.py", owner, name) for owner, file in owners.items()}
        for name, owners in FUNCTIONS.items()
    }
    save_results("unsloth_signatures", {"releases": {"unsloth": release}, **found})


if __name__ == "__main__":
    main()
