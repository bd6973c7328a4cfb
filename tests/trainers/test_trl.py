"""TRL's, TrainingArguments' and peft's keys, held to the real libraries."""

import dataclasses
import json
import runpy
from pathlib import Path

import pytest

from tests.trainers import key_checks
from tests.trainers.conftest import MODEL
from tests.trainers.test_emit import checkpoint, emit  # noqa: F401
from vramfit.errors import VramfitError
from vramfit.trainers.common.arguments import CHOICES
from vramfit.trainers.common.key_lists import key_list
from vramfit.trainers.trl.tasks import other_objectives

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

RECORDED = json.loads((Path(__file__).parent / "schemas" / "trl.json").read_text(encoding="utf-8"))["fields"]
LISTS = ("training_arguments", "trl", "trl_sft", "trl_dpo")
QLORA = "use_peft: true; load_in_4bit: true"
EVALUATES = "eval_strategy: steps"
FSDP = "fsdp: full_shard auto_wrap; bnb_4bit_quant_storage: float32"
ADAPTER = f"base_model_name_or_path: {MODEL}; peft_type: LORA"
DOUBTED = [
    ("model_revision: v2", "model_revision"),
    ("model_init_kwargs: {revision: v2}", "model_init_kwargs.revision"),
    ("dataset_kwargs: {skip_prepare_dataset: true}", "dataset_kwargs.skip_prepare_dataset"),
    ("train_sampling_strategy: batch_rebalance", "train_sampling_strategy"),
    ("debug: underflow_overflow", "debug"),
    ("half_precision_backend: apex; fp16_backend: auto", "half_precision_backend"),
    ("fp16_backend: apex", "fp16_backend"),
]


def recorded(*configs):
    return {key for config in configs for key in RECORDED[config].split()}


ARGUMENTS = recorded("TrainingArguments", "Seq2SeqTrainingArguments")
# `trl vllm-serve` has a class of the same name as the training scripts' arguments.
SERVER = set(
    """
    data_parallel_size distributed_executor_backend enable_prefix_caching enforce_eager gpu_memory_utilization host
    kv_cache_dtype log_level max_model_len model port revision speculative_config tensor_parallel_size vllm_model_impl
    """.split()  # noqa: SIM905
)
SCRIPTS = recorded("ModelConfig", "ScriptArguments", "SFTScriptArguments", "DPOScriptArguments", "DatasetMixtureConfig")


def parse(task, name="train.yaml"):
    parser = pytest.importorskip(f"trl.scripts.{task}").make_parser()
    return parser.parse_args_and_config(["--config", name, "--use_cpu"])


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("training_arguments", ARGUMENTS),
        ("trl", SCRIPTS - SERVER),
        ("trl_sft", recorded("SFTConfig") - ARGUMENTS - SCRIPTS),
        ("trl_dpo", recorded("DPOConfig") - ARGUMENTS - SCRIPTS),
        ("trl_grpo", recorded("GRPOConfig", "GRPOScriptArguments") - ARGUMENTS - (SCRIPTS - SERVER)),
        ("trl_kto", recorded("KTOConfig") - ARGUMENTS - SCRIPTS),
        ("trl_orpo", recorded("ORPOConfig") - ARGUMENTS - SCRIPTS),
        ("trl_reward", recorded("RewardConfig") - ARGUMENTS - SCRIPTS),
    ],
)
def test_a_list_is_the_schema_of_the_recorded_releases(name, schema):
    assert key_checks.against_schema([key_list(name)], schema) == []


@pytest.mark.parametrize("task", ["sft", "dpo", "grpo", "kto", "reward"])
def test_the_installed_trl_has_no_other_key(task):
    parser = pytest.importorskip(f"trl.scripts.{task}").make_parser()
    ours = set().union(*(key_list(name).known for name in ("training_arguments", "trl", f"trl_{task}")))
    assert {action.dest for action in parser._actions} - ours == {"help"}


def test_pefts_list_is_loraconfig():
    fields = dataclasses.fields(pytest.importorskip("peft").LoraConfig)
    assert key_checks.against_schema([key_list("peft")], {each.name for each in fields}) == []


def test_every_choice_of_the_installed_transformers_is_taken():
    arguments = pytest.importorskip("transformers.training_args")
    kinds = {
        "optim": arguments.OptimizerNames,
        "lr_scheduler_type": arguments.SchedulerType,
        "save_strategy": arguments.SaveStrategy,
        "logging_strategy": arguments.IntervalStrategy,
        "hub_strategy": arguments.HubStrategy,
    }
    for key, names in CHOICES.items():
        assert {each.value for each in kinds[key]} <= set(names.split())


