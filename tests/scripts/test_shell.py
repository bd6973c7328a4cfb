"""What a shell script or a notebook's magics launch, and what they leave in doubt."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks import shell_reader
from tests.scripts.conftest import MODEL, SFT
from vramfit.errors import VramfitError
from vramfit.gpus.capacity import capacity_for
from vramfit.readers.scripts.call import Circumstances
from vramfit.readers.scripts.launch import read_python, read_shell
from vramfit.readers.scripts.shell.builtins import Builtins
from vramfit.readers.scripts.source import Source

BATCH = "per_device_train_batch_size"
PARSED = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--bs', type=int, default=1)\n"
TRAIN = PARSED + SFT.replace("BATCH = 2", "BATCH = p.parse_args().bs")
CONFIG = f"model_name_or_path: {MODEL}\n{BATCH}: 1\n"
FILES = {
    "train.py": TRAIN,
    "jobs/tune.py": TRAIN,
    "env.sh": "BS=64\n",
    "bs.txt": "64\n",
    "c.yaml": CONFIG,
    "jobs/child.sh": 'cd "$(dirname "$0")"\npython tune.py --bs ${1:-${BS:-2}}\n',
    "prepare.py": "import json, datasets\nprint(1)\n",
    "judge.py": "import vllm\n",
    "tweak.py": "import sys, yaml\nyaml.dump({}, open(sys.argv[1], 'w'))\n",
    "requirements.txt": "trl>=0.9,<0.20  # old\n-r more.txt\n--index-url https://example.org\n",
    "more.txt": "peft==0.14.0\n",
}
RUN, TRL = "python train.py --bs", "trl sft --config c.yaml"


@pytest.fixture(autouse=True)
def files(plain_machine):
    Path("jobs").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text, encoding="utf-8")


def runs_of(script):
    """A list stands for a notebook's cells."""
    circumstances = Circumstances(capacity_for("H100", None))
    if isinstance(script, str):
        return read_shell(Source(Path("run.sh"), script), circumstances)
    cells = [{"cell_type": "code", "source": each} for each in script]
    Path("a.ipynb").write_text(json.dumps({"cells": cells}), encoding="utf-8")
    return read_python(Path("a.ipynb"), circumstances)


