"""What vLLM needs in a GRPO run, and what a sharded model gathers in order to sample."""

import pytest
import yaml

from vramfit.estimator import prepare, timeline_of
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.units import GIB

RUN = "--task grpo -b 4 --prompt-len 256 --completion-len 512"
LONG = f"explain Qwen/Qwen3-4B-Instruct-2507 --gpu H100 --method lora {RUN} --generation vllm"
SHARDED = f"explain Qwen/Qwen3-32B --gpu A100-40GB --gpus 8 {RUN} --format json"
WHOLE_32B = 32_762_123_264 * 2
AXOLOTL = """base_model: Qwen/Qwen2.5-3B-Instruct
rl: grpo
micro_batch_size: 4
gradient_accumulation_steps: 1
gradient_checkpointing: true
learning_rate: 1.0e-5
datasets: [{path: mine.jsonl, type: rewards.transform}]
"""
LORA = "adapter: lora\nlora_r: 16\nlora_alpha: 32\nlora_target_linear: true\n"
SAMPLES = "use_vllm: true, max_completion_length: 512, num_generations: 4"
TRL = "model_name_or_path: Qwen/Qwen2.5-3B-Instruct\nnum_generations: 8\nper_device_train_batch_size: 8\nbf16: true\n"
OLD_TRL = "--versions trl=0.15,transformers=4.48,torch=2.5"


