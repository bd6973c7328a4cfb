"""Launch commands and shell scripts."""

from pathlib import Path

import pytest

from tests.scripts.conftest import MODEL, SFT

TRL = f"trl sft --model_name_or_path {MODEL} --use_peft"
AXOLOTL = f"base_model: {MODEL}\nadapter: lora\nlora_r: 8\nlora_target_linear: true\nmicro_batch_size: 1\n"
FACTORY = f"model_name_or_path: {MODEL}\ndataset: data\ntemplate: llama3\nbf16: true\ndo_train: true\n"


@pytest.fixture(autouse=True)
def files(plain_machine):
    for name, text in {"train.py": SFT, "axolotl.yml": AXOLOTL, "factory.yaml": FACTORY}.items():
        Path(name).write_text(text, encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"{TRL} --max_length=300 --lora_target_modules q_proj up_proj", {"sequence_len": 300, "lora_mlp": True}),
        (f"trl kto --model_name_or_path {MODEL} --num_processes 2", {"task": "kto", "gpus": 2}),
        (f"{TRL} --accelerate_config zero3", {"strategy": "zero3", "gpus": 8}),
        ("python -u train.py", {"gpus": 1, "batch_size": 2}),
        ("torchrun --nnodes 2 --nproc-per-node=4 train.py", {"gpus": 8, "gpus_per_node": 4, "strategy": "ddp"}),
        ("python -m torch.distributed.run --nproc_per_node 2 train.py", {"gpus": 2}),
        ("deepspeed --include localhost:0,1,3 train.py", {"gpus": 3}),
        ("CUDA_VISIBLE_DEVICES=0,1 accelerate launch train.py", {"gpus": 2}),
        ("accelerate launch --num_processes 2 --use_deepspeed --zero_stage 3 train.py", {"strategy": "zero3"}),
        (f"accelerate launch --num_processes 2 sft.py --model_name_or_path {MODEL}", {"gpus": 2, "trainer": "trl"}),
        ("axolotl train axolotl.yml --micro-batch-size 4", {"trainer": "axolotl", "batch_size": 4}),
        ("accelerate launch --num_processes 2 -m axolotl.cli.train axolotl.yml", {"trainer": "axolotl", "gpus": 2}),
        ("llamafactory-cli train factory.yaml cutoff_len=700", {"trainer": "llamafactory", "sequence_len": 700}),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py", {"expandable_segments": True}),
    ],
)
def test_a_command(vramfit, command, expected):
    found = vramfit(f"check --gpu H100 --format json -- {command}").json
    assert ({name: found["run"][name] for name in expected}, found["uncertain"]) == (expected, [])


def test_a_shell_script(check):
    script = f"""\
        #!/bin/bash
        #SBATCH --gres=gpu:a100:4
        set -e  # it's strict
        touch made; echo "$(touch made)" > log 2>&1
        TOTAL=64 BATCH=${{BATCH:-2}}
        export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
        cat <<END
        python other.py
        END
        MORE=(--max_length 640
              --lora_r "8")
        srun {TRL} "${{MORE[@]}}" --output_dir "out/$USER" \\
          --per_device_train_batch_size=$BATCH \\
          --gradient_accumulation_steps $((TOTAL / BATCH / SLURM_GPUS)) "$@" | tee log
    """
    found = check(script, name="run.sh").json
    names = ("gpus", "batch_size", "grad_accum", "sequence_len", "lora_r", "expandable_segments")
    assert [found["run"][name] for name in names] == [4, 2, 8, 640, 8, True]
    assert found["uncertain"] == [] and not Path("made").exists()


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (f"{TRL} --max_length $LENGTH", "--sequence-len"),
        (f"{TRL} --max_length=$(cat length)", "--sequence-len"),
        (f"for n in $SIZES; do {TRL} --lora_r $n; done", "--lora-r"),
        (f"N=1; if test -f big; then N=2; fi; {TRL} --per_device_train_batch_size $N", "--batch-size"),
        (f"{TRL} --max_length 64 $MORE", "could hold more options"),
        ("torchrun --nproc_per_node $GPUS train.py", "--gpus"),
    ],
)
def test_what_only_a_shell_would_know_is_a_doubt(check, script, said):
    outcome = check(script, name="run.sh")
    assert outcome.code == 1 and said in outcome.json["uncertain"][0]


@pytest.mark.parametrize(
    "command",
    [
        f"{TRL} \\\n  --per_device_train_batch_size $BATCH",
        "axolotl train axolotl.yml --micro-batch-size=$BATCH",
        "llamafactory-cli train factory.yaml per_device_train_batch_size=$BATCH",
    ],
)
def test_write_changes_a_shell_script(check, vramfit, command):
    outcome = check(f"BATCH=2048  # large\n{command}\necho done\n", "--write new.sh", "run.sh")
    batch = outcome.json["fixes"][0]["options"]["batch_size"]
    written = Path("new.sh").read_text(encoding="utf-8")
    assert written.startswith(f"BATCH={batch}  # large\n{command} ") and written.endswith("\necho done\n")
    assert vramfit("check new.sh --gpu H100").code == 0


@pytest.mark.parametrize(
    ("script", "said"),
    [("python gone.py", "cannot find gone.py"), ("echo 'a", "never closed"), ("ls", "starts no training")],
)
def test_what_cannot_be_read_is_refused(check, script, said):
    outcome = check(script, name="run.sh")
    assert outcome.code == 2 and said in outcome.err
