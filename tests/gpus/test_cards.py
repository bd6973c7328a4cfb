import csv

import pytest

from vramfit.errors import VramfitError
from vramfit.gpus.capacity import Capacity, capacity_for
from vramfit.gpus.cards import all_cards, find_card
from vramfit.units import GIB


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("RTX 4090", ["rtx4090", "4090", " rtx-4090 ", "NVIDIA GeForce RTX 4090", "4090 24GB"]),
        ("A100-80GB", ["a100 80gb", "A100_80G", "a100-80", "NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"]),
        ("A100-40GB", ["NVIDIA A100-PCIE-40GB"]),
        ("H100-80GB", ["h100", "NVIDIA H100 80GB HBM3", "H100 SXM"]),
        ("T4", ["Tesla T4", "t4 16gb"]),
        ("A10", ["NVIDIA A10", "a10 24gb"]),
        ("A10G", ["a10g"]),
        ("P100", ["Tesla P100-PCIE-16GB"]),
        ("RTX 3060 12GB", ["3060"]),
        ("RTX 4060 Ti 16GB", ["4060ti 16g"]),
        ("RTX 6000 Ada", ["NVIDIA RTX 6000 Ada Generation"]),
        ("RTX PRO 6000", ["NVIDIA RTX PRO 6000 Blackwell Server Edition"]),
    ],
)
def test_spellings(name, spellings):
    assert {find_card(spelling).name for spelling in spellings} == {name}


def test_every_card_is_found_by_its_own_name_and_has_sources():
    for card in all_cards():
        assert find_card(card.name) is card
        assert card.source and card.context_source
        assert 0 < card.context_bytes < (10 if card.unified else 1) * GIB


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("A100", "could be A100-40GB or A100-80GB"),
        ("4060 Ti", "could be RTX 4060 Ti 8GB or RTX 4060 Ti 16GB"),
        ("RTX 4090 Ti", "Did you mean RTX 4090"),
        # Each is a different card from the one whose name it starts with.
        ("RTX 3060 8GB", "not a known card"),
        ("RTX 2050 Laptop GPU", "not a known card"),
        ("A2000", "not a known card"),
        ("4090,A100-80GB", "`vramfit compare MODEL` takes several"),
        ("", "--vram"),
        ("T4 " + "9" * 10_000, "not a known card"),
    ],
    ids=lambda value: value[:20],
)
def test_unclear_names_are_explained(name, message):
    with pytest.raises(VramfitError, match=message):
        find_card(name)


def test_an_unknown_context_is_the_largest_of_its_generation():
    assert find_card("L40S").context_bytes == find_card("RTX 4090").context_bytes > find_card("L4").context_bytes
    others = [card.context_bytes for card in all_cards() if not (card.unified or card.target)]
    assert find_card("V100-16GB").context_bytes == max(others)


def test_a_card_gives_its_total_less_its_context():
    capacity = capacity_for("t4", None)
    assert (capacity.origin, capacity.card, capacity.capability) == ("table", "T4", (7, 5))
    assert capacity.free_bytes == pytest.approx((14.56 - 0.13) * GIB, abs=1)


def test_a_simulated_size_keeps_the_named_cards_kernels():
    assert capacity_for(None, 8 * GIB) == Capacity("simulated", 8 * GIB, None, (8, 0))
    assert capacity_for("T4", 8 * GIB) == Capacity("simulated", 8 * GIB, "T4", (7, 5))


def test_the_table_agrees_with_the_reference(shared):
    for row in csv.DictReader((shared / "reference/gpus.csv").read_text().splitlines()):
        card = find_card(row["name"])
        assert card.total_bytes == round(float(row["torch_total_gib"]) * GIB)
        assert "{}.{}".format(*card.capability) == row["compute_capability"]


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("H20", "H20"),
        ("NVIDIA H20-3e", "H20-3e"),
        ("NVIDIA GB10", "DGX Spark"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090 Laptop"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA A800-SXM4-80GB", "A800-80GB"),
    ],
)
def test_a_drivers_name_finds_its_card(written, name):
    assert find_card(written).name == name


@pytest.mark.parametrize("name", ["H30", "H2", "A1000", "L2", "MI308X", "RTX 4099"])
def test_another_card_is_never_suggested(name):
    with pytest.raises(VramfitError) as refusal:
        find_card(name)
    assert "Did you mean" not in str(refusal.value)


def test_a_derived_size_errs_low_and_says_so():
    assert len(all_cards()) >= 70 and all(bool(card.rates_source) == (card.half_tflops > 0) for card in all_cards())
    assert all(card.rates_source for card in all_cards() if not card.target)
    assert find_card("A800-80GB").total_bytes <= find_card("A100-80GB").total_bytes
    assert all(card.is_observed != card.source.startswith("derived") for card in all_cards())
