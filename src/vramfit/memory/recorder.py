"""Builds a `Timeline` from allocations and frees as they happen."""

from itertools import groupby

from vramfit.memory.timeline import WINDOWS, Dim, Event, Kind, Section, Shape, Timeline, Work

# The indices of the real layers that one recorded layer stands for; empty outside the layers.
Layers = tuple[int, ...]


# A simulation makes thousands of these two, so they are plain tuples.
Allocation = tuple[int, Section, int, Layers]  # the kind's index, and the section, event and layers that made it
KindFields = tuple[str, Shape, str, str, str, Dim | None, str, int]


def layers_that_made(allocation: Allocation) -> Layers:
    return allocation[3]


class Recorder:
    """Call `enter` at each change of window or layer, and `begin_step` before each of one or two steps.

    Where one step is recorded, the steady step is that step without the allocations that outlive it.
    Between two passes over the layers, `enter` a window outside them.
    """

    def __init__(self) -> None:
        self.window = WINDOWS[0]
        self.layers: Layers = ()
        self._indices: dict[KindFields, int] = {}
        self.kinds: list[Kind] = []
        self._live: list[list[Allocation]] = []
        self._births: list[Event] = []  # one for each kind, shared by all its allocations
        self._phases: list[list[tuple[Section, Layers]]] = [[]]
        self._finished = False
        self.phase: str | None = None  # work is recorded only within one
        self._work: dict[tuple[str, str, Shape], float] = {}
        self._open(())

    def _open(self, layers: Layers) -> None:
        self._section, self._section_layers = Section(self.window, []), layers
        self._phases[-1].append((self._section, layers))

    def enter(self, window: str, layers: Layers = ()) -> None:
        if window != self.window or layers != self.layers:
            self.window, self.layers = window, layers
            self._open(layers)

    def begin_step(self) -> None:
        self._phases.append([])
        self.window, self.layers = "forward", ()
        self._open(())

    def empty_cache(self) -> None:
        self._open(self.layers)
        self._section.empties_cache = True

    def work(self, resource: str, *amount: int | Dim, times: float = 1) -> None:
        if self.phase:
            key = self.phase, resource, amount
            self._work[key] = self._work.get(key, 0) + times * (len(self.layers) or 1)

    def allocate(self, kind: KindFields) -> Allocation:
        index = self._indices.get(kind)
        if index is None:
            index = self._indices[kind] = len(self._live)
            self._live.append([])
            self._births.append((index, None))
            self.kinds.append(Kind(*kind))
        if self._section_layers is not self.layers and self._section_layers != self.layers:
            self._open(self.layers)
        section = self._section
        allocation = index, section, len(section.events), self.layers
        section.events.append(self._births[index])
        self._live[index].append(allocation)
        return allocation

    def free(self, allocation: Allocation) -> None:
        if self._finished:
            return
        # Outside the layers, freeing a repeated layer's tensor frees that of every layer it stands for.
        kind, born_in, _, own_layers = allocation
        layers = self.layers or (own_layers if len(own_layers) > 1 else ())
        if not own_layers and len(layers) > 1:  # a tensor that layers share goes once, with the lowest
            layers = layers[:1]
        if layers is not self._section_layers and layers != self._section_layers:
            self._open(layers)
        live = self._live[kind]
        position = -1 if live[-1] is allocation else live.index(allocation)
        # Counting from the newest holds however many layers came before. An earlier section's oldest stays 0.
        # Where a repeated layer's tensors are the oldest and not the newest, the layers above it vary in number.
        from_oldest = len(own_layers) > 1 and live[0][3] == own_layers != live[-1][3]
        if position >= 0 and (born_in is self._section or (position > 0 and not from_oldest)):
            position -= len(live)
        del live[position]
        self._section.events.append((kind, position))

    def finish(
        self,
        parameters: int,
        trainable_parameters: Dim,
        warm_up_bytes: int = 0,
        warnings: tuple[str, ...] = (),
    ) -> Timeline:
        self._finished = True
        loading, first_step, *later = (_unfold(phase) for phase in self._phases)
        step = later[-1] if later else self._without_lasting(first_step)
        work = {Work(*key): times for key, times in self._work.items()}
        return Timeline(
            self.kinds, loading, first_step, step, parameters, trainable_parameters, warm_up_bytes, warnings, work
        )

    def _without_lasting(self, step: list[Section]) -> list[Section]:
        lasting: dict[Section, set[int]] = {}
        for live in self._live:
            for _, section, event, _ in live:
                lasting.setdefault(section, set()).add(event)
        steady = {
            section: Section(
                section.window,
                [event for index, event in enumerate(section.events) if index not in dropped],
                section.empties_cache,
            )
            for section, dropped in lasting.items()
        }
        return [steady.get(section, section) for section in step]


def _unfold(recorded: list[tuple[Section, Layers]]) -> list[Section]:
    """Repeat each layer's section at the place of every layer that it stands for."""
    sections: list[Section] = []
    for in_layers, group in groupby(recorded, key=lambda each: bool(each[1])):
        visits = list(group)
        if not in_layers or all(len(layers) == 1 for _, layers in visits):
            sections += [section for section, _ in visits]
            continue
        # A pass goes up or down the stack; a section that is entered twice stays in its order.
        direction = -1 if visits[0][1][0] > visits[-1][1][0] else 1
        places = [(layer * direction, section) for section, layers in visits for layer in layers]
        sections += [section for _, section in sorted(places, key=lambda place: place[0])]
    return [section for section in sections if section.events or section.empties_cache]
