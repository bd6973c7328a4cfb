"""Context parallelism: what it saves, what is refused, and how it is read, written and offered."""

from pathlib import Path

import pytest

CARDS = "--gpu H100 --gpus 8"
RUN = f"explain Qwen/Qwen3-0.6B {CARDS} --method full --trainer trl --padded false"


def answer(vramfit, line):
    return vramfit(f"{line} --format json").json


@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_a_shared_sequence_costs_a_little_more_than_one_piece(vramfit, strategy):
    piece, shared, whole = (
        answer(vramfit, f"{RUN} --strategy {strategy} {more}")["peak_bytes"]
        for more in ("-s 32k", "-s 128k --context-parallel 4", "-s 128k")
    )
    assert piece <= shared < whole


def test_a_group_counts_as_one_in_the_effective_batch(vramfit):
    run = answer(vramfit, f"{RUN} --context-parallel 4 --effective-batch 16")["run"]
    assert (run["strategy"], run["grad_accum"]) == ("fsdp2", 8)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--context-parallel 3", "must divide --gpus 8"),
        ("--strategy ddp", "needs --strategy fsdp2"),
        ("--trainer axolotl", "not modelled for Axolotl"),
        ("--task dpo", "only for --task sft"),
        ("--attention flash_attention_2", "only with --attention sdpa"),
        ("--packing true", "samples of a row"),
        ("--versions accelerate=1.9", "needs accelerate 1.10"),
        ("--set sliding_window=512", "no sliding window"),
        ("--strategy zero3 --attention eager", "not modelled with --attention eager"),
        ("--strategy zero3 --gpus 6 --context-parallel 6", "cannot divide"),
    ],
)
def test_what_would_not_run_is_refused(vramfit, more, cause):
    outcome = vramfit(f"{RUN} --context-parallel 2 {more}")
    assert outcome.code == 2 and cause in " ".join(outcome.err.split())


@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_emitted_files_read_back_as_the_same_run(vramfit, strategy):
    asked = f"{RUN} -s 32k --strategy {strategy} --context-parallel 4"
    for name, target in (("sft.yaml", "trl"), ("launcher.yaml", "accelerate")):
        Path(name).write_text(vramfit(f"{asked} --emit {target}").out)
    read = answer(vramfit, "check sft.yaml --accelerate launcher.yaml --gpu H100 --padded false")
    assert (read["run"]["context_parallel"], read["verdict"]) == (4, "fits")
    assert read["peak_bytes"] == answer(vramfit, asked)["peak_bytes"]


def test_other_dimensions_of_accelerates_file_stay_doubts(vramfit):
    Path("sft.yaml").write_text("model_name_or_path: Qwen/Qwen3-0.6B\n")
    section = "parallelism_config: {parallelism_config_tp_size: 2}"
    Path("launcher.yaml").write_text(f"distributed_type: MULTI_GPU\nnum_processes: 2\n{section}\n")
    assert "tp_size" in answer(vramfit, "check sft.yaml --accelerate launcher.yaml --gpu H100")["uncertain"][0]


@pytest.mark.slow
def test_it_is_the_fix_for_one_long_sequence(vramfit):
    outcome = vramfit(
        f"explain Qwen/Qwen3-8B {CARDS} --strategy fsdp2 -s 512k --trainer trl --method full --padded false"
    )
    assert "Fix 1 Each sequence shared by 8 GPUs" in outcome.prose
    assert "parallelism_config_cp_size: 8" in outcome.prose


SCRIPT = """
from accelerate import ParallelismConfig
from trl import SFTConfig, SFTTrainer

arguments = SFTConfig(max_length=32768, per_device_train_batch_size=1, parallelism_config={})
SFTTrainer("Qwen/Qwen3-0.6B", args=arguments).train()
"""


@pytest.mark.parametrize(
    ("config", "ways", "is_doubted"),
    [("cp_size=4, dp_shard_size=2", 4, False), ("cp_size=4, tp_size=2", 1, True), ("cp_size=int(input())", 1, True)],
)
def test_a_scripts_own_config(vramfit, config, ways, is_doubted):
    Path("train.py").write_text(SCRIPT.format(f"ParallelismConfig({config})"))
    read = answer(vramfit, f"check train.py {CARDS}")
    assert read["run"]["context_parallel"] == ways
    assert any("parallelism_config" in each for each in read["uncertain"]) == is_doubted


@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_an_emitted_scripts_command_reads_back(vramfit, strategy):
    script = vramfit(f"{RUN} -s 32k --strategy {strategy} --context-parallel 4 --emit python").out
    Path("train.py").write_text(script.replace("# vramfit: --context-parallel 4", ""))
    Path("run.sh").write_text(script.partition("# Run it: ")[2].splitlines()[0].replace("FILE", "train.py"))
    run = answer(vramfit, "check run.sh --gpu H100")["run"]
    assert (run["strategy"], run["context_parallel"]) == (strategy, 4)


@pytest.mark.parametrize(("switch", "ways"), [("--use_parallelism_config", 8), ("", 1)])
def test_the_launchers_flags_need_their_switch(vramfit, switch, ways):
    Path("train.py").write_text(SCRIPT.format(None))
    flags = f"--use_fsdp --fsdp_version 2 --num_processes 8 {switch} --parallelism_config_cp_size 8"
    Path("run.sh").write_text(f"accelerate launch {flags} train.py")
    assert answer(vramfit, "check run.sh --gpu H100")["run"]["context_parallel"] == ways
