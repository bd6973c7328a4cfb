"""What is emitted is the run that was estimated, and its own library takes it."""

import csv
import json
import random
import runpy
import shlex
from pathlib import Path

import pytest

from tests.trainers.conftest import MODEL

_CHOICES = [
    ["", "--method lora", "--method full", "--quant int8", "--quant fp4 --double-quant false -r 4"],
    ["", "-s 777 -b 3 --grad-accum 2"],
    ["", "--checkpointing false", "--checkpointing reentrant", "--checkpointing nonreentrant"],
    ["", "--attention eager", "--attention flash_attention_2", "--padded false"],
    ["", "--optimizer paged_adamw_8bit", "--eval-batch-size 2", "--task dpo", "--liger", "--versions trl=0.18"],
]
_LORA = ["--dora --lora-dropout 0.1", "--modules-to-save lm_head", "-e -m false", "--lora-targets v_proj"]
_SHARDING = [
    "ddp",
    "fsdp",
    "fsdp2 --cpu-offload all",
    "fsdp --sync-each-batch",
    "zero2 --cpu-offload optimizer",
    "zero3",
]


def emit(vramfit, line, name="out.yaml", *words):
    outcome = vramfit(line, *words)
    assert outcome.code in (0, 1), outcome.err
    Path(name).write_text(outcome.out, encoding="utf-8")
    return outcome.out


def peak(outcome):
    return next(csv.DictReader(outcome.out.splitlines()))["peak_bytes"]


@pytest.mark.parametrize("trainer", ["trl", "axolotl", "llamafactory"])
def test_emit_then_check_gives_the_same_peak(vramfit, trainer):
    chance = random.Random(trainer)
    for index in range(12):
        flags = " ".join(map(chance.choice, _CHOICES))
        flags += f" {chance.choice(_LORA)}" if "full" not in flags and index % 2 else ""
        if index < len(_SHARDING):
            flags = flags.replace("--quant int8", "") + f" --gpus 4 --strategy {_SHARDING[index]}"
        if trainer == "axolotl" and "--strategy fsdp" in flags:  # it has dropped FSDP1, and has no 4-bit DPO on FSDP2
            flags = flags.replace("--task dpo", "") + " --versions axolotl=0.19"
        if trainer == "llamafactory" and "--dora" in flags and "--method" not in flags:
            flags = flags.replace("--dora", "")
        line = f"explain {MODEL} --set num_layers=2 --set hub_id=mine/small --gpu L4 {flags}"
        text = emit(vramfit, f"{line} --emit {trainer}")
        recheck = shlex.split(text.splitlines()[1].partition("vramfit check FILE")[2])
        allocator = "--expandable-segments" * ("--expandable-segments" in recheck)
        estimated = vramfit(f"{line} --trainer {trainer} {allocator} --format csv")
        assert peak(vramfit("check out.yaml --format csv", *recheck)) == peak(estimated), flags


def test_nothing_is_emitted_that_its_trainer_refuses(vramfit):
    line = f"explain {MODEL} --gpu H100 --gpus 2 --method full"
    text = emit(vramfit, f"{line} --strategy zero3 --emit llamafactory")
    assert "pure_bf16: false" in text and "\nbf16: true" in text and "FORCE_TORCHRUN=1 llamafactory-cli" in text
    outcome = vramfit(f"{line} --strategy fsdp2 --optimizer adamw_8bit --emit axolotl")
    assert (outcome.code, outcome.out) == (2, "") and "refuses adamw_8bit with FSDP2" in outcome.err


def test_a_file_that_check_would_cap_says_why(vramfit):
    text = emit(vramfit, f"explain {MODEL} --gpu H100 --versions torch=3.0,trl=1.20 --emit trl")
    assert text.splitlines()[2].startswith("# torch 3.0 is a major release")


def test_plan_emits_its_top_row(vramfit):
    line = "google/gemma_2b --gpu T4 -r 8,16 -s 512,1024 -e false"
    text = emit(vramfit, f"{line} --emit axolotl")
    top = vramfit(f"{line} --trainer axolotl --format json").json["configs"][0]
    checked = vramfit("check out.yaml --gpu T4 --format json").json
    assert (checked["peak_bytes"], checked["verdict"]) == (top["peak_bytes"], "fits")
    assert "base_model: google/gemma-2b\n" in text
    nothing = vramfit("meta-llama/Llama-3.1-70B --gpu T4 -r 8 -s 512 -b 1 --emit trl")
    assert (nothing.code, nothing.out) == (1, "")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--emit trl --trainer axolotl", "contradicts --trainer axolotl"),
        ("--emit trl --kbit-prep all", "no setting for --kbit-prep all"),
        ("--emit python --adapter-dtype bf16", "no setting for --adapter-dtype bf16"),
        ("--emit deepspeed --strategy fsdp", "contradicts --strategy fsdp"),
        ("--emit accelerate --strategy zero2 --zero-bucket-size 1000", "Use --emit deepspeed"),
        ("--emit trl --format json", "--format does not apply"),
    ],
)
def test_what_a_file_cannot_say_is_refused(vramfit, words, said):
    outcome = vramfit(f"explain {MODEL} --gpu L4 {words}")
    assert (outcome.code, outcome.out) == (2, "") and said in outcome.err


