"""One row of the form, and the widget that steps through a list of values."""

from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup
from textual.message import Message
from textual.reactive import reactive
from textual.widget import Widget
from textual.widgets import Input, Static

from vramfit.configurator.fields import Field
from vramfit.report.terminal import text

AUTO = "auto"
MAX_TEXT = 4096


class Choice(Widget, can_focus=True):
    """Left and right step through the values. Enter, or a letter, asks for a list to search."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "step(-1)", show=False),
        Binding("right,space", "step(1)", show=False),
        Binding("enter", "search", show=False),
    ]
    value = reactive("")
    placeholder = reactive("")  # what the empty value turned out to mean

    class Changed(Message):
        pass

    class Searched(Message):
        def __init__(self, choice: "Choice", typed: str) -> None:
            super().__init__()
            self.choice, self.typed = choice, typed

    def __init__(self, choices: tuple[str, ...], id: str) -> None:
        super().__init__(id=id)
        self.choices = choices

    def render(self) -> Text:
        room = self.size.width - 2
        label = text(self.value) if self.value else text(self.placeholder or AUTO, "dim")
        if len(label) > room:  # the end of a name says more than its organization
            label = text(label.plain.rpartition("/")[2], str(label.style))
        label.truncate(room, overflow="ellipsis", pad=True)
        return Text.assemble(label, ("◂▸" if self.choices else " ▾") if self.has_focus else "")

    def watch_value(self) -> None:
        self.post_message(self.Changed())

    def action_step(self, by: int) -> None:
        if not self.choices:
            self.action_search()
        elif self.value in self.choices:
            self.value = self.choices[(self.choices.index(self.value) + by) % len(self.choices)]
        else:
            self.value = self.choices[0]

    def action_search(self, typed: str = "") -> None:
        self.post_message(self.Searched(self, typed))

    def on_click(self) -> None:
        self.action_search()

    def on_key(self, event: events.Key) -> None:
        if event.is_printable and event.character and not event.character.isspace():
            event.stop()
            self.action_search(event.character)


class Row(VerticalGroup):
    """A label and its control, with room under them to say what is wrong."""

    def __init__(self, field: Field, control: Input | Choice | None = None) -> None:
        super().__init__()
        self.field = field
        self.control = control or (
            Choice(field.choices, field.name)
            if field.choices
            else Input(id=field.name, compact=True, max_length=MAX_TEXT)
        )
        self.problem = ""
        self._note = Static(classes="problem")
        self._note.display = False

    def compose(self) -> ComposeResult:
        yield HorizontalGroup(Static(self.field.label, classes="label"), self.control)
        yield self._note

    def complain(self, problem: str) -> None:
        """An empty `problem` clears the last."""
        if problem != self.problem:
            self.problem = problem
            self._note.update(text(problem))
            self._note.display = bool(problem)
            self.set_class(bool(problem), "invalid")
            if problem:
                self.call_after_refresh(self.scroll_visible, animate=False)
