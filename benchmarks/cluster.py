"""`parallel` against Megatron-LM's measured peaks, and the speed of `parallel` and `offload`.

    python -m benchmarks.cluster [--rounds N]

Exits 1 if a bar is missed.
"""

import argparse
import statistics
import sys
from typing import NamedTuple

from benchmarks.speed import BASELINE, run_once
from vramfit.cluster.parallel.layout import Layout, Training
from vramfit.cluster.parallel.memory import stage_peak
from vramfit.models.spec import ModelSpec
from vramfit.units import GIB

PEAK_BAR = 0.10  # for the two 7B runs
SPEED_BAR = 8
COMMANDS = {
    "parallel, GPT-3 175B on 1,024 GPUs": (
        "parallel gpt3-davinci --gpu A100-80GB --gpus 1024 --global-batch 1536 -s 2048"
    ),
    "offload, Llama 3.1 70B on 1 GPU": "offload meta-llama/Llama-3.1-70B --gpu H100 -s 4096 -b 1",
    "offload, Llama 3.1 70B on 8 GPUs": "offload meta-llama/Llama-3.1-70B --gpu H100 --gpus 8 -s 4096 -b 2",
}


def megatron_gpt(layers: int, width: int, heads: int, vocab: int, length: int, **changes: object) -> ModelSpec:
    """What Megatron-LM builds when it is given only these sizes."""
    fields = {
        "name": "gpt",
        "num_layers": layers,
        "model_dim": width,
        "mlp_dim": 4 * width,
        "num_query_heads": heads,
        "num_kv_heads": heads,
        "head_size": width // heads,
        "vocab_size": vocab,
        "max_length": length,
        "norm": "layer",
        "positions": "learned",
        "activation": "gelu",
        "gated_mlp": False,
        **dict.fromkeys(("tied_embeddings", "fused_qkv", "qkv_bias", "attention_output_bias", "mlp_bias"), True),
        **dict.fromkeys(("attention_dropout", "residual_dropout", "embedding_dropout"), 0.1),
    }
    return ModelSpec(**fields | changes)


class Measured(NamedTuple):
    name: str
    training: Training
    layout: Layout
    peak_bytes: int
    has_bar: bool = False

    @property
    def predicted_bytes(self) -> int:
        """Megatron logs its last rank, which need not be the worst."""
        return stage_peak(self.training, self.layout, self.layout.pipeline - 1).bytes

    @property
    def error(self) -> float:
        return self.predicted_bytes / self.peak_bytes - 1


_LARGE = Training(
    spec=megatron_gpt(32, 4096, 32, 131073, 8192, num_kv_heads=8, tied_embeddings=False),
    sequence_len=8192,
    global_batch=8,
)
_SMALL, _SMALL_UNFUSED = (
    Training(spec=megatron_gpt(12, 512, 8, 50257, 1024), sequence_len=1024, global_batch=32, flash_attention=flash)
    for flash in (True, False)
)
# max_memory_allocated on 8 H100s, from the golden values of NVIDIA/Megatron-LM's functional tests (commit d98e8a64dd).
MEASURED = (
    Measured("7B, pipeline 4 × 8", _LARGE, Layout(pipeline=4, interleave=8, sharding=2), 60_720_852_992, True),
    Measured("7B, tensor 4", _LARGE, Layout(tensor=4, sharding=2, micro_batch=2), 57_143_791_616, True),
    Measured("64M, sharded, unfused", _SMALL_UNFUSED, Layout(sharding=8, micro_batch=4), 4_702_430_720),
    Measured("64M, full recompute", _SMALL, Layout(data=8, micro_batch=4, recompute="full"), 2_561_334_272),
    Measured("64M, tensor 4, unfused", _SMALL_UNFUSED, Layout(tensor=4, sharding=2, micro_batch=4), 1_543_416_320),
    Measured("64M, tensor 2, pipeline 2", _SMALL, Layout(data=2, tensor=2, pipeline=2, micro_batch=4), 1_428_171_264),
)


def print_peaks() -> bool:
    print("| Run | Measured | Predicted | Error | Bar |\n|---|---:|---:|---:|---|")
    for run in MEASURED:
        bar = f"{PEAK_BAR:.0%}, {'met' if abs(run.error) <= PEAK_BAR else 'missed'}" if run.has_bar else ""
        sizes = f"{run.peak_bytes / GIB:.2f} GiB | {run.predicted_bytes / GIB:.2f} GiB"
        print(f"| {run.name} | {sizes} | {run.error:+.1%} | {bar} |")
    return all(abs(run.error) <= PEAK_BAR for run in MEASURED if run.has_bar)


def print_speeds(rounds: int) -> bool:
    commands = {name: ["-m", "vramfit", *words.split()] for name, words in COMMANDS.items()}
    baselines, runs = [], {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, arguments in commands.items():
            baselines.append(run_once(BASELINE)[0])
            runs[name].append(run_once(arguments)[0])
    # The first round fills the file cache.
    baseline = statistics.median(baselines[len(commands) :])
    seconds = {name: statistics.median(times[1:]) for name, times in runs.items()}
    print(f"\nBaseline: {baseline * 1000:.0f} ms.\n\n| Command | Time | Over the baseline | Bar |\n|---|---:|---:|---|")
    for name, time in seconds.items():
        met = "met" if time <= SPEED_BAR * baseline else "missed"
        print(f"| {name} | {time:.2f} s | {time / baseline:.1f}× | {SPEED_BAR}×, {met} |")
    return max(seconds.values()) <= SPEED_BAR * baseline


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7, help="runs of each command; 0 leaves the timing out")
    rounds = parser.parse_args().rounds
    return int(not all([print_peaks(), not rounds or print_speeds(rounds)]))


if __name__ == "__main__":
    sys.exit(main())
