"""Context parallelism against the real libraries, and against published runs."""

import subprocess
import sys
from pathlib import Path

import pytest

from vramfit import estimate

RING = """
from benchmarks import context_parallel
for options in ({}, {"kv_heads": 8, "batch_size": 2, "method": "lora"}):
    errors = context_parallel.errors(context_parallel.job_for("fsdp2", 4, checkpointing=True, **options))
    assert max(map(abs, errors.values())) < 0.02, errors
"""
ULYSSES = """
from benchmarks import context_parallel, zero
with zero.fullest_rank("3"):
    errors = context_parallel.errors(context_parallel.job_for("zero3", 4, method="lora", checkpointing=False))
assert max(map(abs, errors.values())) < 0.02, errors
"""


@pytest.mark.slow
@pytest.mark.parametrize("code", [RING, ULYSSES], ids=["PyTorch's ring attention", "DeepSpeed's Ulysses"])
def test_every_phase_is_within_2_percent_of_the_real_library(code):
    """In a process of its own: DeepSpeed keeps its groups, and the ring's peaks vary with what ran before."""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True, timeout=300)


@pytest.mark.parametrize(
    ("model", "published"),
    [("8B", 56.2), pytest.param("0.6B", 27.9, marks=pytest.mark.xfail(strict=True, reason="27% low, unexplained"))],
)
def test_a_million_tokens_on_one_node(model, published):
    """From huggingface/trl#6845. Its GB are taken as GiB."""
    run = {"gpu": "8xH100", "trainer": "trl", "method": "full", "checkpointing": "offloaded", "padded": False}
    found = estimate(f"Qwen/Qwen3-{model}", context_parallel=8, sequence_len=2**20, **run)
    assert found.peak_bytes / 2**30 == pytest.approx(published, rel=0.02)
