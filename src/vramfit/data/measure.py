"""Streams a data set through a tokenizer."""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from vramfit.data import cache as on_disk
from vramfit.data.columns import filled, shapes_of
from vramfit.data.layout import layout_of
from vramfit.data.lengths import Lengths, Preparation
from vramfit.data.lookup import find
from vramfit.data.names import Names, each_of, parts_by_key
from vramfit.data.rows import rows_of
from vramfit.data.samples import Sample, sample_of
from vramfit.data.sources import LocalFile, Source
from vramfit.data.tokenizer_files import TokenizerFiles
from vramfit.errors import VramfitError, quoted

if TYPE_CHECKING:
    from vramfit.data.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 1_000_000  # enough to keep the tokenizer's threads busy


@contextmanager
def reading(source: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VramfitError(f"Cannot read {source.path}: {error.strerror or error}.") from None
    except (EOFError, zlib.error) as error:
        raise VramfitError(f"{source.path} is not a whole gzip file ({error}).") from None


@contextmanager
def _opened(source: Source) -> Iterator[BinaryIO]:
    with reading(source), source.open() as file:
        if not sys.stderr.isatty():
            yield file
            return
        from rich import progress
        from rich.console import Console

        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        with progress.wrap_file(
            file, size, description="Tokenizing", console=Console(stderr=True), transient=True
        ) as shown:
            yield shown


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


def _measured(
    files: Sequence[Source], tokenizer: Callable[[], "Tokenizer"], preparation: Preparation, parts: Mapping[str, str]
) -> Lengths:
    tally, shapes, met = _Tally(tokenizer), dict[str, None](), set[str]()
    for source in files:
        with _opened(source) as file:
            for place, written in rows_of(layout_of(file, source.path), source.path, parts):
                with _naming(source.path, place):
                    row = filled(written, parts)
                    shapes[shapes_of(row)[0]] = None
                    met.update(key for key in parts if key in written or key.lower() in written)
                    if "input_ids" in row:
                        tally.count(_token_count(row["input_ids"]))
                        continue
                loaded = tokenizer()  # its own failure is no row's fault
                with _naming(source.path, place):
                    tally.add(sample_of(row, loaded, preparation))
    lengths = tally.lengths(next(iter(shapes), ""))
    if not (lengths.counts and lengths.longest):
        raise VramfitError(f"{files[0].path} holds no samples.")
    if absent := [key for key in parts if key not in met]:
        raise VramfitError(f"--columns names {quoted(absent[0])}, which no row of {files[0].path} has.")
    return lengths


@lru_cache(maxsize=16)
def _lengths_or_error(
    files: tuple[Source, ...], tokenizer_name: str, by_class: bool, preparation: Preparation, columns: str | None
) -> Lengths | str:
    """An error is a value here so that it is cached too: a search asks for one data set many times."""
    tokenizer_files = TokenizerFiles(tokenizer_name)

    @cache
    def tokenizer() -> "Tokenizer":
        from vramfit.data.tokenizer import Tokenizer

        return Tokenizer(tokenizer_files, by_class=by_class)

    try:
        entry = on_disk.entry_for(files, (by_class, preparation, columns))
        if lengths := on_disk.load(entry, tokenizer_files):
            return lengths
        lengths = _measured(files, tokenizer, preparation, parts_by_key(columns))
        if all(each == LocalFile.at(each.path) for each in files if isinstance(each, LocalFile)):  # none was rewritten
            on_disk.store(entry, tokenizer_files, lengths)
    except OSError as error:
        return f"Cannot read {error.filename}: {error.strerror}."
    except VramfitError as error:
        return str(error)
    return lengths


def lengths_of(
    names: Names,
    tokenizer_name: str,
    *,
    by_class: bool = True,
    preparation: Preparation | None = None,
    columns: str | None = None,
    evaluation: bool = False,
) -> Lengths:
    found = [find(name, evaluation=evaluation) for name in each_of(names)]
    files = tuple(file for each in found for file in each.files)
    wording = replace(preparation or Preparation(), fills_rows=False)  # which changes no sample's length
    lengths = _lengths_or_error(files, tokenizer_name, by_class, wording, columns)
    if isinstance(lengths, str):
        raise VramfitError(lengths)
    left_out = tuple(str(path) for each in found for path in each.left_out)
    return replace(lengths, left_out=left_out) if left_out else lengths
