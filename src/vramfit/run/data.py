"""What a data set leaves open about a job's lengths."""

from collections.abc import Iterator
from dataclasses import replace

from vramfit.doubt import Doubt
from vramfit.errors import quoted
from vramfit.run.job import Job


def data_doubts(job: Job) -> Iterator[Doubt]:
    data = job.data
    if data is None:
        return
    sets_prompt = job.objective.generates and job.run.prompt_len == data.longest
    if sets_prompt and job.run.full_rows:
        yield Doubt("prompt_len", "The prompts may be longer than the data set shows. Give --prompt-len.")
    if not (whole := data.with_unused):
        return
    if whole.longest > data.longest if sets_prompt else replace(job, data=whole).point != job.point:
        yield Doubt(
            "dataset",
            f"The lengths leave out the data's {quoted(', '.join(data.unused))}, with which a sample has up to "
            f"{whole.longest:,} tokens. Join that to the sample, or remove it if it is not trained on.",
        )
