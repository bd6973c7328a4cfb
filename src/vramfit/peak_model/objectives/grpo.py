"""GRPOTrainer: sampling a whole update's completions, the passes that score them, and each batch's loss."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from vramfit.memory.lifetimes import briefly, keep_alive
from vramfit.memory.recorder import Layers
from vramfit.memory.timeline import BATCH, LENGTH, Dim, Kind, Shape
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import SHARDS_WEIGHTS
from vramfit.options.objectives import ADAPTIVE_LOSS
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.dims import plus
from vramfit.peak_model.core.kernels import Kernels
from vramfit.peak_model.core.tape import Storage, Tape, Tensor
from vramfit.peak_model.kernels.lean_losses import chunked_log_probabilities
from vramfit.peak_model.layers.network import Group, Network, Weights
from vramfit.peak_model.layers.parameters import whole_weight
from vramfit.peak_model.layers.projections import dora_weight_norm
from vramfit.peak_model.layers.stack import decode
from vramfit.peak_model.loop.colocated import vllm_share, vllm_weights
from vramfit.peak_model.loop.sharding.replica import Replica
from vramfit.peak_model.objectives.dpo import selective_log_softmax, without_graph
from vramfit.peak_model.objectives.forward import Output
from vramfit.peak_model.objectives.losses import entropy_terms, fused_loss, logits_of, shifted
from vramfit.run.checkpoint import stored_bytes
from vramfit.run.sampling import generated_rows
from vramfit.units import GIB, ITEM_BYTES

_JOINED_BY_VLLM = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
WINDOW = "generation"
_BUCKET_BYTES = GIB // 2  # SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE
_SAMPLING = ("next token's logits", "scaled logits", "probabilities", "random draws")
_TOP_P = {"sorted logits": "fp32", "their order": "int64", "cumulative probabilities": "fp32"}  # TopPLogitsWarper


@cache
def _completion(prompt: int) -> Dim:
    return Dim(lambda point: max(1, point.length - prompt))


def compute_loss(policy: Replica, reference: Replica | None, ids: Tensor) -> Output:
    return Output(ops.reduce_last("loss", _log_probabilities(policy, ids)), None, None)


def _log_probabilities(replica: Replica, ids: Tensor) -> Tensor:
    network, tape = replica.network, replica.tape
    scored = _completion(tape.run.prompt_len or 0)
    # Rows that are padded on the right, or joined, keep their logits from where the shortest prompt ends.
    if tape.trainer.has_own_grpo and ops.has_several_sequences(ids):
        scored = _completion(1)
    with replica.forward():
        hidden = decode(network, ids, None)
        if tape.run.loss == "fused":
            return fused_loss(network, hidden, scored)
        hidden = ops.narrow(hidden, (ids.shape[0], plus(scored, 1), hidden.shape[2]))
        if tape.run.loss == ADAPTIVE_LOSS:
            return chunked_log_probabilities(network, hidden)
        logits = logits_of(network, ops.contiguous(hidden) if ops.has_several_sequences(ids) else hidden)
    del hidden
    logits = replica.upcast(logits)
    if tape.trainer.has_own_grpo:
        return selective_log_softmax(shifted(_scaled_in_place(logits)))
    logits = ops.scale("logits over the temperature", shifted(logits))
    scores = selective_log_softmax(logits)
    with tape.grad_mode(False):
        entropy_terms(logits)
    return scores


def _scaled_in_place(logits: Tensor) -> Tensor:
    """div_ on a slice. CopySlices copies the whole gradient, then the slice's, and divides that."""
    tape = logits.tape

    def backward(edges: ops.Edges, gradient: Tensor) -> ops.Gradients:
        whole = tape.gradient(edges[0]) if edges[0] else None
        briefly([tape.hold("logits gradient of the slice", gradient.shape, gradient.dtype) for _ in range(2)])
        return [whole]

    output = logits.alias()
    output.node = tape.record([logits], backward)
    return output


def before_update(policy: Replica, reference: Replica | None) -> list[Storage]:
    """Returns the samples, which last until the update."""
    tape, run = policy.tape, policy.tape.run
    job = tape.job
    rows = Dim(lambda point: generated_rows(job, point.batch))
    tape.recorder.phase = "update"
    tape.enter(WINDOW)
    with tape.changed(grad_enabled=False, training=False, forward_window=WINDOW, rows=rows):
        if run.generation == "transformers":
            _generate(policy, rows)
        else:
            _sample_with_vllm(policy)
        if policy.judge:
            with tape.changed(run=replace(run, images=0)):
                decode(policy.judge, tape.new("ids for the reward model", (rows, LENGTH), "int64"), None)
    tape.enter("forward")
    samples = [tape.hold(label, (rows, LENGTH), "int64", "activations") for label in ("sampled ids", "their mask")]
    tape.recorder.phase = "pass"
    # vLLM's own probabilities are corrected by the policy's. ms-swift always takes those.
    rescores = run.generation != "transformers" or tape.trainer.has_own_grpo
    for scorer in [None] * rescores + [reference] * bool(reference):
        with without_graph(policy, scorer):
            _log_probabilities(scorer or policy, tape.new("input ids", (BATCH, LENGTH), "int64"))
        samples.append(tape.hold("log-probabilities of the samples", (rows, LENGTH), "fp32", "activations"))
    return samples