@pytest.fixture
def check(vramfit, tmp_path):
    def run(text, words="", name="train.yaml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return vramfit(f"check --gpu L40S --format json {words}", tmp_path / name).json

    return run


def doubts(answer):
    return " ".join(answer["uncertain"])


@pytest.mark.parametrize(
    ("words", "starts"),
    [
        ("", False),  # 262,144 tokens of cache are 36 GiB
        ("--vllm-max-model-length 768", True),
        ("--vllm-max-model-length sequence", True),
        ("--vllm-max-model-length 128k", False),
        ("--vllm-share 0.6", True),
        ("--gpus 2 --vllm-gpus 2", True),
        ("--versions trl=0.25", True),  # it limits the context by itself
        ("--trainer unsloth", True),
        ("--trainer axolotl --vllm-max-model-length 768", True),
        ("--trainer axolotl --vllm-max-model-length 768 --vllm-share 0.3 --versions axolotl=0.20", False),
    ],
)
def test_the_share_must_hold_cache_for_the_whole_context(vramfit, words, starts):
    assert ("does not hold" not in doubts(vramfit(f"{LONG} {words} --format json").json)) == starts


def test_the_doubt_names_the_shorter_context(vramfit):
    assert "a context of 768 (vllm_max_model_length)" in doubts(vramfit(f"{LONG} --format json").json)


def test_a_sliding_layer_caches_only_its_window(vramfit):
    """All 26 layers would take 3.25 GiB for 32,768 tokens, and the share is 4.4 GiB with 1.9 GiB of weights."""
    line = f"explain google/gemma-3-1b-it --gpu L4 --method lora {RUN} --vllm-share 0.2 --format json"
    assert not doubts(vramfit(line).json)


@pytest.mark.parametrize(("target", "name"), [("trl", "a.yaml"), ("axolotl", "a.yaml"), ("python", "a.py")])
def test_an_emitted_file_limits_the_context(vramfit, check, target, name):
    answer = check(vramfit(f"{LONG} --emit {target}").out, "--prompt-len 256", name)
    assert answer["run"]["vllm_max_model_length"] == 768
    assert "does not hold" not in doubts(answer)


def test_a_release_without_the_key_is_not_given_it(vramfit):
    assert "vllm_max_model_length" not in yaml.safe_load(vramfit(f"{LONG} --versions trl=0.25 --emit trl").out)


@pytest.mark.parametrize(
    ("words", "doubt"),
    [
        ("", "does not hold its unquantized weights"),
        ("--versions trl=1.17.1", None),
        ("--versions trl=0.25 --vllm-share 0.5", "sends packed 4-bit weights"),
        ("--trainer unsloth", None),
    ],
)
def test_whether_vllm_quantizes_follows_the_release(vramfit, words, doubt):
    line = f"explain Qwen/Qwen3-14B --gpu H100 --method qlora {RUN} --generation vllm --format json {words}"
    found = doubts(vramfit(line).json)
    assert doubt in found if doubt else not found


@pytest.mark.parametrize(
    ("words", "gathers"),
    [
        ("--strategy zero3 --method lora", True),
        ("--strategy zero3 --method lora --gather-for-generation false", False),
        ("--strategy zero3 --method lora --generation server --versions trl=1.20", True),
        ("--strategy zero3 --method lora --generation server", False),
        ("--strategy zero3 --method full --cpu-offload all", True),
        ("--strategy zero3 --method full --cpu-offload all --generation server", False),
        ("--strategy fsdp --method lora", False),
        ("--strategy fsdp --method lora --generation server", False),
        ("--strategy fsdp2 --method lora", False),
        ("--strategy fsdp2 --method lora --generation server", False),
    ],
)
def test_which_runs_gather_the_whole_model(vramfit, words, gathers):
    peak = vramfit(f"{SHARDED} {words}").json["peaks"]["generation"]
    assert WHOLE_32B < peak < 80 * GIB if gathers else peak < WHOLE_32B / 2


def test_a_sleeping_vllm_wakes_its_weights_beside_the_gathered_model(vramfit):
    line = f"{SHARDED} --strategy zero3 --method lora --generation vllm-sleep --vllm-share 0.6 --versions trl=1.20"
    assert vramfit(line.replace("A100-40GB", "H200")).json["peaks"]["generation"] > 2 * WHOLE_32B


@pytest.mark.slow
def test_vllm_starts_before_a_quantized_model_is_sharded(vramfit):
    line = f"{SHARDED} --strategy zero3 --method qlora --generation"
    beside, apart = (vramfit(f"{line} {each}").json["peaks"] for each in ("vllm", "server"))
    loading = next(iter(beside))
    assert beside[loading] - apart[loading] > 11 * GIB  # 0.3 of the card


@pytest.mark.parametrize(("trainer", "card"), [("unsloth", "B200"), ("unsloth", "L4"), ("trl --vllm-share 0.7", "L4")])
def test_a_share_that_sleeps_is_counted_once(vramfit, trainer, card):
    line = f"explain Qwen/Qwen3-0.6B --gpu {card} --task grpo --generation vllm-sleep --method lora --trainer {trainer}"
    assert vramfit(line).code == 0


@pytest.mark.parametrize(
    ("release", "mode", "section", "expected"),
    [
        ("0.19", ", vllm_mode: colocate", "", ("vllm", 0.9, None)),
        ("0.20", ", vllm_mode: colocate", "max_model_len: 2048", ("vllm", 0.9, None)),
        ("0.21", ", vllm_mode: colocate", "max_model_len: 2048", ("vllm", 0.3, 2048)),
        ("0.21", ", vllm_enable_sleep_mode: true", "gpu_memory_utilization: 0.1", ("vllm", 0.3, None)),
        ("0.19", "", "", ("vllm", 0.3, None)),
        ("0.19", ", vllm_mode: server", "max_model_len: 2048, gpu_memory_utilization: 0.8", ("server", 0.8, 2048)),
    ],
)  # fmt: skip
def test_what_axolotl_hands_to_vllm(check, release, mode, section, expected):
    run = check(f"{AXOLOTL}{LORA}trl: {{{SAMPLES}{mode}}}\nvllm: {{{section}}}", f"--versions axolotl={release}")["run"]
    assert (run["generation"], run["vllm_share"], run["vllm_max_model_length"]) == expected


@pytest.mark.parametrize("key", ["rl_beta", "dpo_beta"])
def test_axolotls_other_names_for_beta_load_a_reference(check, key):
    assert check(f"{AXOLOTL}{key}: 0.04\ntrl: {{num_generations: 4}}")["run"]["dpo_reference"] == "model"


def test_an_option_of_vllms_brings_the_trainers_share(vramfit):
    line = LONG.replace("--generation vllm", "--vllm-gpus 1 --trainer axolotl --versions axolotl=0.19 --format json")
    assert vramfit(line).json["run"]["vllm_share"] == 0.9


def test_a_limit_that_is_null_is_no_limit(check):
    text = f"{TRL}use_vllm: true\nvllm_mode: colocate\n"
    assert "fill the model's context" in " ".join(check(f"{text}max_completion_length: null")["assumed_worst"])
    assert check(f"{text}max_prompt_length: null", "--versions trl=0.25")["run"]["vllm_max_model_length"] == 32768


def test_axolotl_does_not_limit_completions_by_itself(check):
    assert "until its context is full" in doubts(check(f"{AXOLOTL}{LORA}trl: {{use_vllm: true, num_generations: 4}}"))


@pytest.mark.parametrize(
    ("keys", "generation", "doubt"),
    [
        ("", "server", "vllm_device is auto"),
        ("vllm_device: cuda:1", "server", None),
        ("vllm_device: cuda:1\nvllm_gpu_memory_utilization: 0.1", "server", "does not hold"),
        ("vllm_device: cuda:0\nvllm_gpu_memory_utilization: 0.3", "vllm", None),
    ],
)
def test_a_vllm_on_a_device_of_its_own_is_sized(check, keys, generation, doubt):
    answer = check(f"{TRL}use_peft: true\ngradient_checkpointing: true\nuse_vllm: true\n{keys}", OLD_TRL)
    assert answer["run"]["generation"] == generation
    assert doubt in doubts(answer) if doubt else not doubts(answer)


@pytest.mark.parametrize(("words", "doubted"), [("", False), ("--vllm-gpus 1", True), ("--vllm-gpus 4", False)])
def test_a_server_is_doubted_only_if_its_cards_are_known(vramfit, words, doubted):
    answer = vramfit(f"{SHARDED} --strategy fsdp2 --method lora --generation server {words}").json
    assert "vLLM has its own card" in " ".join(answer["uncertain" if doubted else "warnings"])


def test_sampling_within_an_update_meets_its_gradients(check):
    text = f"{TRL}gradient_accumulation_steps: 4\nsteps_per_generation: 2\n"
    assert "beside its gradients" in doubts(check(text))
    assert not doubts(check(f"{text}num_iterations: 2"))


@pytest.mark.slow
@pytest.mark.parametrize("more", ["--top-p 0.9", "--eval-batch-size 64"])
def test_what_else_raises_the_memory_of_sampling(vramfit, more):
    line = "explain Qwen/Qwen3-0.6B --gpu H100 --task grpo -b 8 --prompt-len 8 --completion-len 8 --format json"
    plain, raised = (vramfit(f"{line} {words}").json["peaks"]["generation"] for words in ("", more))
    assert raised > plain


@pytest.mark.parametrize(
    ("options", "rebuilds", "copies"),
    [
        ({"method": "full"}, True, False),
        ({"method": "lora", "lora_targets": "all-linear"}, True, True),
        ({"method": "lora", "generation": "server"}, False, False),
        ({"method": "lora", "versions": "trl=1.20"}, False, False),
    ],
)
def test_trl_1_21_has_vllm_build_each_module_again(options, rebuilds, copies):
    run = parse_options({"gpu": "H100", "task": "grpo", "generation": "vllm"} | options)
    kinds = {(kind.label, kind.shape) for kind in timeline_of(prepare(load_model("Qwen/Qwen3-0.6B"), run)).kinds}
    gate_and_up = (2 * 3072 * 1024,)
    assert (("vLLM's module, rebuilt", gate_and_up) in kinds) == rebuilds
    assert (("copies of weights, waiting for vLLM", gate_and_up) in kinds) == copies


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        ("vllm", True),
        ("vllm-sleep", True),
        ("server", False),
        ("vllm --versions trl=1.20", False),
    ],
)
def test_trl_1_21_starts_no_vllm_from_a_quantized_checkpoint(vramfit, words, refused):
    result = vramfit(f"explain openai/gpt-oss-20b --gpu B200 --method lora {RUN} --generation {words}")
    assert (result.code == 2, "saved quantized" in result.err) == (refused, refused)


def test_trl_1_21_shards_a_reference_by_layer_under_fsdp2(vramfit):
    line = "explain Qwen/Qwen3-8B --gpu H100 --gpus 8 --task dpo --method full --strategy fsdp2 --sequence-len 512"
    old, new = (vramfit(f"{line} --format json --versions trl={each}").json["peak_bytes"] for each in ("1.20", "1.21"))
    assert new < old - 8 * GIB  # the reference is 15 GiB, and was gathered as one unit
