"""Measures real training steps on this machine's GPU, beside vramfit's predictions. It needs no network.

    python -m benchmarks.gpu [CASE ...] [--minutes 10] [--out gpu-runs.csv]
    python -m benchmarks.gpu --tiny      # a rehearsal on the CPU

Each case runs in its own process, and its row is appended as it ends. Run it again to go on with the cases that the
file lacks for this machine. What the libraries print goes to a log beside the file.

Exits 1 if a case failed, a run that was said to fit did not, or nothing was measured.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu import rows
from benchmarks.gpu.matrix import CASES, Unsuited, sized, tiny
from vramfit.gpus.capacity import Capacity
from vramfit.releases.environment import importable
from vramfit.units import format_bytes

_SPARE_SECONDS = 10  # for starting, and for the summary
_LEAST_SECONDS = 10  # importing the libraries takes about as long
_OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
# These would make Trainer wait for other processes, or change its precision.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_", "PMI_", "OMPI_")


class Failed(Exception):
    """A process gave no result. The message says why."""


class OutOfTime(Exception):
    """--minutes have passed."""


class Workers:
    def __init__(self, minutes, log, on_cpu):
        self.deadline, self.log = time.monotonic() + 60 * minutes - _SPARE_SECONDS, log
        first_gpu = "" if on_cpu else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(_OF_A_LAUNCHER)}
        self.environment |= _OFFLINE | {"CUDA_VISIBLE_DEVICES": first_gpu, "PYTHONFAULTHANDLER": "1"}

    def seconds_left(self):
        if (left := self.deadline - time.monotonic()) < _LEAST_SECONDS:
            raise OutOfTime
        return left

    def ask(self, request, most_seconds):
        """The answer comes in a file, so it counts even if the process then hangs or crashes as CUDA shuts down."""
        seconds = min(most_seconds, self.seconds_left())
        print(f"\n==== {json.dumps(request)}", file=self.log, flush=True)
        with TemporaryDirectory() as folder:
            question, answer = Path(folder, "request.json"), Path(folder, "answer.json")
            question.write_text(json.dumps(request), encoding="utf-8")
            command = [sys.executable, "-m", "benchmarks.gpu.worker", question, answer]
            streams = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log}
            try:
                code = subprocess.run(command, env=self.environment, timeout=seconds, **streams).returncode
            except subprocess.TimeoutExpired:
                code = None
            if answer.exists():
                found = json.loads(answer.read_text(encoding="utf-8"))
            elif code is not None:
                raise Failed(f"its process ended with code {code}")
            else:
                raise OutOfTime if seconds < most_seconds else Failed(f"it was stopped after {seconds} s")
        if "error" in found:
            raise Failed(found["error"])
        return found


class Session:
    """Keeps what came of each case, so that the summary is whole however the run ends."""

    def __init__(self, cases, workers, out):
        self.cases, self.workers, self.out = cases, workers, out
        self.measured, self.skipped, self.failed = {}, {}, {}

    def run(self, card, earlier):
        machine = " ".join([card.card if card else "CPU", *map("=".join, importable().items())])
        print(machine + (f", {format_bytes(card.free_bytes)} free" if card else ""), flush=True)
        done = {row["note_case"]: row for row in earlier if row["note_machine"] == machine}
        self.measured = {case.name: done[case.name] for case in self.cases if case.name in done}
        for case in (case for case in self.cases if case.name not in done):
            started = time.monotonic()
            self.workers.seconds_left()
            try:
                row = self._row(case, card) | {"note_case": case.name, "note_machine": machine}
                rows.append(self.out, row)
                self.measured[case.name] = row
            except Unsuited as reason:
                self.skipped[case.name] = reason
            except OutOfTime:
                raise
            except Exception as error:  # even a fault in sizing one case must not cost the others
                traceback.print_exc(file=self.workers.log)
                self.failed[case.name] = error
            print(f"[{time.monotonic() - started:3.0f} s] {self._line(case.name)}", flush=True)

    def _row(self, case, card):
        if missing := case.missing(has_gpu=bool(card)):
            raise Unsuited(f"it needs {' and '.join(missing)}")
        request = (sized(case, card) if card else tiny(case)) | {"compile_mode": case.compile_mode}
        return self.workers.ask(request, case.most_seconds)["row"]

    def _line(self, name):
        if name in self.measured:
            return f"{name}: {rows.described(self.measured[name])}"
        if name in self.skipped:
            return f"{name}: skipped, since {self.skipped[name]}"
        return f"{name}: FAILED: {self.failed[name]}" if name in self.failed else f"{name}: not reached"

    def summary(self):
        yield from ("", "Summary", *(self._line(case.name) for case in self.cases), "")
        yield from rows.totals(self.measured.values())
        counts = {"measured": len(self.measured), "failed": len(self.failed), "skipped": len(self.skipped)}
        counts["not reached"] = len(self.cases) - sum(counts.values())
        yield ", ".join(f"{count} {name}" for name, count in counts.items()) + "."
        yield f"The rows are in {self.out}, and the log is {self.workers.log.name}."

    def went_well(self):
        return self.measured and not self.failed and not any(map(rows.is_false_fit, self.measured.values()))


def _card(workers):
    card = workers.ask({}, most_seconds=180)["card"]  # a first import from a cold disk is slow
    if card is None:
        raise Failed("torch sees no NVIDIA GPU. To rehearse on the CPU, add --tiny")
    return Capacity(**card | {"capability": tuple(card["capability"])})


def main(words=None):
    by_name = {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"only these, of: {', '.join(by_name)}")
    parser.add_argument("--minutes", type=float, default=10, help="everything has ended by then (default: 10)")
    parser.add_argument("--out", type=Path, default=Path("gpu-runs.csv"), help="where rows are appended")
    parser.add_argument("--tiny", action="store_true", help="tiny models on the CPU, whose rows have no grade")
    options = parser.parse_args(words)
    if unknown := [name for name in options.cases if name not in by_name]:
        parser.error(f"{unknown[0]} is not one of {', '.join(by_name)}")
    try:
        earlier = rows.open_results(options.out)
    except (OSError, ValueError) as error:
        parser.error(f"rows cannot be appended to {options.out}: {error}. Give another --out")
    with open(f"{options.out}.log", "a", encoding="utf-8") as log:
        workers = Workers(options.minutes, log, options.tiny)
        session = Session([by_name[name] for name in dict.fromkeys(options.cases or by_name)], workers, options.out)
        try:
            session.run(None if options.tiny else _card(workers), earlier)
        except Failed as error:
            print(f"Nothing can be measured: {error}. The log is {log.name}.")
            return 1
        except OutOfTime:
            print(f"Stopped, to end within {options.minutes:g} minutes. Run it again for the rest.")
        except KeyboardInterrupt:
            print("Interrupted.")
        for stream in (log, sys.stdout):
            print(*session.summary(), sep="\n", file=stream)
    return 0 if session.went_well() else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a scheduler's kill still leaves the summary
    sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
