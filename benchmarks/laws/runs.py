"""Seeded runs. Families, trainers, releases and every option's values come from the tables that declare them."""

import random
from dataclasses import dataclass, replace
from functools import cache

from benchmarks.scenarios import FAMILIES, small_model
from vramfit import values
from vramfit.errors import VramfitError
from vramfit.estimator import prepare
from vramfit.options.declared import RUN_OPTIONS, parse_options
from vramfit.options.formats import FORMATS
from vramfit.options.targets import modules_for
from vramfit.releases.dates import RELEASES
from vramfit.releases.pins import TITLES, trainer_releases
from vramfit.run.job import Job
from vramfit.run.optimizations import OPTIMIZATIONS
from vramfit.trainers import trainer_named

_LAYERS = (6, 7)  # enough for layers of two alternating kinds to be folded
_SHAPES = 3  # of each family. transformers builds each once.
_FURTHER_OPTIONS = 12
# The values of the options that declare no list of them.
_SAMPLES = {
    "gpu": ("T4", "RTX 4090", "A100-80GB", "H100-80GB", "B200", "MI300X"),
    "sequence_len": (64, 300, 1024, 2500),
    "batch_size": (1, 2, 3),
    "checkpointing": (False, True, "reentrant", "nonreentrant"),
    "grad_accum": (1, 3),
    "effective_batch": (24,),
    "lora_r": (4, 128),
    "lora_dropout": (0.05,),
    "target_len": (48,),
    "pad_to_multiple_of": (128,),
    "quant_bits": (3, 8),
    "quant_group": (32,),
    "eval_batch_size": (1, 4),
    "eval_samples": (20,),
    "num_generations": (2,),
    "gpus_per_node": (2,),
    "context_parallel": (2,),
    "zero_bucket_size": (10**6, 3 * 10**7),
    "zero_sub_group_size": (10**7,),
    "zero_persistence_threshold": (0,),
    "zero_prefetch_size": (0,),
    "zero_max_live": (10**6,),
    "zero_reuse_distance": (0,),
}


def values_of(name):
    parse = RUN_OPTIONS[name].parse
    return (True, False) if parse is values.boolean else getattr(parse, "names", None) or _SAMPLES.get(name, ())


@cache
def model_of(family, shape):
    pick = random.Random(f"{family} {shape}").choice
    return small_model(family, pick, pick(_LAYERS))


@dataclass
class Draw:
    job: Job
    options: dict
    refused: int  # sets of options that were tried on the way, and rightly or not called invalid


def _release(pick, trainer):
    if trainer in TITLES:
        return f"{trainer}={pick(trainer_releases(trainer)).version}"
    library = pick(["transformers", pick(list(RELEASES))])
    return "{}={}.{}".format(library, *pick(list(RELEASES[library])))


def _outline(pick):
    """What decides which code runs. Its parts are drawn together, since they rule each other out."""
    options = {name: pick(values_of(name)) for name in ("trainer", "method", "strategy", "gpu", "padded")}
    tasks = trainer_named(options["trainer"]).objectives
    return options | {
        "task": pick([tasks[0], pick(tasks)]),
        "gpus": 1 if options["strategy"] == "single" else pick([2, 3, 8]),
        "quant": pick(list(FORMATS)) if options["method"] == "qlora" else None,
        "versions": pick(["latest", _release(pick, options["trainer"])]),
    }


def _further(chance, model, outline):
    """Options to try one after another."""
    pick = chance.choice
    for name in ("sequence_len", "batch_size", "checkpointing", "grad_accum", "optimizer"):
        yield {name: pick(values_of(name))}
    offered = trainer_named(outline["trainer"]).optimizations
    yield from ({name: OPTIMIZATIONS[name]} for name in offered if chance.random() < 0.3)
    if model.spec.vision_tower and pick([True, False]):
        yield {"images": pick([1, 2]), "image_size": 224}
    if outline["method"] != "full" and pick([True, False]):
        names = [module.name for module in modules_for(model.spec, parse_options(outline))]
        yield pick([{"lora_targets": "all-linear"}, {pick(["lora_targets", "modules_to_save"]): [pick(names)]}])
    rest = [name for name in RUN_OPTIONS if values_of(name) and name not in (*outline, "engine")]
    yield from ({name: pick(values_of(name))} for name in chance.sample(rest, _FURTHER_OPTIONS))


def _job(model, options):
    try:
        return prepare(model, parse_options(options))
    except VramfitError:
        return None


def draw(seed):
    """The families take turns. An option that the run so far rules out is left out, so every seed gives a run."""
    chance, refused = random.Random(seed), 0
    plain = model_of(list(FAMILIES)[seed % len(FAMILIES)], chance.randrange(_SHAPES))
    while True:
        options = _outline(chance.choice)
        is_saved_quantized = options["quant"] and chance.random() < 0.2
        model = replace(plain, spec=replace(plain.spec, prequantized=True)) if is_saved_quantized else plain
        if job := _job(model, options):
            break
        refused += 1
    for more in _further(chance, model, options):
        if further := _job(model, options | more):
            job, options = further, options | more
        else:
            refused += 1
    return Draw(job, {name: value for name, value in options.items() if value is not None}, refused)