def _sample_with_vllm(policy: Replica) -> None:
    """One that sleeps wakes into an emptied cache, and gives its share back to the driver."""
    tape = policy.tape
    sleeps = tape.run.generation == "vllm-sleep"
    if sleeps:
        tape.recorder.empty_cache()
    if not tape.trainer.shares_vllm_weights:
        woken = vllm_weights if tape.behaviours.grpo_wakes_vllm_weights_first else vllm_share
        with keep_alive(sleeps and woken(tape), policy.gather_for_vllm(WINDOW), _sync_buffers(policy.network)):
            _send_weights(policy.network)
    if sleeps:
        tape.recorder.empty_cache()
        briefly(vllm_share(tape))
        tape.recorder.empty_cache()


def _sync_buffers(network: Network) -> list[Storage]:
    """vLLM's packed_nccl_broadcast_producer fills one buffer while it sends the other."""
    tape = network.tape
    if tape.run.generation == "server" and tape.trainer.has_own_grpo:  # FlattenedTensorBucket
        largest = max(weights.module.parameters for weights, _ in network.counted())
        size = max(_BUCKET_BYTES, largest * ITEM_BYTES[tape.run.dtype])
        return [tape.hold("bucket of weights for vLLM's server", (size,), "uint8")]
    if tape.run.generation != "server" or not tape.behaviours.grpo_sends_through_buffers:
        return []
    return [tape.hold("buffer of weights for vLLM's server", (GIB,), "uint8") for _ in range(2)]


def _send_weights(network: Network) -> None:
    """vLLM is sent each weight with its adapter merged in."""
    tape = network.tape
    reloads = tape.run.generation != "server" and tape.behaviours.grpo_reloads_vllm_by_module
    for group in network.groups(WINDOW):
        for parts in _as_vllm_joins(group):
            with keep_alive(reloads and _reloading(tape, parts)):
                for weights in parts:
                    if weights.lora_a:
                        shape = weights.module.shape
                        dora_weight_norm(whole_weight(tape, weights), tape.new("adapter as one matrix", shape, "fp32"))


def _as_vllm_joins(group: Group) -> Iterable[list[Weights]]:
    """The weights of each of vLLM's modules, by its packed_modules_mapping. All of a layer's experts are one module."""
    joined: dict[str, list[Weights]] = {}
    for role, weights in group.modules.items():
        name = "experts" if weights.module.group == "experts" else _JOINED_BY_VLLM.get(weights.module.name, role)
        joined.setdefault(name, []).append(weights)
    return joined.values()


def _reloading(tape: Tape, parts: list[Weights]) -> list[Storage]:
    """vLLM's layerwise reload keeps what it is sent until a module is complete, and builds that module a second time.

    From 0.36 it can load in place, which needs neither.
    """
    size = sum(each.module.parameters for each in parts)
    held = [tape.hold("vLLM's module, rebuilt", (size // (tape.run.vllm_gpus or 1),), "bf16")]
    if tape.run.strategy in SHARDS_WEIGHTS or any(each.lora_a or each.quantized for each in parts):
        held.append(tape.hold("copies of weights, waiting for vLLM", (size,), tape.run.dtype))
    return held


def _generate(policy: Replica, rows: Dim) -> None:
    """The padded prompts in one pass, and then the last step, at which the cache is largest."""
    network, tape, prompt = policy.network, policy.tape, policy.tape.run.prompt_len
    assert prompt
    cache: list[Storage] = []
    # A trainer's own inference path is counted as transformers' own.
    plain = replace(tape.run, padded=True, checkpointing=False)
    with policy.generating(WINDOW), tape.changed(run=plain, kernels=Kernels()):
        decode(network, tape.new("prompt ids", (rows, prompt), "int64"), cache)
        grown = [(each.allocation[3], each.kind) for each in cache]
        tape.enter(WINDOW)
        cache.clear()
        _last_step(network, rows, grown)


def _last_step(network: Network, rows: Dim, grown: list[tuple[Layers, Kind]]) -> None:
    tape, spec, prompt, cache = network.tape, network.spec, network.tape.run.prompt_len or 0, []
    steps = _completion(prompt)
    for layer in network.layers:
        tape.enter(WINDOW, layer.layers)
        for kind in (kind for layers, kind in grown if layers == layer.layers):
            by_token = kind.label in ("cached key", "cached value", "key", "value") and kind.shape[-2] == prompt
            shape: Shape = (*kind.shape[:-2], LENGTH, kind.shape[-1]) if by_token else kind.shape
            cache.append(tape.hold(kind.label, shape, kind.dtype, "activations"))
            tape.hold(f"{kind.label}, before it grows", shape, kind.dtype)
            tape.recorder.work("memory", ITEM_BYTES[kind.dtype], steps, *shape, times=2)
        if layer.spec.mixer in ("attention", "latent"):
            _attend_once(layer.spec.sizes, rows, cache[-1].kind.dtype if cache else tape.run.dtype, tape)
    tape.enter(WINDOW)
    tape.recorder.work("memory", steps, stored_bytes(tape.job, tape.run.dtype))
    with tape.grad_mode(False), keep_alive(cache, ops.autocast(whole_weight(tape, network.after["head"]))):
        made = dict.fromkeys(_SAMPLING, "fp32") | (_TOP_P if (tape.run.top_p or 1) < 1 else {})
        briefly([tape.hold(label, (rows, spec.vocab_size), dtype) for label, dtype in made.items()])


def _attend_once(spec: ModelSpec, rows: Dim, dtype: str, tape: Tape) -> None:
    """With a mask, the keys and values are copied for every head, and autocast copies those."""
    dtypes = [dtype] * (spec.num_kv_heads < spec.num_query_heads or bool(spec.latent)) + [tape.autocast] * (
        tape.autocast not in (None, dtype)
    )
    shape = (2, rows, spec.num_query_heads, LENGTH, spec.head_size)
    briefly([tape.hold("keys and values for every head", shape, each) for each in dtypes if each])
