"""ms-swift's GRPO, where it differs from TRL's. Its recorded runs are in test_swift.py."""

import pytest

GRPO = "swift rlhf --rlhf_type grpo --model Qwen/Qwen3-1.7B --dataset rows.jsonl --max_length 256"
COLOCATED = "--use_vllm true --vllm_mode colocate"
ASKED = "explain Qwen/Qwen3-1.7B --gpu A100-80GB --task grpo"


@pytest.fixture
def check(vramfit, tmp_path):
    def checked(text):
        (tmp_path / "train.sh").write_text(text)
        return vramfit(f"check {tmp_path / 'train.sh'} --gpu A100-80GB --format json")

    return checked


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"generation": "transformers", "prompt_len": 256, "sequence_len": 768, "kl": True, "num_generations": 8}),
        ("--beta 0 --max_new_tokens 64 --max_completion_length 32", {"kl": False, "completion_len": 64}),
        ("--gradient_accumulation_steps 8 --steps_per_generation 16", {"grad_accum": 16}),
        (COLOCATED, {"generation": "vllm", "vllm_share": 0.9}),
        (f"{COLOCATED} --sleep_level 1 --vllm_max_model_len 640", {"generation": "vllm-sleep", "sequence_len": 640}),
        ("--use_vllm true --vllm_mode server --sleep_level 1", {"generation": "server", "vllm_share": None}),
    ],
)
def test_a_command_is_read(options, expected, check):
    run = check(f"{GRPO} {options}").json["run"]
    assert {name: run.get(name) for name in expected} == expected


@pytest.mark.parametrize("option", ["multi_turn_scheduler own", "chord_sft_dataset a.jsonl", "reward_model own"])
def test_what_is_not_modelled_is_not_certain(option, check):
    outcome = check(f"{GRPO} --{option}")
    assert outcome.code != 0
    assert option.split()[0] in " ".join(outcome.json["uncertain"])


@pytest.mark.parametrize(
    ("option", "cause"), [("use_vllm", "use_vllm without vllm_mode"), ("use_liger_kernel", "Liger's GRPO loss")]
)
def test_a_refusal_names_its_cause(option, cause, check):
    outcome = check(f"{GRPO} --{option} true")
    assert outcome.code == 2
    assert cause in " ".join((outcome.out + outcome.err).split())


def sampling_peak(vramfit, flags):
    flags += " --method full --dtype bf16 --generation server --format json"
    return vramfit(f"{ASKED} {flags}").json["peaks"]["generation"]


def test_a_server_is_sent_one_bucket_at_a_time_which_the_largest_weight_can_exceed(vramfit):
    table, trl_buffers = 151936 * 2048 * 2, 2 * 2**30
    swift, trl = (sampling_peak(vramfit, f"--kl true --trainer {each}") for each in ("swift", "trl"))
    assert swift - table == pytest.approx(trl - trl_buffers, rel=0.001)


def test_zero3_gathers_the_whole_model_for_vllm(vramfit):
    flags = "--gpus 8 --strategy zero3 --kl false --versions trl=0.29 --trainer"
    swift, trl = (sampling_peak(vramfit, f"{flags} {each}") for each in ("swift", "trl"))
    assert swift - trl == pytest.approx(1.72e9 * 2, rel=0.01)  # the bucket is as large as TRL's one weight


@pytest.mark.parametrize(
    "flags",
    [
        "--prompt-len 100",
        "--generation server --method lora",
        "--generation vllm-sleep --vllm-share 0.4 --vllm-max-model-length 2048",
    ],
)
def test_an_emitted_command_reads_back_as_the_same_run(flags, vramfit, check):
    asked = f"{ASKED} --trainer swift {flags}"
    read, run = check(vramfit(f"{asked} --emit swift").out).json["run"], vramfit(f"{asked} --format json").json["run"]
    assert {name for name in run if read[name] != run[name]} <= {"saving", "lora_targets"}
