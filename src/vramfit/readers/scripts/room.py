"""Whether the card has room for what a script keeps on it beside a run, and for the models that it loads later."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from vramfit.doubt import Doubt, Extra, Worst
from vramfit.errors import VramfitError
from vramfit.estimator import assess, prepare
from vramfit.models.files.hf_config import DTYPES
from vramfit.models.lookup import load_model
from vramfit.options.quantization import saved_quantization
from vramfit.readers.scripts.found import Found, Load, Weights
from vramfit.readers.scripts.script_file import ScriptFile
from vramfit.readers.training_file import resizing_doubts
from vramfit.run.checkpoint import stored_bytes
from vramfit.run.job import Job
from vramfit.trainers.common.reading import Resizing
from vramfit.trial import usable_bytes
from vramfit.units import format_bytes

_LOADER = "from_pretrained"  # the name by which --harmless takes another model out of the count


def _weights_bytes(weights: Weights, file: ScriptFile, *, may_be_saved: bool = False) -> int | None:
    """A checkpoint that is not here yet, and is loaded after training, is taken to be the one that was trained."""
    may_be_saved &= weights.is_checkpoint
    model = file.model if may_be_saved or weights.name == file.found.get("model_name_or_path") else None
    with suppress(VramfitError):
        model = load_model(weights.name) if weights.name else model
    if model is None or model.spec is None:
        return None
    follows = weights.dtype == "auto" or file.job.behaviours.loading_follows_checkpoint_dtype
    usual = "fp32" if model.spec.checkpoint_dtype == "fp32" or not (follows or weights.quant) else "bf16"
    stored = saved_quantization(model) or ({"quant": weights.quant} if weights.quant else {"method": "lora"})
    with suppress(VramfitError):
        return stored_bytes(prepare(replace(model, defaults={}), stored), DTYPES.get(weights.dtype or "", usual))
    return None


def _kept_bytes(job: Job, *categories: str) -> int:
    return sum(each.bytes for each in assess(job).breakdown if each.category in categories)


def _held_beside(file: ScriptFile, files: Mapping[Found, ScriptFile]) -> dict[str, int]:
    """What the script keeps on the card that is no part of this run."""
    found, job, held = file.found, file.job, dict[str, int]()
    for earlier in filter(files.__contains__, found.earlier):
        same = earlier.model_identity == found.model_identity != 0
        kept = ("optimizer",) if same else ("optimizer", "weights", "adapters")
        name = f"the trainer of {earlier.start.place} still holds"
        held[name] = held.get(name, 0) + _kept_bytes(files[earlier].job, *kept)
    for weights in found.beside:
        name = f"the model of {weights.spot.place} holds"
        held[name] = held.get(name, 0) + (_weights_bytes(weights, file) or 0)
    free = job.capacity.free_bytes or 0
    share = file.script.idle_vllm_share(found.get)
    if share is not None and not job.objective.generates and job.model.spec:
        held["vLLM still holds"] = max(0, int(share * free) - stored_bytes(job, "bf16"))
    if (cap := found.entries.get("memory_fraction")) and cap.spot:
        share, card = found.get("memory_fraction"), job.capacity.known_card
        allowed = share * (card.total_bytes if card else free) if isinstance(share, int | float) else 0
        held[f"the memory fraction of {cap.spot.place} takes away"] = max(0, free - int(allowed))
    return held


def _unsized(others: Sequence[Weights], file: ScriptFile, *, may_be_saved: bool = False) -> Iterator[Doubt]:
    for each in others:
        if _weights_bytes(each, file, may_be_saved=may_be_saved) is None:
            remedy = f"If the card has room for it, add --harmless {_LOADER}."
            yield Doubt(_LOADER, f"{each.spot.place} puts another model on the card, whose size is not known. {remedy}")


def _of_a_load(load: Load, file: ScriptFile) -> Iterator[Doubt]:
    if load.weights[-1].can_offload:
        return
    yield from _unsized(load.weights, file, may_be_saved=load.is_later)
    sizes = [_weights_bytes(each, file, may_be_saved=load.is_later) or 0 for each in load.weights]
    kept = ("weights", "adapters") * load.holds_model + ("optimizer",) * load.holds_optimizer
    held = sum(sizes[:-1]) + (_kept_bytes(file.job, *kept) if kept else 0)
    if sizes[-1] + held > usable_bytes(file.job):
        beside = f", beside {format_bytes(held)} that the script still holds" * bool(held)
        yield Doubt(
            _LOADER,
            f"{load.spot.place} loads {format_bytes(sizes[-1])} of weights{beside}, and the card has no room for that. "
            "Load them on the CPU, or free the card first.",
        )


def room_doubts(file: ScriptFile, files: Mapping[Found, ScriptFile]) -> list[Doubt]:
    """`files` has the script's earlier runs."""
    job, found, doubts = file.job, file.found, []
    held = {name: size for name, size in _held_beside(file, files).items() if size}
    if held:
        words = " and ".join(f"{name} {format_bytes(size)}" for name, size in held.items())
        extras = [Extra(f"what {name}", size) for name, size in held.items()]
        worst = Worst("the script keeps more on the card", tensors=lambda _: extras)
        about = _LOADER if all(name.startswith("the model of") for name in held) else "held"
        doubts.append(Doubt(about, f"{words[0].upper()}{words[1:]}, and the run has no room for that. Free it.", worst))
    doubts += _unsized(found.beside, file)
    doubts += (doubt for load in found.loads for doubt in _of_a_load(load, file))
    resized = found.entries.get("words") or found.entries.get("added_words")
    if resized and resized.spot:
        doubts += resizing_doubts(job, Resizing("words", f"{resized.spot.place}:", "Pass mean_resizing=False."))
    return doubts
