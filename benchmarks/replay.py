"""What the replay's shortcut costs: the smallest card that survives, with and without it."""

import random
import statistics
import time

from vramfit.estimator import prepare, worst_trial
from vramfit.memory.replay import replay
from vramfit.models.lookup import load_model
from vramfit.run.options import parse_options

MODELS = ["google/gemma_2b", "meta-llama/Llama-3.1-8B", "Qwen/Qwen2.5-1.5B", "google/gemma-3-1b-pt", "Qwen/Qwen3-14B"]
RUNS = 60


def smallest_card_bytes(trial, thin):
    """The first capacity, in steps of 0.5% above the peak, at which the replay survives."""
    for step in range(400):
        capacity = int(trial.peak_bytes * (1 + step / 200))
        outcome = replay(trial.timeline, trial.point, capacity, first_length=trial.point.length // 2, thin=thin)
        if outcome.failure is None:
            return capacity
    raise AssertionError("no card of three times the peak survives")


def main():
    choose = random.Random(0).choice
    differences, seconds = [], {True: 0.0, False: 0.0}
    for _ in range(RUNS):
        options = {
            "gpu": "A100-80GB",
            "method": choose(["qlora", "qlora", "lora", "full"]),
            "sequence_len": choose([512, 1024, 2048, 4096]),
            "batch_size": choose([1, 2, 4]),
            "trainer": choose(["transformers", "trl"]),
            "checkpointing": choose([True, True, False]),
        }
        if options["method"] != "full":
            options["lora_r"] = choose([8, 16, 64, 128])
        trial = worst_trial(prepare(load_model(choose(MODELS)), parse_options(options)))
        for thin in seconds:
            start = time.process_time()
            replay(trial.timeline, trial.point, 4 * trial.peak_bytes, thin=thin)
            seconds[thin] += time.process_time() - start
        differences.append(smallest_card_bytes(trial, True) / smallest_card_bytes(trial, False) - 1)
    print(f"{RUNS} runs. Smallest surviving card, with the shortcut over without:")
    print(f"  mean {statistics.mean(differences):+.2%}, mean size {statistics.mean(map(abs, differences)):.2%}")
    print(f"  from {min(differences):+.2%} to {max(differences):+.2%}")
    print(f"Time of a replay, without over with: {seconds[False] / seconds[True]:.1f}×")


if __name__ == "__main__":
    main()
