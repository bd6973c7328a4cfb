"""Other ways to make the query, key and value: Gemma 4's, DeepSeek's latent one, and the cache."""

from vramfit.memory.lifetimes import keep_alive
from vramfit.models.spec import ModelSpec
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.attention.functions import attend
from vramfit.peak_model.layers.attention.heads import split_heads
from vramfit.peak_model.layers.attention.rotary import by_halves, rotate
from vramfit.peak_model.layers.network import Group
from vramfit.peak_model.layers.norms import normalize, normalize_unscaled
from vramfit.peak_model.layers.positions import Positions
from vramfit.peak_model.layers.projections import project


def cached(positions: Positions, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """DynamicCache concatenates each onto an empty tensor."""
    if positions.cache is None:
        return k, v
    behaviours = k.tape.behaviours
    if behaviours.cache_copies_first_states:
        upcasts = v.dtype != k.dtype and behaviours.cache_gives_values_key_dtype
        k, v = ops.clone(k, "cached key"), ops.cast(v, k.dtype) if upcasts else ops.clone(v, "cached value")
    positions.cache += k.storage, v.storage
    return k, v


def scaled_by_position(q: Tensor, *, wide: bool) -> Tensor:
    scales = q.tape.new("scale of each position", (q.shape[2], 1), "fp32" if wide else q.dtype)
    return ops.cast(ops.multiply("query", q, scales), q.dtype)


def gemma4_heads(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def heads(role: str, count: int) -> Tensor:
        return split_heads(project(layer[role], x), count, spec.head_size)

    def turned(each: Tensor, label: str) -> Tensor:
        assert positions.rotary
        result = by_halves(each, positions.rotary, label)
        return (
            ops.view(ops.clone(result), result.shape, each.layout) if layer.in_tower else result
        )  # a half for each axis

    q = normalize(spec, layer["q_norm"], heads("q", spec.num_query_heads))
    q = turned(q, "query")
    if layer.spec.keys == "reuses":
        return q, *positions.shared[layer.spec.slides]
    k = heads("k", spec.num_kv_heads)
    v = k if spec.keys_are_values else heads("v", spec.num_kv_heads)
    k = normalize(spec, layer["k_norm"], k)
    k = turned(k, "key")
    v = normalize_unscaled(v)
    k, v = cached(positions, k, v)
    if layer.spec.keys == "shares":
        positions.shared[layer.spec.slides] = k, v
    return q, k, v


def latent_attention(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """DeepseekV3Attention. Only the last part of each head rotates, and all heads share that part of the key."""
    latent, rotated, heads = spec.latent, spec.rotary_dim, spec.num_query_heads
    assert latent and rotated and positions.rotary
    plain = spec.head_size - rotated
    if latent.query_rank:
        flat = project(layer["q_up"], normalize(spec, layer["q_norm"], project(layer["q_down"], x)))
    else:
        flat = project(layer["q"], x)
    q_plain, q_turned = ops.split(split_heads(flat, heads, spec.head_size), [plain, rotated])
    compressed = project(layer["kv_down"], x)
    narrow, k_turned = ops.split(compressed, [latent.kv_rank, rotated])
    narrow = normalize(spec, layer["k_norm"], narrow)
    q_turned, k_turned, _ = rotate(spec, q_turned, split_heads(k_turned, 1, rotated), positions.rotary)
    if not x.tape.history.caches_expanded_latents:
        narrow, k_turned = cached(positions, narrow, k_turned)
    shape = (*q_plain.shape[:-1], spec.head_size)
    q = ops.concatenate("query", [q_plain, q_turned], shape)
    if spec.query_scale:
        q = scaled_by_position(q, wide=False)
    expanded = split_heads(project(layer["kv_up"], narrow), heads, plain + latent.value_size)
    k_plain, v = ops.split(expanded, [plain, latent.value_size])
    k = x.tape.apply("key", shape, expanded.dtype, [k_plain, k_turned], _key_gradients)
    if x.tape.history.caches_expanded_latents:
        k, v = cached(positions, k, v)
    output, weights = attend(spec, q, k, v, positions.mask, None, None)
    with keep_alive(flat, compressed):
        return project(layer["o"], output), weights


def _key_gradients(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
    """The key is filled by two copies into slices, and the backward of each copies its whole gradient."""
    with keep_alive(gradient.tape.hold("key gradient", gradient.shape, gradient.dtype)):
        return selection.zeros_for(edges, gradient)
