"""The options of `vramfit offload`."""

from dataclasses import dataclass, replace

from vramfit.cluster.inputs import rate
from vramfit.options.declared import CARD, RUN_OPTIONS, Is, declared_options, option
from vramfit.values import boolean, choice, fraction, size

OFFLOAD = "Offload"


# fmt: off
@dataclass(frozen=True, kw_only=True)
class _Options:
    host_memory: int = option(size, "SIZE", "Host RAM that the run may use, in all.", "not checked", OFFLOAD)
    prefetch: bool = option(
        boolean, "BOOL", "Reserve two blocks, to overlap transfers with compute.", Is(True), OFFLOAD)
    activation_margin: float = option(
        fraction, "SHARE", "Share of the activation peak held back for fragmentation.", Is(0.25), OFFLOAD)
    host_to_gpu: float = option(rate, "RATE", "Bandwidth of all n GPUs together, in GB/s.", "Elixir's", OFFLOAD)
    gpu_to_host: float = option(rate, "RATE", "The same, the other way.", "Elixir's", OFFLOAD)
    gpu_update: float = option(
        rate, "RATE", "Billions of parameters that the GPUs together update in a second.", "Elixir's", OFFLOAD)
    cpu_update: float = option(rate, "RATE", "The same, for the host.", "Elixir's", OFFLOAD)
    emit: str = option(
        choice("deepspeed", "colossalai"), "ENGINE", "Print the plan as settings for deepspeed or colossalai.", "",
        "Output")
# fmt: on


# Those that the activation peak depends on.
PEAK_MODEL_OPTIONS = (
    *("gpu", "test_set_gpu_mem_capacity", "headroom", "sequence_len", "batch_size", "padded", "dtype"),
    *("trainer", "checkpointing", "attention", "loss", "versions", "harmless"),
)
OFFLOAD_OPTIONS = {
    **{name: RUN_OPTIONS[name] for name in PEAK_MODEL_OPTIONS},
    "gpus": replace(RUN_OPTIONS["gpus"], help="Number of GPUs, on one host.", group=CARD),
    "optimizer": replace(
        RUN_OPTIONS["optimizer"],
        help="adamw_torch, or sgd with momentum; their state is fp32.",
        default="adamw_torch",
        value="adamw_torch",
    ),
    **declared_options(_Options),
}