def test_no_key_of_a_modelled_task_is_a_refusal():
    names = (*LISTS, "trl_grpo", "trl_kto", "trl_orpo", "trl_reward")
    assert not set(other_objectives()) & set().union(*(key_list(name).known for name in names))


@pytest.mark.parametrize("name", [*LISTS, "peft"])
def test_each_key_does_what_its_list_says(read, name):
    task = "beta: 0.1; max_length: 64; " * (name == "trl_dpo")
    precomputes = "precompute_ref_log_probs: true; per_device_train_batch_size: 1" * (name == "trl_dpo")
    if name == "peft":
        files = [read(None, ADAPTER)]
    else:
        more = f"{EVALUATES}; use_liger_kernel: true; packing: true; {FSDP}"
        files = [
            read("trl", f"{task}{QLORA}; {precomputes}"),
            read("trl", f"{task}{QLORA}; {more}", gpus=2, versions="trl=0.19,transformers=4.53"),
        ]
    keys = key_list(name)
    # The model is looked up before the reader runs. Code from its repository runs only if the flag allows that.
    elsewhere = {"model_name_or_path", "base_model_name_or_path", "trust_remote_code"}
    by_value = {key for _, key in DOUBTED}
    by_value |= {"do_predict", "include_for_metrics"}  # in test_harmless_looking_keys.py
    assert key_checks.never_read(files, keys.read - elsewhere - by_value) == []
    assert key_checks.passed_in_silence(files, keys.unmodelled) == []
    assert key_checks.not_harmless(files[0], keys.harmless) == []


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("packing: true", {"packing": True, "padding_free": False}),
        ("packing: true; packing_strategy: wrapped", {"packing": False}),
        ("padding_free: true", {"padding_free": True}),
        ("pad_to_multiple_of: auto", {"pad_to_multiple_of": None}),
        ("pad_to_multiple_of: null", {"pad_to_multiple_of": 1}),
        ("pad_to_multiple_of: 4096", {"pad_to_multiple_of": 4096}),
        ("resume_from_checkpoint: out/checkpoint-9", {"resume": True}),
        ("resume_from_checkpoint: false", {"resume": False}),
        (f"load_best_model_at_end: true; {EVALUATES}", {"load_best_model": True}),
        ("neftune_noise_alpha: 5", {"neftune": True}),
        ("label_smoothing_factor: 0.1", {"label_smoothing": True, "loss": "full"}),
        ("label_smoothing_factor: 0.1; beta: 0.1", {"label_smoothing": False, "loss": "fused"}),
        ("model_revision: main; beta: 0.1; max_length: 64; max_prompt_length: 8", {"task": "dpo"}),
    ],
)
def test_a_key_becomes_an_option_and_no_doubt(read, body, expected):
    file = read("trl", body)
    assert ({name: getattr(file.job.run, name) for name in expected}, file.reading.doubts) == (expected, [])


@pytest.mark.parametrize(("body", "key"), DOUBTED)
def test_a_value_raises_a_doubt(read, body, key):
    assert read("trl", body).reading.too_low == [key]


def test_the_revisions_own_config_settles_its_doubt(vramfit, saved):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 64, **sizes}))
    line = f"check {saved('trl', 'model_revision: v2')} --gpu H100"
    assert (vramfit(line).code, vramfit(f"{line} --model config.json").code) == (1, 0)


def test_packing_with_room_to_spare_fits(vramfit, saved):
    answer = vramfit(f"check {saved('trl', 'packing: true; max_length: 4096')} --gpu H100 --format json").json
    assert (answer["verdict"], answer["uncertain"]) == ("fits", [])


def test_the_highest_rank_bounds_a_pattern(read):
    file = read(None, f"{ADAPTER}; r: 8; rank_pattern: {{q_proj: 64, v_proj: 4}}")
    assert (file.job.run.lora_r, file.reading.doubts) == (64, [])


@pytest.mark.parametrize(
    "body",
    [
        "beta: 0.04; temperature: 0.9",
        "max_completion_length: 8192; max_prompt_length: 512",
        "beta: 0.04; loss_type: dr_grpo",
        "vllm_mode: colocate",
        "epsilon_high: 0.28",
    ],
)
def test_grpo_is_not_read_as_dpo(vramfit, saved, body):
    outcome = vramfit(f"check {saved('trl', body)} --gpu H100 --format json")
    assert outcome.json["run"]["task"] == "grpo"


