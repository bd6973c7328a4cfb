"""From the events of one reading to its runs, each with the rest of the script's work on the card."""

from contextlib import suppress
from dataclasses import replace

from vramfit.readers.scripts.found import Found, Load
from vramfit.readers.scripts.python.journal import Dead
from vramfit.readers.scripts.python.machine import Call, Machine
from vramfit.readers.scripts.training.lengths import longest, up_to
from vramfit.readers.scripts.training.loops import Backward
from vramfit.readers.scripts.training.passes import Pass
from vramfit.readers.scripts.training.script import Evaluated, Generated, Lent, Placed, Script, Trained
from vramfit.readers.scripts.training.settings import EVAL_BATCH
from vramfit.readers.scripts.training.trainers import Trainer, take_length
from vramfit.readers.scripts.values import Unknown, Value, plain_or
from vramfit.readers.scripts.worst_cases import is_torchao
from vramfit.trainers.common.worst_cases import CONVERTED

_SHORT_ANSWER = 2048  # tokens. One such answer's cache is taken to fit in the room that a training step has freed


def _evaluate(found: Found, event: Evaluated, script: Script) -> None:
    """The engines have one batch and one length for all of a run's evaluation, so the largest of each counts."""
    found.data = found.data._replace(evaluation=None)  # this call may be given other rows
    evaluates = found.evaluation or found.get("eval_strategy", found.get("evaluation_strategy", "no")) != "no"
    before = found.entries[EVAL_BATCH].value if EVAL_BATCH in found.entries else Value(8)
    if not evaluates or plain_or(event.batch, 2**30) > plain_or(before, 2**30):
        found.put(EVAL_BATCH, event.batch)
        found.evaluation = event.spot
    kept = found.entries[EVAL_BATCH].value if EVAL_BATCH in found.entries else before
    if evaluates and isinstance(kept.data, Unknown) and before.data is not event.batch.data:
        found.put(EVAL_BATCH, kept._replace(data=replace(kept.data, most=None)))  # its bound is not the other's
    for key, value in (event.keys | dict.fromkeys(("eval_on_start", "do_eval"), Value(True, event.spot))).items():
        found.put(key, value if key not in found.entries or not found.get(key) else None)
    if event.length:
        entry = found.entries.get("max_length") or found.entries.get("model_max_length")
        trained = up_to(entry.value if entry else Value(1024))
        if (length := longest([trained, event.length.data])).most is not trained.most:
            take_length(found, length, script)


def _take(run: Trained, event: object, script: Script, *, is_later: bool) -> None:
    """Something that the script does before or after this run."""
    found = run.found
    if isinstance(event, Evaluated | Generated) and event.model in run.beside and found.trainer == "manual":
        found.unknowns[Call([], {}, event.spot).name] = event.spot, "runs another model beside the one that trains"
    elif isinstance(event, Evaluated):
        _evaluate(found, event, script)
    elif isinstance(event, Generated) and event.is_batched:
        found.bound(
            event.name, event.spot, "generates for a whole batch, with a cache that is not counted", event.worst
        )
    elif isinstance(event, Pass):
        _evaluate(found, Evaluated(event.model, event.spot, event.batch, Value(event.length)), script)
        if plain_or(event.batch) != 1:
            cause = "is run outside torch.no_grad() with no backward pass, so it keeps its activations"
            found.unknowns[Call([], {}, event.spot).name] = event.spot, cause
    elif isinstance(event, Lent) and is_later and event.thing in (run.model, run.trainer):
        if is_torchao(event.name) and event.name not in found.unknowns:  # a call before training costs more
            found.worst[event.name] = CONVERTED
        found.unknowns[event.name] = event.spot, f"is given the {event.thing.kind}, and is not known to vramfit"
    elif isinstance(event, Placed) and event.model is not run.model:
        others = [weights for model, weights in event.on_card.items() if model is not run.model]
        is_held = is_later and run.model in event.on_card
        found.loads.append(Load(event.spot, others, is_later, is_held, is_held and run.trainer in event.held))


def _take_longest_answer(run: Trained, py: Machine) -> None:
    """Answers to single prompts come one after another, so the longest stands for all."""
    answers = [each for each in py.events if isinstance(each, Generated) and not each.is_batched]
    event = max(answers, key=lambda each: (each.new_tokens, not each.worst), default=None)
    if event and event.new_tokens > _SHORT_ANSWER:
        worst = event.worst if event.model is run.model else None  # it is sized for the model that trains
        run.found.bound(event.name, event.spot, "may give a long answer, with a cache that is not counted", worst)


def runs_of(py: Machine, script: Script) -> list[Found]:
    """A trainer that is built and never started is read as it was left."""
    if not any(isinstance(each, Trained) for each in py.events):
        for trainer, spot in [(each, each.call) for each in py.events if isinstance(each, Trainer) and each.call]:
            with suppress(Dead):
                trainer.train(py, spot)
    runs = [each for each in py.events if isinstance(each, Trained)]
    used = {made for each in py.events if isinstance(each, Backward) for made in each.passes}
    trained, last = {each.model for each in runs}, None
    for event in py.events if runs else ():
        if isinstance(event, Trained):
            last = event
        elif not (
            (isinstance(event, Pass) and event in used) or (isinstance(event, Placed) and event.model in trained)
        ):
            model = getattr(event, "model", None)
            own = next((each for each in runs if each.model is model), runs[0])
            run = last if last and (last.model is model or model not in trained) else own
            _take(run, event, script, is_later=last is not None)
    for each in runs:
        _take_longest_answer(each, py)
        each.found.unknowns |= {name: (spot, "could change any setting") for name, spot in py.gaps.items()}
    return [each.found for each in runs]
