"""`vramfit check` on each of the trainers' own example files.

    python -m benchmarks.trainer_files [--gpu NAME] [--folder PATH]

Exits 1 unless every file gets a verdict, or exit 2 and a message; and unless each first fix, written and checked
again, gives the verdict and the peak that it promised.
"""

import argparse
import io
import json
import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from vramfit.cli.main import run
from vramfit.readers.changes import as_flags
from vramfit.units import format_bytes

FOLDER = Path(__file__).parents[2] / "shared" / "data" / "trainer-configs"
_DEEPSPEED = "--gpus 8 --deepspeed llama-factory/deepspeed-ds_z3_config.json"
_ZERO3 = "--accelerate alignment-handbook/accelerate_configs-zero3.yaml"
_MISTRAL = "--model mistralai/Mistral-7B-v0.1"
# What each recipe's own launch command adds, and a stand-in of the same shape for a model that only the Hub has.
LAUNCHES = {
    "zephyr-7b-beta-sft-config_full.yaml": _ZERO3,
    "zephyr-7b-beta-dpo-config_full.yaml": f"{_ZERO3} {_MISTRAL}",
    "zephyr-7b-beta-dpo-config_qlora.yaml": _MISTRAL,
    "gpt-oss-gpt-oss-20b-fft-deepspeed-zero3.yaml": "--gpus 8 --model ../model-configs/openai/gpt-oss-20b/config.json",
    "llama-3-fft-8b-liger-fsdp.yaml": "--gpus 8",
    "llama-3-qlora-fsdp-70b.yaml": "--gpus 2 --model meta-llama/Meta-Llama-3-70B",
    "extras-fsdp_qlora-llama3_lora_sft.yaml": "--accelerate llama-factory/accelerate-fsdp_config.yaml",
    "train_full-qwen3_full_sft.yaml": _DEEPSPEED,
    "train_lora-qwen3_lora_sft_ds3.yaml": _DEEPSPEED,
}


def training_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*/*.y*ml")) if "accelerate" not in path.name]


def launch_words(path: Path) -> list[str]:
    words = LAUNCHES.get(path.name, "").split()
    return [str(path.parents[1] / word) if word.endswith((".json", ".yaml")) else word for word in words]


def answer_of(*words: object) -> tuple[dict[str, Any] | None, str]:
    """The JSON, or None for bad input; and stderr."""
    out, errors = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(errors):
        code = run([*map(str, words), "--format", "json"])
    if code not in (0, 1, 2):
        sys.exit(errors.getvalue())
    return (None if code == 2 else json.loads(out.getvalue())), errors.getvalue().strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", default="L4")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    if not (paths := training_files(options.folder)):
        sys.exit(f"{options.folder} holds no training files.")
    os.environ["HF_HUB_OFFLINE"] = "1"

    print("| File | Alone | As launched | Peak | First fix | Checked again |\n|---|---|---|---:|---|---|")
    broken, messages = 0, []
    for path in paths:
        alone, said = answer_of("check", path, "--gpu", options.gpu)
        messages += [] if alone else [said]
        words = ["--gpu", options.gpu, *launch_words(path)]
        with tempfile.TemporaryDirectory() as folder:
            fixed = Path(folder, path.name)
            for launcher in path.parent.glob("*.json"):
                Path(folder, launcher.name).symlink_to(launcher.resolve())
            answer, said = answer_of("check", path, *words, "--write", fixed)
            cells = [answer["verdict"], format_bytes(answer["peak_bytes"])] if answer else ["message", ""]
            if answer and answer["fixes"]:
                fix = answer["fixes"][0]
                if "deepspeed" in fix["settings"] and "--deepspeed" in words:  # the file now has its own
                    del words[words.index("--deepspeed") : words.index("--deepspeed") + 2]
                again = answer_of("check", fixed, *words, *as_flags(fix["flags"]).split())[0] or {}
                kept = all(again.get(key) == fix[key] for key in ("verdict", "peak_bytes"))
                broken += not kept
                cells += [fix["summary"], again["verdict"] if kept else "BROKEN"]
            messages += [] if answer else [said]
        cells = [f"{path.parent.name}/{path.name}", alone["verdict"] if alone else "message", *cells, "", ""]
        print("| " + " | ".join(cells[:6]) + " |")
    print("", *dict.fromkeys(messages), sep="\n")
    return int(bool(broken))


if __name__ == "__main__":
    sys.exit(main())
