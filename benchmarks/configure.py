"""From a keystroke in `vramfit configure` to the screen that shows its estimate, for an 8B model at 80 × 24.

    python -m benchmarks.configure

The app runs without a terminal, so the time includes composing the screen but not sending it. Exits 1 over the bar.
"""

import asyncio
import statistics
import sys
import time

from textual import events

from vramfit.configurator.app import Configurator
from vramfit.configurator.form import open_source, texts_of

MODEL, BAR_SECONDS = "meta-llama/Llama-3.1-8B", 0.2
# Every key leaves a valid form that has not been seen before.
KEYS = {
    "batch_size": ["2", "4", "backspace", "6"],
    "sequence_len": list("2048"),
    "lora_r": list("128"),
    "gpu": ["right"] * 4,
    "optimizer": ["right"] * 7,
    "num_layers": ["2", "8"],
    "vocab_size": list("65536"),
    "dtype": ["right"] * 3,
    "checkpointing": ["left"],
    "method": ["right"] * 2,
}


async def keystroke_seconds(app: Configurator, key: str) -> float:
    """The pilot's own `press` waits for the process to fall idle, which would be timed too."""
    texts, before, painted = app.form.texts, app.form.estimate, asyncio.Event()
    start = time.perf_counter()
    app.post_message(events.Key(key, key if len(key) == 1 else None))
    while app.form.texts == texts:
        await asyncio.sleep(0.001)
    await app.form.settled()
    app.form.call_after_refresh(painted.set)
    await painted.wait()
    if app.form.estimate is before:
        sys.exit(f"{key} gave no new estimate: {[row.problem for row in app.form.rows.values() if row.problem]}")
    return time.perf_counter() - start


async def timings() -> dict[str, list[float]]:
    source = open_source(MODEL)
    app = Configurator(source, texts_of(source, {"gpu": "RTX 3090"}))
    times = {}
    async with app.run_test(size=(80, 24)) as pilot:
        await app.form.settled()
        for field, keys in KEYS.items():
            app.query_one(f"#{field}").focus()
            await pilot.pause()
            times[field] = [await keystroke_seconds(app, key) for key in keys]
    return times


def main() -> int:
    times = asyncio.run(timings())
    times["all"] = [seconds for each in times.values() for seconds in each]
    print("| Field | Keys | Median | Slowest |\n|---|---:|---:|---:|")
    for field, each in times.items():
        print(f"| {field} | {len(each)} | {statistics.median(each) * 1000:.0f} ms | {max(each) * 1000:.0f} ms |")
    met = max(times["all"]) <= BAR_SECONDS
    print(f"\nThe bar of {BAR_SECONDS * 1000:.0f} ms is {'met' if met else 'missed'}.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
