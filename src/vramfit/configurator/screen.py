"""The form beside its estimate. Estimates run in a thread, one at a time, and only the latest form gets one."""

import asyncio
import gc
from collections.abc import Mapping, Sequence
from typing import ClassVar

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer, Input, Static

from vramfit.configurator import panel
from vramfit.configurator.fields import FIELDS, OPTION_FIELDS, RUN_FIELDS, SHAPE_FIELDS, Field
from vramfit.configurator.form import FormError, Setup, Source, Texts, blamed, read_form, written
from vramfit.configurator.widgets import Choice, Row
from vramfit.errors import VramfitError
from vramfit.estimator import assess, prepare
from vramfit.options.layering import applies
from vramfit.readers.described import varying
from vramfit.report.terminal import text
from vramfit.result import Estimate
from vramfit.search.fixes.advice import Fix
from vramfit.search.fixes.finder import advise

MODEL = Field("model", "Model", "Type to search the presets and the catalog. Edit the rows below to design one.")
_SLOW_SECONDS = 0.4  # after which the screen says that it is still working


def _estimated(source: Source, texts: Texts) -> tuple[Setup, Estimate]:
    setup = read_form(source, texts)
    return setup, assess(prepare(setup.model, {}))


def _fixes_for(estimate: Estimate) -> Sequence[Fix]:
    return advise(estimate, varying(estimate.workings.job, {}, worded=False)).fixes


def _set_survivors_aside() -> None:
    """A full collection of the imports and the cached timelines would stall a keystroke for a tenth of a second."""
    gc.collect()
    gc.freeze()


class Scroller(VerticalScroll, can_focus=False, inherit_bindings=False):
    """Leaves the arrow keys to the form."""


