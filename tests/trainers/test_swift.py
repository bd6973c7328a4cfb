"""ms-swift's commands and files, held to what benchmarks/swift_reference recorded of the real trainer."""

import json
import subprocess

import pytest

from benchmarks.llamafactory_reference.compare import real_peak_bytes, step_peak_bytes, tiny_models
from benchmarks.swift_reference import cases
from benchmarks.swift_reference.__main__ import job_of
from benchmarks.trainer_environment import load_results, predicted_parameters
from vramfit.trainers.common.key_lists import key_list, known_keys
from vramfit.trainers.swift.command import PROGRAM
from vramfit.trainers.swift.deepspeed import NAMED

REAL = load_results("swift")
FIELDS = {name for names in REAL["fields"].values() for name in names.split()}
MODEL = "--model Qwen/Qwen3-1.7B --dataset rows.jsonl --max_length 512"
VISION = "--model Qwen/Qwen2.5-VL-7B-Instruct --dataset rows.jsonl --max_length 2048"


@pytest.fixture(scope="module")
def folder():
    with tiny_models() as made:
        yield made


@pytest.fixture
def check(vramfit, tmp_path):
    def checked(text, name="train.sh"):
        (tmp_path / name).write_text(text)
        return vramfit(f"check {tmp_path / name} --gpu A100-80GB --format json")

    return checked


def run_of(outcome):
    return outcome.json["run"]


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_run_has_the_real_settings_types_and_peak(name, folder):
    real, job = REAL["runs"][name], job_of(folder, cases.RUNS[name], REAL["versions"])
    assert {option: getattr(job.run, option) for option in real["resolved"]} == real["resolved"]
    assert predicted_parameters(job) == real["parameters"]
    if name not in cases.WITHOUT_PEAK:
        assert step_peak_bytes(job) == pytest.approx(real_peak_bytes(job, real), rel=0.01)


def test_every_argument_is_read_harmless_or_not_modelled():
    listed = key_list("swift")
    assert listed.known - {"ENV", "train_type", *PROGRAM.variables} == FIELDS - known_keys("training_arguments")
    assert len(listed.known) == len(listed.read) + len(listed.harmless) + len(listed.unmodelled)


def test_the_named_deepspeed_configs_read_as_the_real_files(check):
    assert NAMED.keys() == REAL["configs"].keys() - {"fsdp2"}
    for name in NAMED:
        named, whole = (
            run_of(check(f"NPROC_PER_NODE=2 swift sft {MODEL} --deepspeed '{each}'"))
            for each in (name, json.dumps(REAL["configs"][name]))
        )
        assert named == whole


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"swift sft {MODEL}", {"method": "lora", "lora_r": 8, "grad_accum": 16, "eval_batch_size": None}),
        (f"swift pt {MODEL} --tuner_type full", {"task": "sft", "method": "full", "dtype": "bf16"}),
        (f"swift rlhf {MODEL}", {"task": "dpo"}),
        (f"swift sft {MODEL} --split_dataset_ratio 0.01", {"eval_batch_size": 1}),
        (f"swift sft {MODEL} --val_dataset v.jsonl --save_strategy no", {"eval_batch_size": None}),
        (f"NPROC_PER_NODE=4 swift sft {MODEL}", {"gpus": 4, "grad_accum": 4, "checkpointing": "nonreentrant"}),
        (f"NPROC_PER_NODE=2 swift sft {MODEL} --deepspeed zero2", {"strategy": "zero2", "checkpointing": "reentrant"}),
        (f"CUDA_VISIBLE_DEVICES=0,1 swift sft {MODEL}", {"strategy": "split", "gpus": 2, "grad_accum": 16}),
        (f"swift sft {MODEL} --packing true --attn_impl flash_attn", {"packing": True, "padding_free": True}),
        (f"swift sft {MODEL} --use_liger_kernel true", {"liger": True, "loss": "liger"}),
        (f"swift sft {MODEL} --use_liger_kernel true --loss_scale hermes", {"liger": True, "loss": "full"}),
        (f"swift rlhf {MODEL} --use_liger_kernel true", {"liger": True, "loss": "full"}),
        (f"MAX_PIXELS=200704 swift sft {VISION}", {"images": 8, "train_vision": False}),
        (f"IMAGE_MAX_TOKEN_NUM=512 MAX_PIXELS=200704 swift sft {VISION}", {"images": 4}),
        (f"swift sft {VISION} --model_kwargs '{{\"max_pixels\": 200704}}'", {"images": 8}),
        (f"swift sft {VISION} --freeze_vit false", {"images": 1, "train_vision": True}),
    ],
)
def test_a_command_is_read(command, expected, check):
    outcome = check(command)
    assert outcome.code == 0
    assert {name: run_of(outcome).get(name) for name in expected} == expected