@pytest.mark.parametrize(
    ("body", "refused"),
    [
        ("optim: adamw", True),
        ("lr_scheduler_type: cosin", True),
        ("save_strategy: no", True),
        ("save_strategy: 'no'", False),
        ("lr_scheduler_type: reduce_lr_on_plateau", True),
        ("load_best_model_at_end: true", True),
        (f"load_best_model_at_end: true; {EVALUATES}; eval_steps: 300", True),
        (f"load_best_model_at_end: true; {EVALUATES}; logging_steps: 300", True),
        (f"load_best_model_at_end: true; {EVALUATES}; eval_steps: 0.1", True),
        (f"load_best_model_at_end: true; {EVALUATES}; eval_steps: 0.1; save_steps: 0.2", False),
        (f"load_best_model_at_end: true; {EVALUATES}; eval_steps: 250", False),
        ("logging_steps: 0", True),
        ("logging_steps: 0; logging_strategy: epoch", False),
        ("save_steps: 2.5", True),
        ("warmup_steps: -1", True),
        ("torch_empty_cache_steps: 0", True),
        ("learning_rate: fast", True),
        ("learning_rate: 2e-4", False),
        ("dataloader_prefetch_factor: 2", True),
        ("dataloader_prefetch_factor: 2; dataloader_num_workers: 2", False),
        ("bf16_full_eval: true; fp16_full_eval: true", True),
        ("pad_to_multiple_of: some", True),
        ("beta: 0.1; loss_type: [sigmoid, sft]; loss_weights: [1.0]", True),
    ],
)
def test_a_file_is_refused_where_trl_refuses_it(read, body, refused):
    def fails(call, *errors):
        try:
            call()
        except errors:
            return True
        return False

    assert fails(lambda: read("trl", body), VramfitError) == refused
    assert fails(lambda: parse("dpo" if "beta" in body else "sft"), ValueError, SystemExit) == refused


@pytest.mark.parametrize("loss", ["fused", "chunked"])
@pytest.mark.parametrize("trainer", ["transformers", "trl --versions trl=0.24"])
def test_a_loss_that_the_trainer_lacks_is_refused(vramfit, trainer, loss):
    outcome = vramfit(f"explain {MODEL} --gpu L4 --loss {loss} --trainer {trainer}")
    assert outcome.code == 2 and f"has no --loss {loss}" in outcome.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--packing --pad-to-multiple-of 64", {"packing": True, "pad_to_multiple_of": 64}),
        ("--padding-free --neftune", {"padding_free": True, "neftune_noise_alpha": 5}),
        ("--label-smoothing --resume", {"label_smoothing_factor": 0.1, "resume_from_checkpoint": True}),
        ("--load-best-model --eval-batch-size 2", {"load_best_model_at_end": True}),
        ("--task dpo --dpo-reference precomputed", {"precompute_ref_log_probs": True}),
    ],
)
def test_trl_reads_an_emitted_option(vramfit, flags, expected):
    emit(vramfit, f"explain {MODEL} --gpu L4 {flags} --emit trl", "train.yaml")
    training = parse("dpo" if "dpo" in flags else "sft")[1]
    assert {key: getattr(training, key) for key in expected} == expected


def test_the_script_trains_with_every_switch(vramfit, checkpoint):  # noqa: F811
    flags = "--packing --pad-to-multiple-of 8 --neftune --label-smoothing --load-best-model --eval-batch-size 1"
    emit(vramfit, f"explain --gpu L4 -s 16 --method lora --trainer trl {flags} --emit python", "train.py", checkpoint)
    trainer = runpy.run_path("train.py")["trainer"]
    assert (trainer.args.packing, trainer.args.pad_to_multiple_of, trainer.neftune_noise_alpha) == (True, 8, 5)
    assert trainer.label_smoother and trainer.state.best_model_checkpoint


@pytest.mark.parametrize(
    "flag", ["--packing", "--padding-free", "--load-best-model", "--optimizer-foreach false --optimizer adamw_torch"]
)
def test_the_script_leaves_out_no_option_in_silence(vramfit, flag):
    outcome = vramfit(f"explain {MODEL} --gpu L4 {flag} --emit python")
    assert outcome.code == 2 and f"no setting for {flag.split()[0]}" in outcome.err
