"""Which trainer a file is for."""

from vramfit.documents.document import Document
from vramfit.errors import VramfitError, either
from vramfit.trainers import DIALECT_NAMES, dialect_named
from vramfit.trainers.common.config_format import Dialect
from vramfit.trainers.common.key_lists import known_keys
from vramfit.trainers.launch.configs import is_accelerate, is_deepspeed


def _refuse_companion(document: Document) -> None:
    for name, title, found in (("accelerate", "accelerate", is_accelerate), ("deepspeed", "DeepSpeed", is_deepspeed)):
        if found(document):
            raise VramfitError(
                f"{document.path} is {title}'s file, which names no model or run. "
                f"Check the training file that goes with it, and add --{name} {document.path}."
            )


def recognise(document: Document) -> Dialect:
    """By the key that names the model, and then by the keys that only one of the trainers has."""
    keys, dialects = set(document.values), [dialect_named(name) for name in DIALECT_NAMES]
    if "peft_type" in keys:
        return dialect_named("peft")
    naming = [each for each in dialects if each.model_key in keys]
    if len(naming) == 1:
        return naming[0]
    if not naming:
        _refuse_companion(document)
    candidates = naming or [each for each in dialects if each.describes_run]
    own = {each.name: set().union(*map(known_keys, each.key_lists)) for each in candidates}
    keys -= known_keys("training_arguments")
    votes = {
        name: len(keys & known - set().union(*(own[other] for other in own if other != name)))
        for name, known in own.items()
    }
    best, second = sorted(votes, key=votes.__getitem__, reverse=True)[:2]
    if votes[best] > votes[second] and (naming or votes[best] > 1):
        return dialect_named(best)
    if "trl" in own and naming and not votes[best]:  # the others cannot train without a data key of their own
        return dialect_named("trl")
    cause = f"its keys could be those of {either(each.title for each in naming)}" if naming else "no key names a model"
    raise VramfitError(
        f"{document.path} is not recognised as a file of TRL, Axolotl, LLaMA-Factory or peft: {cause}. "
        "Name the trainer with --from."
    )
