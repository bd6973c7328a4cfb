"""The calls of `generate` that a script makes itself, and the settings that decide how many rows they have."""

import math
import re
from dataclasses import dataclass

from vramfit.readers.scripts.python.machine import Call, Foreign, Machine
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.training.lengths import Tokens
from vramfit.readers.scripts.training.passes import rows_in
from vramfit.readers.scripts.training.script import Generated, Script, Tracked, given, within
from vramfit.readers.scripts.values import NONE, REST, UNKNOWN, Method, Unknown, Value, any_number_of, plain_or
from vramfit.trainers.common.worst_cases import generating

_COPIES = ("num_beams", "num_return_sequences")
_LIMITS = ("max_new_tokens", "max_length")
SIZING = ("batch_size", *_COPIES, *_LIMITS)  # the keywords that a pipeline keeps for its calls
_KEEPS_MORE = re.compile(r"output_|assistant|penalty_alpha|cache_impl")


@dataclass(eq=False, repr=False)
class Sampling(Foreign):
    """A GenerationConfig. Its fields are what the script set."""

    kind: str = "GenerationConfig"

    def attribute(self, py: Machine, name: str, spot: Spot) -> Value | None:
        usual = Method(Value(self), name) if name == "update" else Unknown(origin=f"transformers.{name}")
        return self.fields.get(name) or Value(usual)

    def method(self, py: Machine, name: str, call: Call) -> Value | None:
        if name == "update":
            for key, value in call.keywords.items():
                self.assign(py, key, value, call.spot)
            return UNKNOWN
        return Value(Sampling(fields=dict(self.fields))) if "copy" in name else None


def _new_tokens_in(named: dict[str, Value]) -> float:
    limits = (named.get(key, NONE) for key in _LIMITS)
    count = plain_or(next((each for each in limits if each.data is not None), Value(0)))
    return count if type(count) is int else math.inf


def piped(model: Tracked, usual: dict[str, Value], call: Call) -> Generated:
    """A pipeline's call. `usual` are the keywords that it was built with."""
    named = usual | call.keywords
    is_batched = any(named[key].data not in (1, None) for key in ("batch_size", *_COPIES) if key in named)
    new_tokens = _new_tokens_in(named)
    is_bounded = 0 < new_tokens < math.inf and not is_batched and not any(map(_KEEPS_MORE.match, named))
    worst = generating(int(new_tokens)) if is_bounded else None
    return Generated(model, call.name, call.spot, is_batched, worst, new_tokens)


def generated(script: Script, model: Tracked, usual: Value, call: Call) -> Generated:
    """`usual` is the model's own config. There is no worst case unless the rows are known, and only a cache is kept."""
    config = call.keywords.get("generation_config", NONE)
    sampling = given(usual if config.data is None else config, Sampling)
    named = (sampling.fields if sampling else {REST: any_number_of([])}) | call.keywords
    found = within(call.values, Tokens)
    if not found and call.name.endswith("fast_generate"):  # vLLM takes texts, and has its cache already
        return Generated(model, call.name, call.spot, is_batched=False)
    rows = plain_or(rows_in(script, found, call.spot))
    copies = [plain_or(named.get(key) or named.get(REST) or Value(1)) for key in _COPIES]
    if not all(type(each) is int for each in (rows, *copies)):
        return Generated(model, call.name, call.spot, is_batched=True)
    rows *= max(copies)
    new_tokens = _new_tokens_in(named)
    worst = generating(int(new_tokens) if 0 < new_tokens < math.inf else None, rows)
    keeps_more = any(map(_KEEPS_MORE.match, named))
    return Generated(model, call.name, call.spot, rows > 1, None if keeps_more else worst, new_tokens)