class FormScreen(Screen[None]):
    AUTO_FOCUS = f"#{MODEL.name}"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (110, "wide")]  # noqa: RUF012
    # With priority a key acts before the next is delivered, so a burst over a slow link lands in the right rows.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "app.focus_previous", "Move", key_display="↑↓", priority=True),
        Binding("shift+tab", "app.focus_previous", show=False, priority=True),
        Binding("down,tab", "app.focus_next", show=False, priority=True),
        Binding("pagedown", "scroll_details(1)", "More", key_display="pgdn", priority=True),
        Binding("pageup", "scroll_details(-1)", show=False, priority=True),
        Binding("ctrl+o,f3", "app.open", "Open"),
        Binding("ctrl+s,f2", "app.save", "Save"),
        Binding("ctrl+p,f4", "app.print_command", "Print command"),
        Binding("f10", "app.quit", "Quit", key_display="^q"),  # Textual binds ctrl+q itself
    ]

    def __init__(self, source: Source, texts: Texts) -> None:
        super().__init__()
        self.source, self._first_texts = source, texts
        self.model_row = Row(MODEL, Choice((), MODEL.name))
        self.rows = {name: Row(field) for name, field in FIELDS.items()}
        self.setup: Setup | None = None  # None while a field is wrong
        self.estimate: Estimate | None = None  # the last good one
        self._asked: tuple[Source, Texts] = (source, {})
        self._edited: list[str] = []  # the latest last
        self._length_follows = False
        self._wanted, self._answered = asyncio.Event(), asyncio.Event()

        self._engine = asyncio.Lock()  # its caches are for one thread at a time
        self._fixes: tuple[Estimate, Sequence[Fix]] | None = None

    def compose(self) -> ComposeResult:
        with Horizontal(id="body"):
            with Scroller(id="form"):
                yield self.model_row
                yield from (self.rows[field.name] for field in RUN_FIELDS)
                yield Static("The model's shape", id="shape-heading", classes="heading")
                yield from (self.rows[field.name] for field in SHAPE_FIELDS)
                yield Static(id="derived")
            with Vertical(id="result"):
                yield Static(id="verdict")
                yield Scroller(Static(id="details"), id="scroller")
        yield Static(id="hint")
        yield Footer()

    def on_mount(self) -> None:
        self.fill(self.source, self._first_texts)
        self._answer_changes()

    def on_unmount(self) -> None:
        gc.unfreeze()

    @property
    def texts(self) -> Texts:
        return {name: row.control.value for name, row in self.rows.items()}

    def fill(self, source: Source, texts: Texts) -> None:
        self.source, self._length_follows = source, False
        self.model_row.control.value = source.model.name
        for name, row in self.rows.items():
            row.control.value = texts[name]
        self._ask()
        self._edited.clear()

    async def settled(self) -> Setup | None:
        """Waits until the screen shows the answer to what the form holds now."""
        self._ask()
        await self._answered.wait()
        return self.setup

    @on(Input.Changed)
    @on(Choice.Changed)
    def _ask(self) -> None:
        if self._length_follows:
            self.rows["sequence_len"].control.value = self.rows["max_length"].control.value
        (source, before), texts = self._asked, self.texts
        if source is self.source and texts == before:
            return
        changed = [name for name in texts if texts[name] != before.get(name)]
        self._edited = [name for name in self._edited if name not in changed] + changed
        self.rows["lora_r"].disabled = not applies("lora_r", texts["method"])
        self._asked = self.source, texts
        self._answered.clear()
        self._wanted.set()

    @work
    async def _answer_changes(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            slow = self.set_timer(_SLOW_SECONDS, lambda: self._show_verdict("estimating…"))
            problems: Mapping[str, str] = {}
            try:
                async with self._engine:
                    self.setup, self.estimate = await asyncio.to_thread(_estimated, *self._asked)
            except FormError as error:
                self.setup, problems = None, error.problems
            except VramfitError as error:
                self.setup, problems = None, {blamed(str(error), self._edited): str(error).removeprefix("--set: ")}
            except Exception as error:  # ending the app would lose the form
                self.setup, problems = None, {blamed("", self._edited): f"This is a bug in vramfit: {error!r}"}
            slow.stop()
            self._show(problems)
            if not self._wanted.is_set():
                self._answered.set()
                self.call_after_refresh(_set_survivors_aside)
                self._find_fixes()

    @work
    async def _find_fixes(self) -> None:
        """After a pause, since the search takes far longer than a verdict."""
        estimate = self.estimate
        if self.setup and estimate and estimate.verdict in ("tight", "oom"):
            await asyncio.sleep(_SLOW_SECONDS)
            async with self._engine:
                if estimate is self.estimate:
                    self._fixes = estimate, await asyncio.to_thread(_fixes_for, estimate)
            self._show_details()

    def _show(self, problems: Mapping[str, str]) -> None:
        for name, row in self.rows.items():
            row.complain(problems.get(name, ""))
        self.query_one("#scroller").set_class(bool(problems), "stale")
        self._show_verdict("last good estimate" if problems else "")
        if self.setup and self.estimate and (spec := self.setup.model.spec):
            self.model_row.control.value = self.setup.model.name
            sizes = f" MLP {spec.mlp_dim}, KV {spec.num_kv_heads}×{spec.head_size}"
            self.query_one("#derived", Static).update(text(sizes), layout=False)
            for field in OPTION_FIELDS:
                value = getattr(self.estimate.run, field.name)
                self.rows[field.name].control.placeholder = "" if value is None else written(value)
            self._show_details()

    def _show_verdict(self, stale: str) -> None:
        self.query_one("#verdict", Static).update(
            panel.verdict(self.estimate, stale) if self.estimate else text("No estimate yet.", "dim")
        )

    def _show_details(self) -> None:
        if self.estimate:
            width = self.query_one("#scroller").scrollable_content_region.width - 1
            fixes = self._fixes[1] if self._fixes and self._fixes[0] is self.estimate else ()
            self.query_one("#details", Static).update(panel.details(self.estimate, width, fixes))

    def on_resize(self) -> None:
        self.call_after_refresh(self._show_details)

    def say(self, words: str, style: str = "") -> None:
        self.query_one("#hint", Static).update(text(words, style), layout=False)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        field, texts = FIELDS.get(event.widget.id or "", MODEL), self.texts
        self.say(field.help + ("  ←→ or Enter" if field.choices else ""))
        # A run that uses the model's whole length goes on doing so while that is edited.
        self._length_follows = field.name == "max_length" and texts["sequence_len"] == texts["max_length"]

    def on_input_submitted(self) -> None:
        self.focus_next()

    def action_scroll_details(self, pages: int) -> None:
        scroller = self.query_one("#scroller")
        scroller.scroll_relative(y=pages * (scroller.size.height - 1), animate=False)
