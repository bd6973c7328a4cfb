"""How long a data set's samples are, and the batches that they make."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import ceil


@dataclass(frozen=True)
class Preparation:
    """How a trainer makes its rows, where that differs from TRL's way."""

    as_chat: bool = False  # a prompt and an answer of plain text go through the chat template
    keeps_thinking: bool = False  # of earlier turns, which a model's own template may drop
    default_system: str = ""  # for a conversation that has none
    fills_rows: bool = False  # it pads or joins them to the full length


@dataclass(frozen=True)
class Summary:
    samples: int
    tokens: int
    median_len: int
    p99_len: int
    longest_len: int
    truncated_share: float  # of the samples


@dataclass(frozen=True, eq=False)
class Lengths:
    """A histogram, so its size does not grow with the data. A pair counts as its longer answer."""

    counts: tuple[tuple[int, int], ...]  # each length with its number of samples, shortest first
    shape: str  # of the first row: messages, conversations, text, prompt, alpaca, pairs or input_ids
    unused: tuple[str, ...] = ()  # the long columns that are no part of a sample, longest first
    with_unused: "Lengths | None" = None  # the lengths, were those a part
    left_out: tuple[str, ...] = ()  # the files of its folders that belong to other splits

    @cached_property
    def samples(self) -> int:
        return sum(count for _, count in self.counts)

    @property
    def longest(self) -> int:
        return self.counts[-1][0]

    def _cumulative(self) -> Iterator[tuple[int, int]]:
        return zip((length for length, _ in self.counts), accumulate(count for _, count in self.counts), strict=True)

    def quantile(self, share: float) -> int:
        """The shortest length that holds this share of the samples."""
        return next(length for length, held in self._cumulative() if held >= ceil(round(share * self.samples, 6)))

    def tokens(self, limit: int) -> int:
        """Once the samples are cut off at `limit`."""
        return sum(min(length, limit) * count for length, count in self.counts)

    def tokens_of_longest(self, samples: int, limit: int) -> int:
        total = 0
        for length, count in reversed(self.counts):
            total, samples = total + min(length, limit) * min(count, samples), samples - count
            if samples <= 0:
                break
        return total

    def usual_padded_length(self, batch: int, limit: int) -> int:
        """The mean, over shuffled batches, of a batch's longest sample."""
        mean = below = 0.0
        for length, held in self._cumulative():
            all_within = (held / self.samples) ** batch
            mean, below = mean + min(length, limit) * (all_within - below), all_within
        return max(1, round(mean))

    def summary(self, limit: int) -> Summary:
        cut = sum(count for length, count in self.counts if length > limit)
        quantiles = self.quantile(0.5), self.quantile(0.99)
        return Summary(self.samples, self.tokens(self.longest), *quantiles, self.longest, cut / self.samples)
