"""Where a tokenizer's files are: in a folder, or on the Hub."""

import os
from pathlib import Path

from vramfit.data.sources import LocalFile
from vramfit.errors import VramfitError, quoted
from vramfit.files import protect
from vramfit.models.files.hub import NoSuchFile, fetch, is_hub_id

REMEDY = "Name another with --tokenizer: a Hub id, or a folder that holds tokenizer.json."
_DOWNLOAD_SECONDS = 120  # tokenizer.json has up to some tens of megabytes


class TokenizerFiles:
    def __init__(self, name: str) -> None:
        self.name = name
        self.asked: dict[str, Path | None] = {}

    def find(self, file: str) -> Path | None:
        """None where the tokenizer has no such file."""
        if file not in self.asked:
            self.asked[file] = self._look_up(file)
        if path := self.asked[file]:
            protect(path)
        return path

    def digest(self, file: str) -> str | None:
        return LocalFile.at(path).digest() if (path := self.find(file)) else None

    def _look_up(self, file: str) -> Path | None:
        name, path = self.name, Path(os.path.expanduser(self.name))
        if os.path.exists(path):
            folder = path if path.is_dir() else path.parent
            return folder / file if (folder / file).is_file() else None
        if not is_hub_id(name):
            raise VramfitError(
                f"There is no tokenizer for {quoted(name)}: it is neither a folder nor a Hub id. {REMEDY}"
            )
        try:
            return fetch(name, file, _DOWNLOAD_SECONDS if file == "tokenizer.json" else None)
        except VramfitError as error:
            if isinstance(error, NoSuchFile) or file.startswith(("chat_template", "additional", "special")):
                return None
            raise VramfitError(f"Cannot get the tokenizer of {name}: {error} {REMEDY}") from None
