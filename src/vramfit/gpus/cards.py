"""The table of known cards, and finding one by the name that people or drivers call it."""

import csv
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from vramfit.errors import VramfitError, quoted
from vramfit.gpus.architectures import Architecture, Runtime, architecture_of, capability_of
from vramfit.gpus.figures import figure
from vramfit.units import GIB, MIB

# Brands and form factors, which do not change a card's memory.
_NOISE = re.compile(
    r"nvidia|geforce|tesla|[rg]tx|generation|blackwell|(workstation|server) edition|max-q|pci-?e|sxm\d?|hbm\de?"
    r"|\bgpu\b|\bac\b|hpc|amd|radeon|instinct|\brx|\boam\b|\bvf\b|dual slot|graphics|pro(?=[ _-]?w\d)"
)
_MAC = re.compile(r"(?i)apple|\bi?mac|\bmps\b|\bmetal\b|\bmlx\b|^\s*m\d(?:[ _-]?(?:pro|max|ultra)|\b)")
_AMD = re.compile(r"(?i)amd|radeon|instinct|ryzen|gfx|\b(?:rx|mi)[ -]?\d|\b[wr]\d{4}|\dxt|\bxtx?\b")
NOT_ON_A_MAC = "vramfit cannot size a run on a Mac: MPS and MLX have kernels and an allocator of their own."
RATES = ("half_tflops", "fp32_tflops", "memory_gbps", "link_gbps")

# What drivers and shops call a card, by the key of its name here.
_OTHER_NAMES = {"gb10": "dgxspark", "spark": "dgxspark", "gh200480gb": "gh200", "h20141gb": "h203e"}
_OTHER_NAMES |= dict.fromkeys(("mi250xmi250", "mi250x128gb"), "mi250x")
_OTHER_NAMES |= dict.fromkeys(("8060s", "ryzenaimax395", "strixhalo128gb"), "strixhalo")
# What each notebook service lends for free.
_SERVICES = {"colab": ("T4", 1), "kaggle": ("T4", 2)}
_COUNTED = (
    re.compile(r"(?P<count>\d{1,6}) ?[x×] ?(?P<card>.+)", re.IGNORECASE),
    re.compile(r"(?P<card>.*\d.*?) ?[x×:] ?(?P<count>\d{1,6})", re.IGNORECASE),
)
# Those that people own or rent most, from the smallest up.
COMMON_CARDS = ("T4", "L4", "RTX 4090", "RTX 5090", "L40S", "A100-80GB", "H100-80GB", "H200")


@dataclass(frozen=True)
class Card:
    name: str
    architecture: Architecture
    target: str  # an AMD card's, such as gfx942
    total_bytes: int  # what cudaMemGetInfo reports on Linux
    context_bytes: int
    source: str
    context_source: str
    is_observed: bool  # the total; otherwise it is derived from the advertised size
    unified: bool  # the host has no memory of its own
    half_tflops: float  # dense, on tensor cores, with sums in fp32
    fp32_tflops: float
    memory_gbps: float
    l2_bytes: int  # 0 where it is not known
    link_gbps: float  # to another card, one way
    rates_source: str  # without one, the rates are 0 and no step is timed
    note: str  # what a user must know of this size. Such a card is never suggested

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.context_bytes

    @property
    def capability(self) -> tuple[int, int]:
        return self.architecture.capability

    @property
    def generation(self) -> str:
        return self.architecture.generation


@cache
def _rows() -> list[dict[str, str]]:
    with Path(__file__).with_name("cards.csv").open(encoding="utf-8", newline="") as table:
        return list(csv.DictReader(table))


def _target(row: dict[str, str]) -> str:
    return row["capability"] if row["capability"].startswith("gfx") else ""


def _architecture(row: dict[str, str]) -> Architecture:
    if target := _target(row):
        return architecture_of(capability_of(target), target)
    major, minor = row["capability"].split(".")
    return architecture_of((int(major), int(minor)))


@cache
def _rows_under(runtime: Runtime) -> list[dict[str, str]]:
    return [row for row in _rows() if _architecture(row).runtime == runtime]


def _bytes(gib: str) -> int:
    return round(float(gib) * GIB)


def _is_observed(row: dict[str, str]) -> bool:
    return bool(row["total_gib"]) and not row["source"].startswith("derived")


@cache
def assumed_context(architecture: Architecture) -> tuple[int, str]:
    """The bytes of a context that nobody has reported, and where the figure comes from."""
    generation = architecture.generation
    known = [row for row in _rows_under(architecture.runtime) if row["context_gib"]]
    kin = [row for row in known if _architecture(row).generation == generation]
    largest = max(_bytes(row["context_gib"]) for row in kin or known)
    return largest, f"assumed: the largest known of any {generation if kin else architecture.runtime.name} card"


