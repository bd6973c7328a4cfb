"""Notes what a script imports and which keywords it gives, since those show the releases that can run it."""

from vramfit.readers.scripts.python.machine import Call, Library, Machine
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.values import REST, Value, is_optional
from vramfit.releases.accepted import LIBRARIES, Use
from vramfit.trainers.python.keywords import extensions


def _is_guarded(py: Machine) -> bool:
    return any(each.kind == "raise" for each in py.exits)


class Uses(Library):
    """It only listens, and leaves every answer to the other libraries."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, str, bool], Use] = {}
        self._is_trl_patched = False

    def _note(self, py: Machine, dotted: str, keyword: str, spot: Spot | None) -> None:
        is_certain = not (py.journal.forks or py.chosen or _is_guarded(py))
        if (key := (dotted, keyword, is_certain)) not in self._uses:  # finding a line takes a pass over the text
            self._uses[key] = Use(dotted, keyword, spot.place if spot else str(py.source.path), is_certain)

    def is_installed(self, py: Machine, dotted: str) -> None:
        root = dotted.partition(".")[0]
        self._is_trl_patched |= any(each.name == root for each in extensions())
        if root in LIBRARIES and not _is_guarded(py):
            self._note(py, dotted, "", None)

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        has_own_fields = call.subclass and not dotted.endswith("Trainer")
        if dotted.partition(".")[0] in LIBRARIES and not (call.receiver or has_own_fields):
            for keyword in ("", *(key for key, each in call.keywords.items() if key != REST and not is_optional(each))):
                self._note(py, dotted, keyword, call.spot)
        return None

    def found(self) -> list[Use]:
        """A library with a loader of its own also patches TRL's classes, so that they take every release's keywords."""
        uses = self._uses.values()
        return [each for each in uses if not (self._is_trl_patched and each.keyword and each.path.startswith("trl."))]