@pytest.mark.parametrize(
    ("script", "batches"),
    [
        (f"BS=1; source env.sh; {RUN} $BS", [64]),
        (f". ./env.sh; source .venv/bin/activate; {RUN} ${{BS:-1}}", [64]),
        (f'BS=64; [ -n "$DEBUG" ] && BS=1; {RUN} $BS', [64]),
        (f"BS=64; debug() {{ BS=1; }}; (BS=1); echo 1 | read BS; {RUN} $BS", [64]),
        (f"A=1 BS=2  # both\n\nif true; then\nA=2 B=3\n{RUN} $BS | tee log\nfi", [2]),
        (f"export $(grep -v '^#' env.sh | xargs); {RUN} $BS", [64]),
        (f"({RUN} 1 | tee a; {RUN} 2 | tee b) & wait; {RUN} 3", [1, 2, 3]),
        (f"BS=1; run() {{ {RUN} $BS; }}; BS=64; run", [64]),
        (f"BS=1; while [ $BS -le 4 ]; do {RUN} $BS; ((BS*=2)); done", [1, 2, 4]),
        (f"BS=1; read BS < bs.txt; {RUN} $BS", [64]),
        (f': "${{BS:=64}}"; {RUN} ${{BS:-1}}', [64]),
        (f"BS=\n{RUN} ${{BS:-64}}", [64]),
        (f'{RUN} 1; [ -z "$TOKEN" ] && exit 1; {RUN} 64', [1, 64]),
        (f'if [ -n "$BIG" ]; then MORE="--bs 9"; fi; {RUN} 3 $MORE', [3]),
        (f"if nvidia-smi | grep -q H100; then {RUN} 8; else {RUN} 2; fi", [8, 2]),
        (f"for seed in {{1..40}}; do {TRL} --seed $seed; done", [1]),
        (f"while true; do {RUN} 5 && break; sleep 9; done", [5]),
        (f'{RUN} 1; srun -p gpu bash -c "{RUN} 64"', [1, 64]),
        ("$PYTHON train.py --bs 3; python -m jobs.tune --bs 4", [3, 4]),
        ('python "$CHECKOUT/jobs/tune.py" --bs 3', [3]),
        ("BS=5; bash jobs/child.sh; export BS; ./jobs/child.sh; sbatch -N 1 jobs/child.sh 7", [2, 5, 7]),
        (f"nohup timeout -k 1 2h env A=1 conda run -n x uv run --with y {RUN} 3 > log 2>&1 &", [3]),
        ("docker run --rm -it --gpus all -v $PWD:/w -e BS=6 image bash /w/jobs/child.sh", [6]),
        (f"apptainer exec --nv --bind /a:/a image.sif {RUN} 3", [3]),
        (f'eval "$(conda shell.bash hook)"; python prepare.py; python -c "import torch; print(1)"; {RUN} 3', [3]),
        (f"{RUN} 1 & wait $!; CUDA_VISIBLE_DEVICES=0 {RUN} 2 & CUDA_VISIBLE_DEVICES=1 {RUN} 3", [1, 2, 3]),
        (f"N=64; cat > c.yaml <<E\nmodel_name_or_path: {MODEL}\n{BATCH}: $N\nE\n{TRL}", [64]),
        (f"cp c.yaml d.yaml; echo '{BATCH}: 7' >> d.yaml; trl sft --config ./d.yaml; {TRL}", [7, 1]),
        (f"{RUN} 2 `# größer` \\\n  --bs 3", [3]),
        (["BS = 64", f"!{RUN} {{BS}}\nBS = 3\n!{RUN} $BS", f"!{RUN} {{BS * 2}}"], [64, 3, 6]),
        ([SFT, "%run train.py --bs 64"], [2, 64]),
        ([SFT.replace("\nSFTTrainer", "\n%time SFTTrainer")], [2]),
        (["%env BS=9", "%cd jobs", "%%bash\nbash child.sh"], [9]),
        ([f"%%writefile train.py\n{SFT}", "!python train.py"], [2]),
        (["Don't run this", SFT], [2]),
    ],
    ids=lambda each: str(each)[:50],
)
def test_what_is_launched(script, batches):
    runs = runs_of(script)
    assert [each.get(BATCH) for each in runs] == batches
    assert not any(each.unknowns for each in runs)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (f"BS=1; source gone.sh; {RUN} $BS", "could set any variable"),
        (f'BS=1; eval "$(settings)"; {RUN} $BS', "--batch-size"),
        (f"source .env; {RUN} ${{BS:-1}}", "--batch-size"),
        (f"BS=1; while grep -q a log; do BS=$((BS+1)); done; {RUN} $BS", "--batch-size"),
        (f"{RUN} 1 &\n{RUN} 1 &\nwait", "share a card"),
        (f"{RUN} 1 | {RUN} 1", "share a card"),
        (f"f() {{ {RUN} ${{2:-64}}; }}; f $(uname) 1", "--batch-size"),
        (f"for each in $LIST; do {RUN} 1 & done", "share a card"),
        (f"{RUN} 1; ./serve", "./serve is not followed"),
        (f"{RUN} 1; python judge.py", "judge.py is not followed"),
        (f"python gone.py; {RUN} 1", "cannot find gone.py"),
        (f"{RUN} 1; bash gone.sh", "gone.sh could not be read"),
        (f"{RUN} 1; echo 64 | xargs {RUN}", "xargs is not followed"),
        (f"{RUN} 1\nif then fi (", "could not be parsed"),
        ("$LAUNCHER train.py", "any launcher"),
        (f"sed -i s/1/64/ c.yaml; {TRL}", "c.yaml is changed"),
        (f"sed -i s/512/9000/ train.py; {RUN} 1", "train.py is changed"),
        ("sed s/1/64/ c.yaml > d.yaml; trl sft --config d.yaml", "d.yaml is changed"),
        (f"python tweak.py c.yaml; {TRL}", "c.yaml is changed"),
        (f"curl -o c.yaml $ADDRESS; {TRL}", "c.yaml is changed"),
        (f"grep -q a log && echo '{BATCH}: 64' >> c.yaml; {TRL}", "c.yaml is changed"),
    ],
)
def test_what_is_not_followed_is_a_doubt(check, script, said):
    outcome = check(script, name="run.sh")
    assert outcome.code == 1 and said in " ".join(outcome.json["uncertain"])


