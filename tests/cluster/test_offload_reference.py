"""Results of Elixir's own code. test_chunks.py holds the twins."""

import pytest

from vramfit.cluster.offload.chunks import count_loads, moves_of, search
from vramfit.cluster.offload.rates import cache_benefit, elixir_rates, state_benefit, state_factor


def test_search_cases(offload_reference):
    keys = ("parameter_sizes", "access_steps", "capacity", "min_chunk_size", "max_chunk_size", "interval")
    for case in offload_reference["search_cases"]:
        choice = search(*(case[key] for key in keys), prefetch=case["overlap"])
        found = choice and {
            "chunk_size": choice.packing.chunk_size,
            "blocks": choice.blocks,
            "chunks": choice.packing.chunks,
            "waste": choice.packing.waste,
            "moves": moves_of(choice.loads),
            "moved_elements": moves_of(choice.loads) * choice.packing.chunk_size,
        }
        assert found == case["elixir_result" if case["elixir_outcome"] == "ok" else "corrected_result"], case["name"]


def test_move_counts(offload_reference):
    for case in offload_reference["move_count_cases"]:
        assert moves_of(count_loads(case["chunk_steps"], case["blocks"])) == case["moves"]


def test_rates(offload_reference):
    for case in offload_reference["rate_cases"]:
        gpus, *rates = case.values()
        assert list(elixir_rates(gpus)) == pytest.approx(rates, abs=1e-4)


def test_priorities(offload_reference):
    for case in offload_reference["priority_cases"]:
        rates, width = elixir_rates(case["gpus"]), case["parameter_bytes"]
        factor = state_factor(width, 2 if "Adam" in case["setup"] else 1)
        cache, state = cache_benefit(rates, width), state_benefit(rates, width, factor, case["gpus"])
        assert (factor, cache > state) == (case["state_factor"], case["cache_first"])
        assert [cache, state] == pytest.approx([case["cache_benefit"], case["placement_benefit"]], abs=1e-6)
