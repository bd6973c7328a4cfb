"""The peak model against the tracer, peak by peak, with the libraries that are installed.

python -m benchmarks.agreement [--seeds N] [FAMILY ...]
python -m benchmarks.agreement FAMILY --seed N     # what each engine holds at every peak that differs

To compare under an earlier release, put it in front of the installed torch and bitsandbytes:

pip install --no-deps --target old/4.57 transformers==4.57.1 peft==0.17.1 trl==0.24.0 accelerate==1.10.1 \\
    tokenizers==0.22.1 huggingface_hub==0.36.0 requests urllib3 charset_normalizer
pip install --no-deps --target old/4.46 transformers==4.46.3 peft==0.13.2 trl==0.12.2 accelerate==1.1.1 \\
    tokenizers==0.20.3 huggingface_hub==0.26.5 requests urllib3 charset_normalizer
PYTHONPATH=old/4.46 python -m benchmarks.agreement llama mistral qwen2 gemma gemma2 phi3 granite mixtral
"""

import argparse
from collections import Counter
from dataclasses import replace
from itertools import product
from math import prod

from benchmarks.scenarios import FAMILIES, scenario
from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.memory.moments import live_at_peak
from vramfit.memory.peaks import Pricer
from vramfit.memory.timeline import OUTLIERS, ROUTING, WINDOWS, live_counts
from vramfit.models.families import FAMILIES as MODEL_TYPES
from vramfit.models.presets import presets
from vramfit.options.declared import parse_options
from vramfit.peak_model.engine import simulate
from vramfit.run.doubts import unbounded
from vramfit.trace.engine import trace

_PLACES = ("paged", OUTLIERS, ROUTING)


def without(timeline, *endings):
    """The timeline, where each tensor whose label has one of these endings takes no room."""
    kinds = [kind._replace(shape=(0,)) if kind.label.endswith(endings) else kind for kind in timeline.kinds]
    return replace(timeline, kinds=kinds)


def _without_workspaces(timeline):
    return without(timeline, "cuBLAS workspace")


def levels(timeline, point):
    """The resident bytes, and each named peak's rise above them, without cuBLAS's workspaces."""
    pricer = Pricer(_without_workspaces(timeline))
    resident = pricer.resident_bytes(pricer.sizes(point))
    # Loading comes before anything is resident, so it is compared whole.
    rises = {name: peak - (0 if name == WINDOWS[0] else resident) for name, peak in pricer.peaks(point).items()}
    return {"resident": resident, **{place: pricer.elsewhere_bytes(point, place) for place in _PLACES}, **rises}


def errors(job, modelled=None, traced=None):
    """The peak model's relative error in each level."""
    ours, theirs = levels(modelled or simulate(job)[1], job.point), levels(traced or trace(job), job.point)
    return {name: (ours.get(name, 0) - theirs.get(name, 0)) / (theirs.get(name) or 1) for name in theirs | ours}


def highest_peak_error(point, modelled, traced):
    """In the one figure that a verdict rests on."""
    ours, theirs = (max(Pricer(_without_workspaces(each)).peaks(point).values()) for each in (modelled, traced))
    return ours / theirs - 1


def misses(found):
    return {name: error for name, error in found.items() if abs(error) > (0 if name in ("resident", "paged") else 0.01)}


def preset_jobs():
    """Each preset that transformers can build, whole and at its defaults, with each head that it takes."""
    for model in presets():
        if not MODEL_TYPES[model.spec.model_type].dropped:
            for head in ("mlm", "classification") if model.spec.architecture == "encoder" else ("lm",):
                options = {"gpu": "A100-80GB", "batch_size": 4, "padded": True, "head": head, "versions": "installed"}
                yield prepare(model, parse_options(options))


def _held(timeline, point, window):
    if window in WINDOWS:
        return [(each.label, each.shape, each.dtype, each.count) for each in live_at_peak(timeline, point, window)]
    kinds = [(timeline.kinds[k], count) for k, count in live_counts(timeline.loading + timeline.first_step).items()]
    return [
        (kind.label, (kind.bytes_at(point),), "uint8", count) for kind, count in kinds if count and kind.bytes_at(point)
    ]


def show_differences(job):
    timelines = _without_workspaces(simulate(job)[1]), _without_workspaces(trace(job))
    print(job.model.config, job.run, sep="\n")
    for window, error in misses(errors(job, *timelines)).items():
        print(f"{window}: {error:+.2%}")
        counts, labels = Counter(), {}
        for sign, timeline in zip((1, -1), timelines, strict=True):
            for label, shape, dtype, count in _held(timeline, job.point, window):
                counts[prod(shape), dtype] += sign * count
                labels.setdefault((prod(shape), dtype), {1: [], -1: []})[sign].append(f"{label}×{count}")
        for size in sorted((size for size, count in counts.items() if count), reverse=True)[:6]:
            print(f"  {counts[size]:+} of {size}\n    model: {labels[size][1][:9]}\n    trace: {labels[size][-1][:9]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--presets", action="store_true")
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    fixed = {"versions": "installed"} | dict(each.split("=", 1) for each in arguments.option)
    if arguments.seed is not None:
        return show_differences(scenario(arguments.families[0], arguments.seed, **fixed))
    if arguments.presets:
        jobs = ((f"{job.model.name}, {job.run.head}", job) for job in preset_jobs())
    else:
        cases = product(arguments.families, range(arguments.seeds))
        jobs = ((f"{family} {seed}", scenario(family, seed, **fixed)) for family, seed in cases)
    worst, highest, agreeing = [], [], 0
    for name, job in jobs:
        try:
            timelines = simulate(job)[1], trace(job)
        except VramfitError as refusal:
            print(f"{name}: not compared: {refusal}")
            continue
        found = errors(job, *timelines)
        highest += [] if unbounded(job) else [highest_peak_error(job.point, *timelines)]
        worst.append(max(map(abs, found.values())))
        agreeing += not misses(found)
        if misses(found):
            print(f"{name}:", *(f"{level} {error:+.2%}" for level, error in misses(found).items()))
    print(f"{agreeing} of {len(worst)} agree. Worst level: {max(worst, default=0):.2%}")
    low, high = min(highest, default=0), max(highest, default=0)
    print(f"In the {len(highest)} without a doubt, the highest peak is within {low:+.2%} and {high:+.2%}.")


if __name__ == "__main__":
    main()
