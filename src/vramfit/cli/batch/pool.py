"""Assesses many jobs, on several cores where that pays."""

import gc
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from vramfit.errors import VramfitError
from vramfit.estimator import assess
from vramfit.result import Estimate
from vramfit.run.job import Job
from vramfit.search.recipe import with_longest_fitting

# It runs in the worker, because an estimate holds its timeline, which cannot leave the process.
Writer = Callable[[Estimate], dict[str, Any]]
Answers = list[tuple[int, dict[str, Any]]]

_JOBS_PER_WORKER = 12  # fewer do not repay starting one
_MOST_WORKERS = 16
_CHUNK = 16


def _answer(chunk: list[tuple[int, Job]], write: Writer) -> Answers:
    answers = []
    for index, job in chunk:
        try:
            answer = write(with_longest_fitting(assess(job)))
        except VramfitError as error:
            answer = {"error": str(error)}
        except Exception as error:  # one row must not cost the answers to the others
            answer = {"error": f"vramfit failed on this row, which is a bug: {error!r}"}
        answers.append((index, answer))
    return answers


def _chunks(jobs: Mapping[int, Job]) -> list[list[tuple[int, Job]]]:
    """Jobs that differ only in their size or capacity share a timeline, so they go to one worker together."""
    alike: dict[object, list[tuple[int, Job]]] = {}
    for index, job in jobs.items():
        run = replace(job.run, sequence_len=1, batch_size=1, lora_r=None, gpu=None, test_set_gpu_mem_capacity=None)
        alike.setdefault((job.model.name, run), []).append((index, job))
    ordered = [each for group in alike.values() for each in group]
    return [ordered[start : start + _CHUNK] for start in range(0, len(ordered), _CHUNK)]


def _start_worker(gc_threshold: int) -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive a parent that was killed."""
    import multiprocessing
    import threading

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    gc.set_threshold(gc_threshold)  # a worker that is not forked would have the default
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def answer_all(jobs: Mapping[int, Job], write: Writer) -> Iterator[Answers]:
    """Each job's index and answer, a few at a time and in any order."""
    # A tracer holds a copy of torch, so those jobs stay in this process.
    here = {index: job for index, job in jobs.items() if job.run.engine == "trace"}
    shared = {index: job for index, job in jobs.items() if index not in here}
    workers = min(_cores(), _MOST_WORKERS, len(shared) // _JOBS_PER_WORKER)
    if workers > 1:
        for answers in _in_pool(_chunks(shared), write, workers):
            for index, _ in answers:
                del shared[index]
            yield answers
    for chunk in _chunks(shared | here):
        for each in chunk:
            yield _answer([each], write)


def _in_pool(chunks: list[list[tuple[int, Job]]], write: Writer, workers: int) -> Iterator[Answers]:
    """Stops early where the system cannot start or keep the workers, and the caller does the rest."""
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
    from multiprocessing import active_children

    try:
        with ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(gc.get_threshold()[0],)) as pool:
            try:
                for future in as_completed([pool.submit(_answer, chunk, write) for chunk in chunks]):
                    yield future.result()
            except (KeyboardInterrupt, GeneratorExit):
                for worker in active_children():
                    worker.terminate()
                raise
    except (BrokenExecutor, OSError, NotImplementedError):
        return
