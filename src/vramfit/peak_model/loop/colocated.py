"""What stays on the card beside the model: vLLM, a reward model, and the buffers of hand-written layers."""

from dataclasses import replace
from math import prod

from vramfit.errors import VramfitError
from vramfit.memory.timeline import LENGTH, OWN_POOL, WINDOWS
from vramfit.models.lookup import load_model
from vramfit.options.declared import SHARDS_WEIGHTS
from vramfit.options.objectives import ON_THE_CARD
from vramfit.peak_model.core.dims import blocks_of, largest, rounded_up
from vramfit.peak_model.core.tape import Storage, Tape
from vramfit.peak_model.layers.network import Network, empty_network
from vramfit.peak_model.loop.loading import load_weights
from vramfit.peak_model.loop.sharding.replica import Replica
from vramfit.run.vllm import vllm_bytes, vllm_weight_bytes

_ROTARY_START, _ROTARY_STEP = 32768, 8192  # positions in the tables of a hand-written LlamaRotaryEmbedding
_BLOCK = 64


def colocated_models(model: Replica) -> list[object]:
    tape, found = model.tape, list[object]()
    tape.enter(WINDOWS[0])
    if tape.trainer.replaces_layers(tape.job):
        found += _own_buffers(model.network)
    if tape.run.generation == "vllm":
        found.append(vllm_share(tape))
    if tape.run.reward_model:
        model.judge = _reward_model(tape, tape.run.reward_model)
    return found


def vllm_share(tape: Tape) -> Storage:
    return _in_own_pool(tape, "vLLM's share", vllm_bytes(tape.job))


def vllm_weights(tape: Tape) -> Storage:
    return _in_own_pool(tape, "vLLM's weights", min(vllm_weight_bytes(tape.job), vllm_bytes(tape.job)))


def _in_own_pool(tape: Tape, label: str, size: int) -> Storage:
    with tape.changed(stream=OWN_POOL):
        return tape.hold(label, (size,), "uint8", "weights")


def vllm_before_sharding(tape: Tape) -> Storage | None:
    """GRPOTrainer starts vLLM as it is built, and the model is sharded only when training begins."""
    if tape.run.generation not in ON_THE_CARD or tape.run.strategy not in SHARDS_WEIGHTS:
        return None
    tape.enter(WINDOWS[0])
    is_on_card = tape.run.generation == "vllm" or tape.run.quant  # asleep, it has met only a quantized model
    return vllm_share(tape) if is_on_card else None


def _own_buffers(network: Network) -> list[Storage]:
    tape, spec = network.tape, network.spec
    rows = largest((min(spec.max_length, _ROTARY_START),), (rounded_up(LENGTH, _ROTARY_STEP),))
    held = [tape.hold("rotary cos and sin", (2, rows, spec.head_size), tape.run.dtype, "weights")]
    if sizes := [prod(weights.module.shape) for weights, _ in network.counted() if weights.quantized]:
        held.append(tape.hold("dequantization buffer", (max(sizes),), tape.run.dtype))
        held.append(tape.hold("dequantization buffer's scales", (blocks_of((max(sizes),), _BLOCK),), "fp32"))
    return held


def _reward_model(tape: Tape, name: str) -> Network:
    """TRL loads it as it does the policy, unquantized."""
    model = load_model(name)
    if model.spec is None or model.spec.architecture != "decoder":
        raise VramfitError(f"--reward-model {name}: only a decoder of a built-in architecture is counted.")
    with tape.changed(prefix="reward model's ", run=replace(tape.run, images=0, head="score")):
        network = empty_network(tape, model.spec)
        load_weights(network, trainable=False)
    return network