@pytest.mark.parametrize("flags", ["", "--method full --eval-batch-size 2 --expandable-segments", "--task dpo --dora"])
def test_trl_takes_its_file(vramfit, monkeypatch, flags):
    script = pytest.importorskip("trl.scripts.dpo" if "dpo" in flags else "trl.scripts.sft")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    emit(vramfit, f"explain {MODEL} --gpu L4 -s 300 -b 3 {flags} --emit trl")
    _, training, model, _ = script.make_parser().parse_args_and_config(["--config", "out.yaml", "--use_cpu"])
    assert (training.max_length, training.per_device_train_batch_size, model.dtype) == (300, 3, "bfloat16")
    assert model.use_peft == model.load_in_4bit == ("full" not in flags)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny Llama, in a folder whose name needs quoting."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("models") / 'it\'s "a": #1 {x} \\é'
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate("?.abc")}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".", pad_token="?").save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--method full --eval-batch-size 2 --grad-accum 2",
        "--method lora --checkpointing reentrant --modules-to-save lm_head",
        "--method lora --trainer trl",
        "--method lora --task dpo",
    ],
)
def test_the_python_trains(vramfit, checkpoint, flags):
    emit(vramfit, f"explain --gpu L4 -s 16 -b 2 {flags} --emit python", "train.py", checkpoint)
    expected = vramfit(f"explain --format json {flags}", checkpoint).json["trainable_parameters"]
    script = runpy.run_path("train.py")
    trainer = script["trainer"]
    assert script["MODEL"] == str(checkpoint)
    assert trainer.state.global_step == 3 and trainer.state.log_history[-1]["train_loss"] > 0
    trained = sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
    assert trained == expected


def test_yaml_quotes_the_models_name(vramfit, checkpoint):
    yaml = pytest.importorskip("yaml")
    text = emit(vramfit, "explain --gpu L4 --emit llamafactory", "out.yaml", checkpoint)
    assert yaml.safe_load(text)["model_name_or_path"] == str(checkpoint)
    assert vramfit("check out.yaml --gpu L4").code == 0


def _checked_beside(vramfit, line, launcher):
    """The peak of a one-GPU TRL file with the launcher config, and the peak that was estimated."""
    emit(vramfit, f"explain {MODEL} --gpu L4 --method full --emit trl", "train.yaml")
    checked = vramfit(f"check train.yaml --gpu L4 --format csv {launcher}")
    return peak(checked), peak(vramfit(f"{line} --format csv"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2 --cpu-offload all", "zero1", "zero3 --cpu-offload all"])
def test_accelerate_takes_its_file(vramfit, strategy):
    launch = pytest.importorskip("accelerate.commands.launch")
    line = f"explain {MODEL} --gpu L4 --method full --trainer trl --gpus 4 --strategy {strategy}"
    emit(vramfit, f"{line} --emit accelerate")
    arguments = launch.launch_command_parser().parse_args(["--config_file", "out.yaml", "train.py"])
    arguments = launch._validate_launch_command(arguments)[0]
    assert (arguments.num_processes, arguments.mixed_precision) == (4, "bf16")
    assert (arguments.use_fsdp, arguments.use_deepspeed) == ("fsdp" in strategy, "zero" in strategy)
    if "zero" in strategy:
        assert str(arguments.zero_stage) == strategy[4]
        assert arguments.offload_param_device == ("cpu" if "all" in strategy else "none")
    elif "fsdp" in strategy:
        assert (arguments.fsdp_version, arguments.fsdp_offload_params) == ((2, True) if "2" in strategy else (1, False))
    checked, estimated = _checked_beside(vramfit, line, "--accelerate out.yaml")
    assert checked == estimated


_ZERO = ["", "--strategy zero1", "--strategy zero2 --cpu-offload optimizer --zero-overlap --zero-bucket-size 1e7"]


@pytest.mark.parametrize("flags", _ZERO)
def test_a_deepspeed_file_is_read_back(vramfit, flags):
    line = f"explain {MODEL} --gpu L4 --method full --trainer trl --gpus 4 --strategy zero3 {flags}"
    emit(vramfit, f"{line} --emit deepspeed", "ds.json")
    checked, estimated = _checked_beside(vramfit, line, "--deepspeed ds.json --gpus 4")
    assert checked == estimated


@pytest.mark.parametrize("flags", [*_ZERO, "--cpu-offload all"])
def test_deepspeed_takes_its_file(vramfit, flags):
    parser = pytest.importorskip("deepspeed.runtime.config")
    text = emit(vramfit, f"explain {MODEL} --gpu L4 -b 3 --grad-accum 2 {flags} --emit deepspeed", "ds.json")
    config, zero = parser.DeepSpeedConfig("ds.json"), json.loads(text)["zero_optimization"]
    assert (config.train_batch_size, config.bfloat16_config.enabled) == (6, True)
    assert (config.zero_config.stage, config.zero_config.reduce_bucket_size) == (
        zero["stage"],
        zero["reduce_bucket_size"],
    )
    assert (config.zero_config.offload_optimizer is not None) == ("offload" in flags)


def test_the_file_of_a_recommended_plan_trains_under_real_trl(vramfit, checkpoint, monkeypatch):
    script = pytest.importorskip("trl.scripts.sft")
    Path("rows.jsonl").write_text('{"text": "a b c a b c"}\n' * 32)
    outcome = vramfit("plan --gpu 4090 --dataset rows.jsonl --emit trl", checkpoint)
    Path("train.yaml").write_text(outcome.out, encoding="utf-8")
    monkeypatch.setenv("HF_DATASETS_CACHE", "cache")
    words = ["--config", "train.yaml", "--use_cpu", "--report_to", "none"]
    script.main(*script.make_parser().parse_args_and_config(words))
    assert outcome.code == 0 and Path("outputs/adapter_model.safetensors").is_file()
