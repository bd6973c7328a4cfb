"""Transformer-XL's AdaptiveEmbedding and ProjectedAdaptiveLogSoftmax, in which rarer words have narrower tables.

How many tokens fall in each cluster depends on the text. Words are taken to follow Zipf's law.
"""

from functools import cache
from itertools import pairwise
from math import ceil, log

from vramfit.memory.timeline import Dim, Shape
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.dims import count_at
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.network import Network
from vramfit.peak_model.layers.parameters import parameter_of
from vramfit.peak_model.layers.projections import embed


@cache
def _share_of(tokens: Shape, share: float) -> Dim:
    return Dim(lambda point: ceil(count_at(tokens, point) * share))


def _tokens_by_cluster(spec: ModelSpec, tokens: Shape) -> list[Dim]:
    ends = pairwise((0, *spec.vocab_cutoffs, spec.vocab_size))
    return [_share_of(tokens, log((end + 1) / (start + 1)) / log(spec.vocab_size + 1)) for start, end in ends]


def _table_role(cluster: int) -> str:
    return f"{cluster}.embed" if cluster else "embed"


def embed_by_cluster(network: Network, ids: Tensor) -> Tensor:
    tape, spec, before = network.tape, network.spec, network.before
    dtype = parameter_of(before["embed"]).dtype
    output = tape.new("embedding output", (*ids.shape, spec.model_dim), dtype)
    for cluster, rows in enumerate(_tokens_by_cluster(spec, ids.shape)):
        words = embed(before[_table_role(cluster)], tape.new("ids of one cluster", (rows,), "int64"))
        words = ops.linear("projected embedding", words, parameter_of(before[f"{cluster}.embed_projection"]))
        output = selection.add_rows(
            output, ops.cast(words, dtype), tape.new("positions of one cluster", (rows,), "int64")
        )
    return ops.scale("embedding output", output)


def adaptive_loss(network: Network, hidden: Tensor) -> Tensor:
    """Every token is scored against the first cluster, and a rarer one against its own too."""
    tape, spec, before, after = network.tape, network.spec, network.before, network.after
    scored = ops.clone(hidden, "shifted hidden states")
    losses = []
    for cluster, rows in enumerate(_tokens_by_cluster(spec, hidden.shape[:-1])):
        table, bias = parameter_of(before[_table_role(cluster)]), parameter_of(after[f"{cluster}.head"])
        if cluster:
            states = selection.rows_of("hidden states of one cluster", scored, tape.new("positions", (rows,), "int64"))
            projection = parameter_of(before[f"{cluster}.embed_projection"])
        else:  # one more logit for each of the other clusters
            states, projection = scored, parameter_of(after["head_dense"])
            shape = (spec.vocab_cutoffs[0] + len(spec.vocab_cutoffs), spec.model_dim)
            table = ops.concatenate("head weight", [table, parameter_of(after["cluster_head"])], shape)
        states = ops.linear("projected hidden states", states, ops.transposed(projection))
        logits = ops.autocast_to_fp32(ops.linear("logits", states, table, bias))
        scores = ops.saving_output("log-probabilities", logits)
        chosen = tape.new("labels", (*scores.shape[:-1], 1), "int64")
        losses.append(selection.gather("log-probabilities of the labels", scores, chosen, chosen.shape))
    return tape.apply("loss", (1,), "fp32", losses, selection.zeros_for)
