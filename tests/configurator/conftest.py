import asyncio

import pytest

from tests.cli.conftest import plain_machine, vramfit  # noqa: F401
from vramfit.configurator.app import Configurator
from vramfit.configurator.form import open_source, texts_of


class User:
    """Works the app with the keyboard, and reads what is on the screen."""

    def __init__(self, pilot):
        self.pilot, self.app, self.form = pilot, pilot.app, pilot.app.form

    async def press(self, *keys):
        await self.pilot.press(*keys)
        if self.app.return_value is None:
            await self.form.settled()
            await self.pilot.pause()

    async def go_to(self, field):
        self.app.query_one(f"#{field}").focus()
        await self.pilot.pause()

    async def enter(self, field, text):
        await self.go_to(field)
        await self.press("end", "ctrl+u", *text)

    async def answer(self, key, path, *more):
        await self.press(key)
        await self.press("end", "ctrl+u", *path, "enter")
        await self.press(*more)

    @property
    def lines(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    def sees(self, left=0, right=None):
        """The words between two columns, with their wrapping undone."""
        return " ".join(" ".join(line[left:right] for line in self.lines).split())


@pytest.fixture
def drive():
    """`drive(script, model, **flags)` runs `script(user)` in the app at 80 × 24, and returns the app."""

    def run(script, model="google/gemma_2b", **flags):
        source = open_source(model)
        app = Configurator(source, texts_of(source, flags))

        async def session():
            async with app.run_test(size=(80, 24), notifications=True) as pilot:
                user = User(pilot)
                await user.press()
                await script(user)

        asyncio.run(asyncio.wait_for(session(), 120))
        return app

    return run