def test_a_magic_in_a_loop_takes_no_one_value():
    assert not runs_of([f"for bs in [64, 1]:\n    !{RUN} {{bs}}"])[0].entries[BATCH].is_known


def test_a_written_deepspeed_config_is_read(check):
    script = (
        f"""echo '{{"zero_optimization": {{"stage": 3}}}}' > ds.json\n{TRL} --num_processes 2 --deepspeed ds.json"""
    )
    assert check(script, name="run.sh").json["run"]["strategy"] == "zero3"


def test_requirements_are_collected_whole():
    (found,) = runs_of(['%pip install -q "transformers<4.50" -i https://example.org -r requirements.txt', SFT])
    assert [each.data for each in found.requirements] == ["transformers<4.50", "trl>=0.9,<0.20", "peft==0.14.0"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (
            "python3 -m verl.trainer.main_ppo actor_rollout_ref.model.path=a/b trainer.n_gpus_per_node=4",
            "verl is not modelled. .*`vramfit explain a/b --gpus 4`",
        ),
        ("tune run lora_finetune_single_device --config x batch_size=2", "torchtune .*MODEL --batch-size 2`"),
        ("deepspeed --module openrlhf.cli.train_sft --pretrain a/b --max_len 99", "OpenRLHF .*a/b --sequence-len 99"),
        ("mlx_lm.lora --model a/b --train", "MLX .*explain a/b"),
        ("litgpt finetune_lora a/b", "Lightning .*explain a/b"),
        ("torchrun --nproc_per_node 8 pretrain_gpt.py --seq-length 99", "Megatron .*--sequence-len 99 --gpus 8"),
        ("f() { f; }; f", "over 24 deep"),
        ("for a in {1..99}; do for b in {1..99}; do for c in {1..99}; do :; done; done; done", "steps"),
    ],
)
def test_a_refusal_names_its_cause(command, said, monkeypatch):
    monkeypatch.setattr("vramfit.readers.scripts.shell.state._MOST_STEPS", 5000)
    with pytest.raises(VramfitError, match=said):
        runs_of(command)


@pytest.mark.slow
def test_long_files_are_read_within_the_limit_of_steps():
    assert runs_of("".join(f"export V{n}={n}\nls\n" for n in range(4000)) + f"{RUN} $V9")[0].get(BATCH) == 9
    assert runs_of([*(f"v{n} = {n}\n!ls" for n in range(2000)), f"!{RUN} $v9"])[0].get(BATCH) == 9


def test_python_alone_does_not_import_the_shell_parser():
    code = "import sys\nfrom vramfit.cli.main import main\ntry: main()\nfinally: print('tree_sitter' in sys.modules)"
    ran = subprocess.run(
        [sys.executable, "-c", code, "check", "train.py", "--gpu", "H100"], capture_output=True, text=True
    )
    assert ran.returncode == 0 and ran.stdout.endswith("False\n")


def compared(seeds):
    with shell_reader.workplace() as folder:
        results = [shell_reader.compare(seed, folder) for seed in seeds]
    return sum((counts for counts, _ in results), Counter()), [each for _, faults in results for each in faults]


def test_the_reader_agrees_with_bash():
    counts, faults = compared(range(50))
    assert faults == [] and counts["read"] > 0.7 * counts["launches"] > 100


def test_the_comparison_notices_a_skipped_assignment(monkeypatch):
    monkeypatch.setattr(Builtins, "_do_read", Builtins._do_true)
    assert compared(range(30))[1]
