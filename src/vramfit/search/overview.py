"""`vramfit --gpu CARD`: the largest current model of each main family that the card trains, by method."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from vramfit.errors import VramfitError
from vramfit.gpus.capacity import capacity_for
from vramfit.models.catalog import bundled_model
from vramfit.models.weights.modules import count_parameters
from vramfit.options.layering import applies
from vramfit.result import Estimate, Overview
from vramfit.search.planner import LEAN_TRAINERS, METHODS, USUAL_LENGTH, Planner

_LEAST_BYTES = {"qlora": 0.5, "lora": 2, "full": 4}  # for each parameter: its weight, and in full its gradient
# The newest model of each size, the largest first.
FAMILIES = {
    "Llama": (
        *("meta-llama/Llama-4-Maverick-17B-128E-Instruct", "meta-llama/Llama-4-Scout-17B-16E-Instruct"),
        *("meta-llama/Llama-3.3-70B-Instruct", "meta-llama/Llama-3.1-8B"),
        *("meta-llama/Llama-3.2-3B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"),
    ),
    "Qwen": (
        *("Qwen/Qwen3.5-397B-A17B", "Qwen/Qwen3.5-122B-A10B", "Qwen/Qwen3.5-35B-A3B", "Qwen/Qwen3.5-27B"),
        *("Qwen/Qwen3-14B", "Qwen/Qwen3.5-9B", "Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-2B", "Qwen/Qwen3.5-0.8B"),
        "Qwen/Qwen3-0.6B",
    ),
    "Gemma": (
        *("google/gemma-4-31B", "google/gemma-4-26B-A4B", "google/gemma-4-12B-it", "google/gemma-4-E4B-it"),
        *("google/gemma-4-E2B-it", "google/gemma-3-4b-it", "google/gemma-3-1b-pt", "google/gemma-3-270m"),
    ),
    "Mistral": (
        *("mistralai/Mistral-Medium-3.5-128B", "mistralai/Mistral-Small-4-119B-2603"),
        *("mistralai/Mistral-Small-3.1-24B-Instruct-2503", "mistralai/Ministral-3-14B-Instruct-2512"),
        *("mistralai/Ministral-3-8B-Instruct-2512", "mistralai/Ministral-3-3B-Reasoning-2512"),
    ),
    "gpt-oss": ("openai/gpt-oss-120b", "openai/gpt-oss-20b"),
}


class _Search:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given, self.model = given, cache(bundled_model)
        self.refusals: list[VramfitError] = []
        self.is_answered = False  # some run was not refused

    def _is_small_enough(self, name: str, method: str) -> bool:
        """By its parameters alone, which spares resolving the options for most models."""
        given, spec = self.given, self.model(name).spec
        assert spec
        free = capacity_for(given.get("gpu"), given.get("test_set_gpu_mem_capacity")).free_bytes or 0
        return "cpu_offload" in given or count_parameters(spec) * _LEAST_BYTES[method] <= free * given.get("gpus", 1)

    def _runs(self, family: str, method: str) -> Iterator[tuple[str, dict[str, Any]]]:
        kept = {name: value for name, value in self.given.items() if applies(name, method)}
        length = {} if "completion_len" in kept else {"sequence_len": USUAL_LENGTH}
        names = FAMILIES[family]
        for name in names[bisect_left(names, True, key=lambda name: self._is_small_enough(name, method)) :]:
            for trainer in [kept["trainer"]] if "trainer" in kept else LEAN_TRAINERS:
                yield name, length | kept | {"method": method, "trainer": trainer}

    def largest(self, family: str, method: str, *, verdict_only: bool) -> Estimate | None:
        """At the smallest batch. The plan of that model may find room for a larger one."""
        for name, options in self._runs(family, method):
            try:
                planner = Planner(replace(self.model(name), offline=True), options, smallest_batch=True)
                row = planner.first_to_fit(planner.wanted_lengths(), may_offload="cpu_offload" in options)
            except VramfitError as error:
                self.refusals.append(error)
                continue
            self.is_answered = True
            if row and (estimate := row.estimate(verdict_only=verdict_only)).verdict == "fits":
                return estimate
        return None


def overview(given: Mapping[str, Any], *, verdict_only: bool = False) -> Overview:
    """`given` holds parsed options, which hold for every model."""
    search, methods = _Search(given), [given["method"]] if "method" in given else METHODS
    cells = ((family, method) for family in FAMILIES for method in methods)
    found = [
        (family, each)
        for family, method in cells
        if (each := search.largest(family, method, verdict_only=verdict_only))
    ]
    if search.refusals and not search.is_answered:
        raise search.refusals[0]
    return Overview(models=tuple(each for _, each in found), families=tuple(family for family, _ in found))