def test_all_linear_leaves_stacked_experts_and_their_router_alone(check):
    run = run_of(check("swift sft --model Qwen/Qwen3-30B-A3B --dataset rows.jsonl --max_length 512"))
    assert (run["lora_attn"], run["lora_mlp"]) == (True, False)


def test_a_file_sets_its_own_environment(check, tmp_path):
    text = "ENV:\n  NPROC_PER_NODE: 2\nmodel: Qwen/Qwen3-1.7B\ndataset: [a.jsonl]\nmax_length: 512\ndeepspeed: zero3\n"
    alone = run_of(check(text, "train.yaml"))
    assert (alone["trainer"], alone["gpus"], alone["strategy"]) == ("swift", 2, "zero3")
    assert run_of(check(f"swift sft {tmp_path}/train.yaml --lora_rank 4")) == alone | {"lora_r": 4}


def test_a_config_that_only_names_a_model_and_data_is_not_taken_for_its_file(check):
    outcome = check("model: Qwen/Qwen3-1.7B\ndataset: a.jsonl\nlr: 0.1\nepochs: 3\n", "own.yaml")
    assert outcome.code == 2


@pytest.mark.parametrize(
    "option",
    ["tuner_type vera", "lora_r 64", "sequence_parallel_size 2", "external_plugins own.py", "adapters out"],
)
def test_what_is_not_modelled_is_not_certain(option, check):
    outcome = check(f"swift sft {MODEL} --{option}")
    assert outcome.code != 0
    assert option.split()[0] in " ".join(outcome.json["uncertain"])


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (f"megatron sft {MODEL}", "train.sh", "Megatron-SWIFT is not modelled"),
        ("from swift import sft_main\nsft_main()\n", "train.py", "ms-swift's Python interface is not modelled"),
        (f"swift rlhf {MODEL} --rlhf_type ppo", "train.sh", "marks the run as PPO"),
        (f"swift sft {MODEL} --task_type embedding", "train.sh", "marks the run as embedding"),
        (f"swift sft {MODEL} --fsdp fsdp2", "train.sh", "FSDP under ms-swift is not modelled"),
        (f"swift sft {MODEL} --packing true", "train.sh", "without a flash attn_impl"),
        (f"swift sft {MODEL} --torch_dtype float32 --bf16 true", "train.sh", "bf16 with fp16"),
    ],
)
def test_a_refusal_names_its_cause(text, name, cause, check):
    outcome = check(text, name)
    assert outcome.code == 2
    assert cause in " ".join((outcome.out + outcome.err).split())


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--method lora --task dpo --eval-batch-size 2",
        "--method full --gpus 2 --strategy zero3 --cpu-offload all",
        "--method lora --packing --loss liger --expandable-segments --lora-targets q_proj,v_proj",
    ],
)
def test_an_emitted_command_is_bash_and_reads_back_as_the_same_run(flags, vramfit, check):
    asked = f"explain Qwen/Qwen3-1.7B --gpu A100-80GB --trainer swift {flags}"
    text = vramfit(f"{asked} --emit swift").out
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    read, run = run_of(check(text)), run_of(vramfit(f"{asked} --format json"))
    assert {name for name in run if read[name] != run[name]} <= {"saving", "lora_targets"}
