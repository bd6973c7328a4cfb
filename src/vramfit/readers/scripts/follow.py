"""Follows a Python script along each path that could decide its settings, and gives its runs."""

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vramfit.errors import VramfitError
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.frameworks import Frameworks
from vramfit.readers.scripts.python.interpreter import Interpreter
from vramfit.readers.scripts.python.libraries import Libraries
from vramfit.readers.scripts.python.machine import Library, OutOfSteps
from vramfit.readers.scripts.python.paths import Followed, every_path
from vramfit.readers.scripts.source import Source
from vramfit.readers.scripts.surroundings.libraries import Surroundings
from vramfit.readers.scripts.training.library import Training
from vramfit.readers.scripts.training.runs import runs_of
from vramfit.readers.scripts.training.script import Trained
from vramfit.readers.scripts.training.servers import Servers
from vramfit.readers.scripts.training.threads import Threads
from vramfit.readers.scripts.uses import Uses
from vramfit.readers.scripts.values import Fork, Value, earliest, fork_of, held_by


class Kernel:
    """One reading of a script, or of a notebook's cells in turn."""

    def __init__(
        self, path: Path, circumstances: Circumstances, choices: Mapping[Hashable, int], assumes: bool
    ) -> None:
        self.world, self.has_stopped = Surroundings(path, circumstances, assumes=assumes), False
        self.environment, self._path = self.world.variables, path
        self._training = Training(self.world.disk, self.environment)
        self._uses, self._frameworks = Uses(), Frameworks(circumstances.words)
        beside = Threads(), Servers(self._training.script)
        signatures = circumstances.signatures or Library()
        libraries = Libraries(self._uses, self._frameworks, signatures, self.world, *beside, self._training)
        self.py = Interpreter(Source(path, ""), libraries, choices)

    def run(self, source: Source, statements: Sequence[ast.stmt], circumstances: Circumstances) -> Mapping[str, Value]:
        """Gives the variables. `circumstances` has the files and the folder as magics have left them."""
        self.world.disk.circumstances = circumstances
        self.has_stopped |= not self.py.run(source, ast.Module(list(statements), []))
        return self.py.main.fields

    def started(self) -> list[Found]:
        return [each.found for each in self.py.events if isinstance(each, Trained)]

    def refuse_another_framework(self, runs: Sequence[Found]) -> None:
        if refusal := self._frameworks.refusal(runs, self._training.script.longest_cut):
            raise VramfitError(f"{self._path}: {refusal}")

    def finished(self) -> list[Found]:
        self.py.finish()
        runs = runs_of(self.py, self._training.script)
        for each in runs:
            each.unknowns |= self.world.doubts()
            each.warnings += self.world.assumptions()
            each.uses = self._uses.found()
            each.causes = [*self.py.bad_files.values(), *self.world.causes()]
            each.asks_for_emulated_bf16 |= self._training.asks_for_emulated_bf16
        return runs


def _deciding(runs: Sequence[Found], undecided: Fork | None) -> Fork | None:
    """The first branch that leaves something unknown of these runs."""
    values = [value for each in runs for value in each.settings().values()]
    fork = fork_of([*values, *(member for each in values for member in held_by(each.data))])
    return earliest(fork, undecided if fork or not runs or any(each.is_in_doubt for each in runs) else None)


def follow_python(path: Path, circumstances: Circumstances, read: Callable[[Kernel], list[Found]]) -> list[Found]:
    """`read` hands the code to a kernel, and gives the runs. Those that differ only by the path share their `stage`."""

    requests: list[str] = []

    def within_steps(choices: Mapping[Hashable, int], assumes: bool) -> tuple[Kernel, list[Found]]:
        nonlocal circumstances
        kernel = Kernel(path, circumstances, choices, assumes)
        try:
            return kernel, read(kernel)
        except OutOfSteps:
            kernel.refuse_another_framework([])
            if circumstances.skips_libraries or not kernel.world.project.has_read_a_library():
                raise
        circumstances = replace(circumstances, skips_libraries=True)
        return within_steps(choices, assumes)

    def once(choices: Mapping[Hashable, int]) -> Followed[list[Found]]:
        kernel, runs = within_steps(choices, assumes=True)
        if not runs and kernel.has_stopped and kernel.world.assumptions():  # it may need one of those variables
            kernel, runs = within_steps(choices, assumes=False)
        if not choices:
            kernel.refuse_another_framework(runs)
        requests.extend(kernel.world.requests(has_stopped=kernel.has_stopped and not choices))
        for each in runs:
            each.choices |= kernel.py.chosen
        return Followed(runs, _deciding(runs, kernel.py.undecided), kernel.py.steps)

    stages: dict[object, object] = {}
    distinct: dict[object, Found] = {}
    for runs in every_path(once):
        seen: dict[Hashable, list[object]] = {}
        for each in runs:
            identity, identities = each.identity(), seen.setdefault(each.position, [])
            if identity not in identities:
                identities.append(identity)
            stage = each.stage or stages.setdefault((each.position, identities.index(identity)), object())
            kept = distinct.setdefault(identity, each)
            kept.stage, kept.loads = kept.stage or stage, kept.loads + (each.loads if kept is not each else [])
        for each in runs:
            each.earlier = [distinct.get(one.identity(), one) for one in each.earlier]
    if requests and not distinct:
        raise VramfitError(requests[0])
    return list(distinct.values())
