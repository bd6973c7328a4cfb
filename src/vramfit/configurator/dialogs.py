"""The app's three questions: which one, which file, and whether."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar, TypeVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widgets import Input, OptionList, Static

from vramfit.errors import VramfitError
from vramfit.report.terminal import text

T = TypeVar("T")
_NAME_CELLS = 44


class Dialog(ModalScreen[T | None]):
    """Escape answers None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", show=False)]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


class Picker(Dialog[str]):
    """A list that narrows with each letter. Case and punctuation are ignored, and words may come in any order."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(key, f"move('{action}')", show=False)
        for key, action in {
            "up": "cursor_up",
            "down": "cursor_down",
            "pageup": "page_up",
            "pagedown": "page_down",
        }.items()
    ]

    def __init__(self, title: str, entries: Mapping[str, str], current: str, typed: str = "") -> None:
        """`entries` gives each name a few words."""
        super().__init__()
        self.entries, self.current, self.shown = entries, current, list(entries)
        self.search = Input(typed, placeholder="Type to search", compact=True, select_on_focus=False)
        self.list = OptionList(compact=True)
        self.list.can_focus = False
        self.frame = Vertical(self.search, self.list, classes="dialog tall")
        self.frame.border_title, self.frame.border_subtitle = title, "Enter chooses, Esc goes back"

    def compose(self) -> ComposeResult:
        yield self.frame

    def on_mount(self) -> None:
        self.set_focus(self.search)
        self.type("")
        self.on_input_changed()

    def type(self, letters: str) -> None:
        self.search.value += letters
        self.search.cursor_position = len(self.search.value)

    def on_input_changed(self) -> None:
        words = list(map(_key, self.search.value.split()))
        self.shown = [name for name in self.entries if all(word in _key(name) for word in words)]
        whole = "".join(words)  # L4 comes before L40S, and the words together before the words apart
        self.shown.sort(key=lambda name: (whole != _key(name.rpartition("/")[2]), whole not in _key(name)))
        rows = [
            Text.assemble(text(name.ljust(_NAME_CELLS)), " ", text(self.entries[name], "dim")) for name in self.shown
        ]
        self.list.clear_options().add_options(rows or [text("Nothing matches.", "dim")])
        if self.shown:
            self.list.highlighted = self.shown.index(self.current) if not words and self.current in self.shown else 0

    async def action_move(self, action: str) -> None:
        await self.list.run_action(action)

    def on_input_submitted(self) -> None:
        self.on_option_list_option_selected()

    def on_option_list_option_selected(self) -> None:
        if self.shown and self.list.highlighted is not None:
            self.dismiss(self.shown[self.list.highlighted])


class PathPrompt(Dialog[T]):
    """Stays open, and says why, until `use` accepts the path."""

    def __init__(self, title: str, path: str, use: Callable[[str], T]) -> None:
        super().__init__()
        self.use = use
        nearby = SuggestFromList(sorted(each.name for each in Path().glob("*.json")))
        self.path, self.problem = Input(path, compact=True, suggester=nearby), Static(classes="problem")
        self.frame = Vertical(self.path, self.problem, classes="dialog")
        self.frame.border_title, self.frame.border_subtitle = title, "→ completes, Enter accepts, Esc goes back"

    def compose(self) -> ComposeResult:
        yield self.frame

    def on_input_submitted(self) -> None:
        try:
            if not self.path.value.strip():
                raise VramfitError("Type the path of a file.")
            self.dismiss(self.use(self.path.value.strip()))
        except VramfitError as error:
            self.problem.update(text(str(error)))


class Confirm(Dialog[bool]):
    """Only y agrees, so that a second Enter loses nothing."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y,Y", "dismiss(True)", show=False),
        Binding("n,N", "dismiss(False)", show=False),
    ]

    def __init__(self, question: str) -> None:
        super().__init__()
        self.question = question

    def compose(self) -> ComposeResult:
        yield Vertical(Static(text(self.question)), Static("[b]y[/] yes   [b]n[/] no"), classes="dialog")
