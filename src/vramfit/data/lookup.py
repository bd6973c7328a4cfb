"""From a data set's name to its files: here first, and else on the Hub."""

import glob
import os

from vramfit.data.sources import ENDING, FORMATS, Found, local_files
from vramfit.errors import VramfitError
from vramfit.models.files.hub import is_hub_id


def _could_be_on_hub(name: str) -> bool:
    """A mistyped path is not sent there."""
    hub_id = name.partition(":")[0]
    owner, _, rest = hub_id.partition("/")
    is_file = ENDING.search(rest) or rest.endswith((".txt", ".arrow", ".xlsx", ".zip"))
    return bool(rest) and is_hub_id(hub_id) and not is_file and not os.path.isdir(owner)


def find(name: str, *, evaluation: bool = False) -> Found:
    try:
        if found := local_files(name, evaluation=evaluation):
            return found
        if _could_be_on_hub(hub_name := name.removeprefix("hf://datasets/")) or hub_name != name:
            from vramfit.data.hub import hub_files

            return hub_files(hub_name, evaluation=evaluation)
        cause = "no file matches it" if glob.escape(name) != name else "there is no such file"
        raise VramfitError(f"{cause}. Name a {FORMATS} file, a folder, a glob, or a Hub data set as ORG/NAME.")
    except (VramfitError, OSError) as error:
        raise VramfitError(f"--{'eval-' * evaluation}dataset {name}: {error}") from None
