"""Lengths kept on disk, by the data's content, its preparation and the tokenizer's files. No sample is kept."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from vramfit import disk_cache
from vramfit.data.lengths import Lengths
from vramfit.data.sources import Source
from vramfit.data.tokenizer_files import TokenizerFiles

_MOST_ENTRIES = 256
_MOST_TOKENIZERS = 16  # in one entry


def entry_for(files: Sequence[Source], preparation: object) -> Path:
    facts = disk_cache.code_digest("data"), [(each.digest(), each.path.suffix) for each in files], preparation
    return disk_cache.folder("lengths") / f"{sha256(ascii(facts).encode()).hexdigest()}.lengths"


def _decoded(saved: Mapping[str, Any]) -> Lengths:
    whole = saved["with_unused"] and _decoded(saved["with_unused"])
    return Lengths(tuple(map(tuple, saved["counts"])), saved["shape"], tuple(saved["unused"]), whole)


def _encoded(lengths: Lengths) -> dict[str, Any]:
    whole = lengths.with_unused and _encoded(lengths.with_unused)
    return {"counts": lengths.counts, "shape": lengths.shape, "unused": lengths.unused, "with_unused": whole}


def load(entry: Path, tokenizer: TokenizerFiles) -> Lengths | None:
    """Only the tokenizer's files that were read are compared, so rows of tokens still need none."""
    for digests, saved in disk_cache.load(entry) or ():
        if all(tokenizer.digest(file) == digest for file, digest in digests.items()):
            return _decoded(saved)
    return None


def store(entry: Path, tokenizer: TokenizerFiles, lengths: Lengths) -> None:
    newest = {file: tokenizer.digest(file) for file in tokenizer.asked}, _encoded(lengths)
    disk_cache.store(entry, [newest, *(disk_cache.load(entry) or ())][:_MOST_TOKENIZERS], _MOST_ENTRIES)
