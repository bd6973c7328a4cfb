"""Tensors that a script puts on the card, or keeps there, beside its models. None of them is counted."""

import math
import os
import re

from vramfit.readers.scripts.python.machine import Call, Machine
from vramfit.readers.scripts.surroundings.disk import Disk
from vramfit.readers.scripts.training.models import models_on_card
from vramfit.readers.scripts.training.passes import LOGITS, Output
from vramfit.readers.scripts.training.script import Script, given, held, origin_of
from vramfit.readers.scripts.values import NONE, Unknown, Value, is_list, plain_or
from vramfit.units import MIB

_LARGE = 16 * MIB  # elements. Smaller tensors are a script's own bookkeeping
_MAKES = re.compile(r"torch\.(empty|zeros|ones|randn?|full|nn\.(Embedding|Linear))")
_BOOKKEEPING = re.compile(r"training_args\.bin|rng_state|scheduler\.pt|scaler\.pt")  # Trainer's small files
_TAKES_MEMORY = re.compile(r"faiss\.\w*[Gg]pu(?<!num_gpu)\w*|(jax\.(numpy|random)|cupy|cudf|cuml)\..*")
_LOADED = "torch.load"
_FROM_A_FILE = "puts a file's tensors on the card, which are not counted"


def _is_off_the_card(place: Value) -> bool:
    return plain_or(place, "cuda") in ("cpu", "meta")


def _offloads(keyword: tuple[str, Value]) -> bool:
    """To the card, in llama.cpp or ONNX Runtime."""
    name, value = keyword
    if name == "providers":
        return bool(re.search("(CUDA|Tensorrt|ROCM)Execution", str(plain_or(value))))
    return name == "n_gpu_layers" and plain_or(value) != 0


def _is_small(disk: Disk, name: Value, call: Call) -> bool:
    path = disk.locate(name)
    if path and os.path.isfile(path) and not disk.is_written(path):
        return os.path.getsize(path) < _LARGE
    return bool(_BOOKKEEPING.search(f"{path} {call.spot.text}"))


def _loads_to_the_card(disk: Disk, dotted: str, call: Call) -> bool:
    if dotted in (_LOADED, "torch.jit.load"):  # without a place, each tensor goes back to where it was saved from
        place = call.named("f", "map_location").get("map_location", NONE)
        return not (_is_off_the_card(place) or _is_small(disk, call.first("f"), call))
    if dotted in ("safetensors.torch.load_file", "safetensors.safe_open"):
        named = call.named("filename", *["framework"] * dotted.endswith("open"), "device")
        return not (
            _is_off_the_card(named.get("device", Value("cpu"))) or _is_small(disk, call.first("filename"), call)
        )
    place = call.first("device")
    is_a_type = re.match(r"torch\.(b?float|u?int|long|half|bool)", origin_of(place))
    return dotted == f"{_LOADED}.cuda" or (dotted == f"{_LOADED}.to" and not (is_a_type or _is_off_the_card(place)))


def of_tensors(py: Machine, script: Script, disk: Disk, dotted: str, call: Call) -> Value | None:
    if _MAKES.fullmatch(dotted):
        sizes = plain_or(call.first("size")) if is_list(call.first("size").data) else [*map(plain_or, call.arguments)]
        if sizes and all(type(each) is int for each in sizes) and math.prod(sizes) >= _LARGE:
            script.doubt(py, dotted, call.spot, "makes a large tensor, which is not counted")
    elif _TAKES_MEMORY.fullmatch(dotted) or any(map(_offloads, call.keywords.items())):
        script.doubt(
            py, dotted.partition(".")[0] or call.name, call.spot, "takes memory on the card, which is not counted"
        )
    elif _loads_to_the_card(disk, dotted, call):
        script.doubt(py, dotted, call.spot, _FROM_A_FILE)
    elif re.fullmatch(r"torch\.(from_numpy|(as_)?tensor)", dotted) and origin_of(call.first("data")) == "numpy.load":
        if not _is_off_the_card(call.keywords.get("device", Value("cpu"))):
            script.doubt(py, dotted, call.spot, _FROM_A_FILE)
        return Value(Unknown(origin=_LOADED))
    return None


def note_kept(py: Machine, script: Script, call: Call) -> None:
    """Of `append`. A classifier's logits are a few numbers for each row."""
    value = call.first("object")
    output = given(value, Output)
    is_logits = re.fullmatch(rf"{LOGITS}(\.(detach|float|clone))*", origin_of(value))
    if is_logits or (output and not (output.is_loss or output.own)):
        loaders = [str(each.get("loader")) for each in models_on_card(held(py))]
        if not all(each.endswith("SequenceClassification") for each in loaders):
            script.doubt(py, call.name, call.spot, "keeps logits on the card, which are not counted")
