"""vramfit in a fresh environment, on the lowest releases that it declares, and on those that each trainer leaves it.

python -m benchmarks.install [NAME...]

For a trainer, uv resolves its whole set of requirements together with vramfit's. Only vramfit's are then installed, at
the releases that were resolved, since the trainer's own come to many gigabytes.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
TRAINERS = {"axolotl": "3.12", "llamafactory": "3.11", "unsloth": "3.11", "ms-swift": "3.11"}  # with a Python for each
_TOKENIZER = {
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"},
}
_WRITE_PARQUET = """
import vramfit.configurator.app
from arro3.core import Array, DataType, Table
from arro3.io import write_parquet
write_parquet(Table.from_pydict({"text": Array(["a a a"], DataType.string())}), "rows.parquet")
"""
_DATA = "explain google/gemma_2b --gpu T4 --tokenizer . --dataset"
# Each with its exit code and some of what it prints. Between them they use every dependency.
COMMANDS = [
    ("--help", 0, "COMMAND"),
    ("explain --help", 0, "--gpu"),
    ("Qwen/Qwen3-0.6B --gpu T4", 0, "Launch it"),
    ("explain Qwen/Qwen3-8B --gpu T4 --method full --html page.html", 1, "Does not fit"),
    ("explain Qwen/Qwen3-0.6B --gpu T4 --batchsize 2", 2, "--batch-size"),
    ("explain Qwen/Qwen3-0.6B --gpu", 2, "--gpu"),
    ("explain Qwen/Qwen3-0.6B --gpu T4 --lora-targets .*q_proj --versions trl=1.14", 0, "Fits"),
    ("spec google/gemma_2b", 0, "num_layers"),
    ("explain spec.json --gpu T4", 0, "Fits"),
    *((f"{_DATA} rows.{kind} --format json", 0, '"tokens": 3') for kind in ("parquet", "json", "csv")),
    *((f"check {ROOT}/docs/examples/{name} --gpu H100", 0, "Fits") for name in ("trl.yaml", "train.py")),
    (f"check --gpu H100 -- python {ROOT}/docs/examples/train.py", 0, "Fits"),
]


def _uv(*words, **more):
    return subprocess.run([find_uv_bin(), "-q", *map(str, words)], check=True, text=True, **more)


def _install(name, folder):
    """`name` is newest, lowest or a trainer's."""
    _uv("venv", "--python", sys.executable, folder / "env")
    choice = ["--resolution", "lowest-direct"] if name == "lowest" else []
    project, pins = ROOT / "pyproject.toml", folder / "pins.txt"
    if name in TRAINERS:
        compiling = ("pip", "compile", "--python-version", TRAINERS[name], "--no-header", "--no-annotate", "-")
        newest = _uv(*compiling, "--no-deps", input=name, stdout=subprocess.PIPE).stdout
        _uv(*compiling, project, "-o", pins, input=newest)
        choice = ["--constraint", pins]
    _uv("pip", "install", "--python", folder / "env", "--compile-bytecode", *choice, "-r", project, ROOT)


def failures(name):
    """The commands that went wrong, and the environment's size in bytes."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, tools = Path(temporary), Path(temporary, "env", "bin")
        _install(name, folder)
        size = sum(each.lstat().st_size for each in (folder / "env").rglob("*"))
        (folder / "tokenizer.json").write_text(json.dumps(_TOKENIZER))
        (folder / "rows.json").write_text('[{"text": "a a a"}]')
        (folder / "rows.csv").write_text("text\na a a\n", encoding="utf-16")
        subprocess.run([tools / "python", "-I", "-c", _WRITE_PARQUET], cwd=folder, check=True)
        wrong = []
        for line, code, text in COMMANDS:
            command = [tools / "python", "-I", "-m", "vramfit", *line.split()]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if line.startswith("spec"):
                (folder / "spec.json").write_text(done.stdout)
            if done.returncode != code or text not in done.stdout + done.stderr:
                wrong.append(f"{line}: exit {done.returncode}\n{(done.stdout + done.stderr)[-600:]}")
        return wrong, size


if __name__ == "__main__":
    found = {name: failures(name) for name in sys.argv[1:] or ("newest", "lowest", *TRAINERS)}
    for name, (wrong, size) in found.items():
        print(
            f"{name}: {len(COMMANDS) - len(wrong)} of {len(COMMANDS)} commands, {size / 1e6:.0f} MB", *wrong, sep="\n"
        )
    sys.exit(any(wrong for wrong, _ in found.values()))