def _total(row: dict[str, str]) -> tuple[int, str]:
    """Where nobody has reported it, the lowest share of the advertised size that the most alike cards have."""
    if row["total_gib"]:
        return _bytes(row["total_gib"]), row["source"]
    observed = [each for each in _rows_under(_architecture(row).runtime) if _is_observed(each)]
    kin = [each for each in observed if each["capability"] == row["capability"]] or observed
    alike = [each for each in kin if each["box_gib"] == row["box_gib"]] or kin
    share = min(float(each["total_gib"]) / float(each["box_gib"]) for each in alike)
    return int(share * _bytes(row["box_gib"])), f"derived, to err low: {share:.1%} of the {row['source']}"


def _card(row: dict[str, str]) -> Card:
    architecture, (total_bytes, source) = _architecture(row), _total(row)
    context_bytes, context_source = (
        (_bytes(row["context_gib"]), row["context_source"]) if row["context_gib"] else assumed_context(architecture)
    )
    if row["unified"]:
        context_bytes += figure("unified_system_bytes")
        context_source += ", with an assumed share for the operating system"
    return Card(
        name=row["name"],
        architecture=architecture,
        target=_target(row),
        total_bytes=total_bytes,
        context_bytes=context_bytes,
        source=source,
        context_source=context_source,
        is_observed=_is_observed(row),
        unified=bool(row["unified"]),
        l2_bytes=int(float(row["l2_mib"] or 0) * MIB),
        rates_source=row["rates_source"],
        note=row["note"],
        **{rate: float(row[rate] or 0) for rate in RATES},
    )


@cache
def all_cards() -> tuple[Card, ...]:
    return tuple(map(_card, _rows()))


@lru_cache(maxsize=512)
def _key(name: str) -> str:
    key = re.sub(r"[^a-z0-9]", "", _NOISE.sub("", name.lower()[:200])).replace("mobile", "laptop")
    return _OTHER_NAMES.get(key, key)


def _is_named(card: Card, key: str) -> bool:
    """By its model, with or without the size on the box."""
    model = _key(re.sub(r"\d+GB$", "", card.name))
    size = re.fullmatch(r"([1-9]\d*)(g|gb|gib)?", key.removeprefix(model))
    if size is None or not key.startswith(model):
        return key == model
    # The driver keeps up to a tenth of the advertised size, most of it for error correction.
    return 0.9 * int(size[1]) <= card.total_bytes / GIB <= int(size[1])


@lru_cache(maxsize=256)
def matching_cards(name: str) -> list[Card]:
    key = _key(name)
    return [card for card in all_cards() if _is_named(card, key)]


def counted(name: str) -> tuple[str, int | None]:
    """The card's name, and how many there are if it says so, as 2xT4, T4x2, H100:8 and kaggle do."""
    if name.lower() in _SERVICES:
        return _SERVICES[name.lower()]
    matches = (pattern.fullmatch(name[:200]) for pattern in _COUNTED)
    match = next((each for each in matches if each and matching_cards(each["card"])), None)
    if match and not int(match["count"]):
        raise VramfitError(f"--gpu {quoted(name)} is no GPU at all. Give a count of 1 or more.")
    return (match["card"], int(match["count"])) if match else (name, None)


def _model_number(name: str) -> str:
    match = re.search(r"(?<![a-z])[a-z]{0,2}\d+", _NOISE.sub(" ", name.lower()[:200]))
    return match[0] if match else name


def find_card(name: str) -> Card:
    cards = matching_cards(name)
    if len(cards) == 1:
        return cards[0]
    if cards:
        raise VramfitError(f"--gpu {quoted(name)} could be {' or '.join(card.name for card in cards)}. Say which.")
    if "," in name:
        raise VramfitError(
            f"--gpu {quoted(name)} is a list. Name one card here; `vramfit compare MODEL` takes several."
        )
    if _MAC.search(name[:200]):
        raise VramfitError(f"--gpu {quoted(name)} is a Mac. {NOT_ON_A_MAC} Name an NVIDIA or AMD card.")

    # A name that is one digit off is another card altogether, as an H200 is to an H20.
    near = [card.name for card in all_cards() if _model_number(card.name) == _model_number(name)]
    hint = f" Did you mean {' or '.join(near[:4])}?" if near else ""
    # --vram alone has an A100's kernels.
    kin = "name one of its family and " if _AMD.search(name[:200]) else ""
    raise VramfitError(
        f"--gpu {quoted(name)} is not a known card.{hint} `vramfit gpus` lists them; "
        f"for another, {kin}give its free memory with --vram."
    )
