"""Which cards the environment lets a program see."""

from collections.abc import Mapping

from vramfit.readers.scripts.found import Found
from vramfit.readers.scripts.values import Value, plain_or
from vramfit.trainers.python.keywords import VISIBLE

_VARIABLES = ("HIP_VISIBLE_DEVICES", VISIBLE, "ROCR_VISIBLE_DEVICES")


def visible_variable(environment: Mapping[str, object]) -> str:
    """As in torch.cuda._parse_visible_devices: HIP's overrides CUDA's, and both pick from ROCR's."""
    return next((name for name in _VARIABLES if name in environment), VISIBLE)


def put_visible(found: Found, environment: Mapping[str, Value]) -> None:
    name = visible_variable(environment)
    found.put(VISIBLE, environment.get(name), name)


def fewer_visible(found: Found, gpus: int) -> int | None:
    """How many of the machine's `gpus` the run sees, if it is known to hide some."""
    entry = found.entries.get(VISIBLE)
    cards = str(plain_or(entry.value, "")).split(",") if entry else []
    return len(cards) if 0 < len(cards) < gpus and not {"", "-1", "all"} & {*cards} else None
