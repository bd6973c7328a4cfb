"""What a script does with several cards when no launcher shares them out: a device_map, or DataParallel."""

from collections.abc import Mapping
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.trainers import trainer_named
from vramfit.trainers.common.key_lists import LOW
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.python.keywords import VISIBLE

IS_LAUNCHED = "is_launched"  # true under a launcher, false in one process, and absent where nothing says
_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def _prefix(keys: Keys) -> str:
    return "" if keys.has("loader") else "model_init_kwargs."


def _device_map(keys: Keys, reading: Reading, trainer: str) -> Any:
    """The script's, or that of the library which loads the model."""
    key = f"{_prefix(keys)}device_map"
    if keys.has(key) or keys.get(IS_LAUNCHED) is not False:
        return keys.get(key)
    if not keys.has("loader") and trainer == "trl":
        return "auto" if reading.behaviours.trl_splits_named_model and not keys.is_null(key) else None
    return trainer_named(trainer).own_device_map or None


def read_cards(keys: Keys, reading: Reading, trainer: str) -> None:
    gpus, strategy, record = reading.known("gpus", 1), reading.known("strategy"), trainer_named(trainer)
    key, device_map = f"{_prefix(keys)}device_map", _device_map(keys, reading, trainer)
    if gpus == 1 and device_map in _AUTOMATIC and strategy in (None, "single"):
        _read_max_memory(keys, reading, gpus)
    if gpus == 1 or reading.flags.get("strategy", "split") != "split":
        return
    is_shared_out = keys.get(IS_LAUNCHED) or strategy not in (None, "split")
    if is_shared_out:
        if device_map in _AUTOMATIC and keys.has("loader") and not record.own_device_map:
            reading.errs(key, LOW, "spreads each process's model over every card, which accelerate refuses to train")
        return
    visible = len(str(keys.get(VISIBLE)).split(",")) if keys.has(VISIBLE) else gpus
    if visible < gpus and (device_map in _AUTOMATIC or keys.has(IS_LAUNCHED)):
        raise keys.refuse(VISIBLE, f"the script sees only {visible} of the {gpus} cards. Check it for {visible}.")
    if device_map in _AUTOMATIC:
        reading.take("strategy", keys, key, "split")
        reading.take("device_map", keys, key, device_map)
        _read_max_memory(keys, reading, gpus)
        if record.own_device_map and not keys.has(key):
            reading.warnings.append(
                f"{record.title} is counted as filling one card before the next. Its newest releases plan a split of "
                'their own, which is not followed. device_map="balanced" is.'
            )
    elif isinstance(device_map, Mapping) and len(set(map(str, device_map.values()))) > 1:
        reading.divides(key, "places the modules by hand")
    elif record.own_device_map and isinstance(device_map, str) and not device_map.startswith("cuda"):
        reading.divides(key, "has the loader plan a split of its own")
    elif keys.has(IS_LAUNCHED) and not (strategy or record.bare_loop or record.own_device_map):
        if "dp" not in record.one_process(reading.behaviours):
            reading.rejects(record.title, 'several cards in one process. Set device_map="auto", or make one visible')
        reading.take("strategy", keys, IS_LAUNCHED, "dp")


def _read_max_memory(keys: Keys, reading: Reading, gpus: int) -> None:
    key = f"{_prefix(keys)}max_memory"
    if not isinstance(written := keys.get(key), Mapping):
        return
    sizes = {str(card): str(size).replace(" ", "") for card, size in written.items() if card not in ("cpu", "disk")}
    if gpus == 1 and "0" not in sizes:
        return
    if gpus > 1 and sizes.keys() != set(map(str, range(gpus))):
        raise keys.refuse(key, f"it must give a size for each of the {gpus} cards. Correct it, or --gpus.")
    reading.take("max_memory", keys, key, [sizes[str(card)] for card in range(gpus)])


def card_edits(options: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    key = f"{_prefix(keys)}device_map"
    is_automatic = keys.get(key) in _AUTOMATIC
    if options.get("strategy") == "split" or options.get("device_map"):
        return {key: options.get("device_map", "auto")} if "device_map" in options or not is_automatic else {}
    return {key: None} if is_automatic and options.get("strategy", "single") != "single" else {}
