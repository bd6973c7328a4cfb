"""The most that a setting which is not modelled can cost, by the key that turns it on."""

from collections.abc import Iterator

from vramfit.doubt import Extra, Worst
from vramfit.options.workload import RunSizes
from vramfit.units import ITEM_BYTES

_FP32 = ITEM_BYTES["fp32"]


def _graph_pool(sizes: RunSizes) -> Iterator[Extra]:
    """Inductor's partitioner saves no more than eager autograd, whose choice is one of its cuts.

    But CUDA graphs keep their pool between steps, where no other tensor can use it, and a compiled backward returns
    all its gradients at once. Both are at most what the passes make.
    """
    yield Extra("the passes' tensors again, in the CUDA graphs' pool", sizes.passing_bytes)


def _resizing_copies(sizes: RunSizes) -> Iterator[Extra]:
    """resize_token_embeddings takes the covariance of the old rows, to draw the new ones."""
    spec = sizes.job.model.spec
    assert spec
    table = spec.vocab_size * spec.model_dim
    yield Extra("the resized table", table * ITEM_BYTES[sizes.job.run.dtype], while_loading=True)
    yield Extra("the old one in fp32, and centred", 2 * table * _FP32, while_loading=True)


COMPILED = Worst("torch.compile is not followed", tensors=_graph_pool)
RESIZED = Worst("the vocabulary may be resized", tensors=_resizing_copies)

WORST_CASES = dict.fromkeys(
    ("torch_compile", "torch_compile_backend", "torch_compile_mode", "torchdynamo", "dynamo_config.dynamo_backend"),
    COMPILED,
)
