"""Streams a data set through a tokenizer."""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from vramfit.data.columns import filled, shapes_of
from vramfit.data.layout import layout_of
from vramfit.data.lengths import Lengths, Preparation
from vramfit.data.rows import rows_of
from vramfit.data.samples import Sample, sample_of
from vramfit.errors import VramfitError
from vramfit.files import protect

if TYPE_CHECKING:
    from vramfit.data.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 1_000_000  # enough to keep the tokenizer's threads busy


def _opened(path: Path) -> AbstractContextManager[BinaryIO]:
    if not sys.stderr.isatty():
        return path.open("rb")
    from rich import progress
    from rich.console import Console

    return progress.open(path, "rb", description="Tokenizing", console=Console(stderr=True), transient=True)


class _Tally:
    """Counts samples by length, and tokenizes many at a time."""

    def __init__(self, tokenizer: Callable[[], "Tokenizer"]) -> None:
        self._tokenizer = tokenizer
        self._counts: Counter[int] = Counter()
        self._counts_with_unused: Counter[int] = Counter()
        self._unused: Counter[str] = Counter()  # the most tokens that each column held
        self._waiting: list[Sample] = []
        self._characters = 0

    def count(self, length: int, unused: int = 0) -> None:
        self._counts[length] += 1
        self._counts_with_unused[length + unused] += 1

    def add(self, sample: Sample) -> None:
        self._waiting.append(sample)
        self._characters += 1 + sum(len(text.words) for text in sample.texts) + sum(map(len, sample.unused.values()))
        if self._characters > _CHARACTERS_AT_ONCE:
            self._tokenize()

    def _tokenize(self) -> None:
        def lengths(texts: Iterable[str], *, add_special: bool = False) -> Iterator[int]:
            yield from self._tokenizer().lengths(list(texts), add_special=add_special)

        texts = [text for sample in self._waiting for text in sample.texts]
        chats = lengths(text.words for text in texts if text.is_chat)
        plain = lengths((text.words for text in texts if not text.is_chat), add_special=True)
        others = lengths(words for sample in self._waiting for words in sample.unused.values())
        for sample in self._waiting:
            unused = Counter({column: next(others) for column in sample.unused})
            self._unused |= unused
            self.count(max(next(chats if text.is_chat else plain) for text in sample.texts), unused.total())
        self._waiting, self._characters = [], 0

    def lengths(self, shape: str) -> Lengths:
        self._tokenize()
        counts, with_unused = (tuple(sorted(each.items())) for each in (self._counts, self._counts_with_unused))
        columns = tuple(column for column, _ in self._unused.most_common())
        return Lengths(counts, shape, columns, Lengths(with_unused, shape) if columns else None)


def _token_count(ids: object) -> int:
    """A tokenizer that returns tensors leaves a batch of one around the ids."""
    ids = ids[0] if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list) else ids
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, float}:
        raise VramfitError("input_ids must hold a list of numbers.")
    return len(ids)


@contextmanager
def _naming(path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except VramfitError as error:
        raise VramfitError(f"{path}, {place}: {error}") from None


def _measured(file: BinaryIO, path: Path, tokenizer: Callable[[], "Tokenizer"], preparation: Preparation) -> Lengths:
    tally, first_shape = _Tally(tokenizer), ""
    for place, written in rows_of(layout_of(file, path), path):
        with _naming(path, place):
            row = filled(written)
            first_shape = first_shape or shapes_of(row)[0]
            if "input_ids" in row:
                tally.count(_token_count(row["input_ids"]))
                continue
        loaded = tokenizer()  # its own failure is no row's fault
        with _naming(path, place):
            tally.add(sample_of(row, loaded, preparation))
    lengths = tally.lengths(first_shape)
    if not (lengths.counts and lengths.longest):
        raise VramfitError(f"{path} holds no samples.")
    return lengths


@lru_cache(maxsize=16)
def _lengths_or_error(
    path: Path, tokenizer_name: str, by_class: bool, preparation: Preparation, state: object
) -> Lengths | str:
    """An error is a value here so that it is cached too: a search asks for one data set many times."""

    @cache
    def tokenizer() -> "Tokenizer":
        from vramfit.data.tokenizer import Tokenizer

        return Tokenizer(tokenizer_name, by_class=by_class)

    try:
        with _opened(path) as file:
            return _measured(file, path, tokenizer, preparation)
    except OSError as error:
        return f"Cannot read {path}: {error.strerror or error}."
    except (EOFError, zlib.error) as error:
        return f"{path} is not a whole gzip file ({error})."
    except VramfitError as error:
        return str(error)


def lengths_of(
    dataset: str, tokenizer_name: str, *, by_class: bool = True, preparation: Preparation | None = None
) -> Lengths:
    path = Path(os.path.expanduser(dataset))
    if not os.path.isfile(path):
        cause = "it is a folder" if os.path.isdir(path) else "there is no such file"
        raise VramfitError(f"--dataset {dataset}: {cause}. Name a local JSON Lines, JSON, CSV or Parquet file.")
    protect(path)
    status = path.stat()
    state = (status.st_ino, status.st_size, status.st_mtime_ns)
    wording = replace(preparation or Preparation(), fills_rows=False)  # which changes no sample's length
    found = _lengths_or_error(path, tokenizer_name, by_class, wording, state)
    if isinstance(found, str):
        raise VramfitError(found)
    return found
