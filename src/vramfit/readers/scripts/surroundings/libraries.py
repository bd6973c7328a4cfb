"""The world around a script, as one library: its project, its disk, its configs and its command line."""

from pathlib import Path

from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.python.libraries import Libraries
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings.dataclass_parsers import DataclassParsers
from vramfit.readers.scripts.surroundings.disk import Disk
from vramfit.readers.scripts.surroundings.entry_points import EntryPoints
from vramfit.readers.scripts.surroundings.formats import Formats
from vramfit.readers.scripts.surroundings.hydra import Hydra
from vramfit.readers.scripts.surroundings.mappings import Mappings
from vramfit.readers.scripts.surroundings.parsers import Parsers
from vramfit.readers.scripts.surroundings.project import Project

_MOST_NAMED = 12


class Surroundings(Libraries):
    """For one reading. With `assumes` off, a variable of the environment that nothing sets is unknown."""

    def __init__(self, script: Path, circumstances: Circumstances, *, assumes: bool = True) -> None:
        self._script, self.disk = script, Disk(circumstances)
        self.project = project = Project(script, self.disk, assumes=assumes)
        self.variables = project.environ.variables  # of the environment, as they now stand
        parts = (Parsers, DataclassParsers, EntryPoints, Mappings, Hydra)
        super().__init__(project, self.disk, Formats(), *(each(project) for each in parts))

    def doubts(self) -> dict[str, tuple[Spot, str]]:
        """By the name for --harmless, with the cause."""
        words = [(spot, each) for each in self.project.untaken()[:_MOST_NAMED] if (spot := each.site or each.spot)]
        return {
            (word.data if isinstance(word.data, str) else spot.text).partition("=")[0].lstrip("-")[:80]: (
                spot,
                "is on the command line, and no parser of the script takes it",
            )
            for spot, word in words
        }

    def assumptions(self) -> list[str]:
        names = ", ".join(sorted(self.project.environ.assumed)[:40])
        return [f"{names}: taken to be unset, so the script's default holds."] if names else []

    def requests(self, *, has_stopped: bool = False) -> list[str]:
        """For the arguments that the script needs. One that stops without any is taken to need some."""
        project, command = self.project, f"Give the whole command: `vramfit check ... -- python {self._script}"
        if required := list(project.required)[:_MOST_NAMED]:
            words = (
                f"{each} ..." if each[0] == "-" else each.upper() if each.isidentifier() else each for each in required
            )
            return [f"{self._script} requires {', '.join(required)}. {command} {' '.join(words)}`."]
        is_bare = (project.parsed or project.reads_argv) and not self.disk.circumstances.command
        return [f"Without arguments, {self._script} stops before it trains. {command} ...`."] * (
            has_stopped and is_bare
        )

    def causes(self) -> list[str]:
        """What the user could supply. They are worth saying where a setting is unknown."""
        found = self.requests()
        if missing := list(self.disk.missing)[:_MOST_NAMED]:
            found.append(f"The script reads {', '.join(missing)}, which is not here, so what that sets is unknown.")
        return found
