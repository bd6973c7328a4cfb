"""An emitted file, launched on a tiny model, trains on the data that was named and leaves a model that loads."""

import gzip
import json
import re
import runpy
from pathlib import Path

import pytest
import yaml

from benchmarks.emitted import save_rows
from benchmarks.trainer_environment import save_tiny_model, save_tiny_tokenizer, trained_and_loads
from tests.trainers.conftest import MODEL
from tests.trainers.test_emit import emit

_LLAMA = {"model_type": "llama", "torch_dtype": "float32", "vocab_size": 16, "hidden_size": 32, "intermediate_size": 32}
_SMALL = "--gpu L4 -s 32 -b 2 --grad-accum 1 --checkpointing false"
_GRPO = "--task grpo --num-generations 2 --prompt-len 24"
_OBJECTIVES = [
    ("", "messages beside a prompt"),
    ("--task dpo", "pairs"),
    ("--task dpo", "whole pairs beside a prompt"),
    ("--task kto", "labelled"),
    ("--task reward", "chat pairs"),
    (_GRPO, "prompts"),
    (_GRPO, "chat prompts"),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    pytest.importorskip("trl")
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder, {**_LLAMA, "num_hidden_layers": 1, "num_attention_heads": 2})
    return folder


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, request):
    if "tiny" in request.fixturenames:
        monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_DATASETS_CACHE", Path("cache").absolute())


def launch_script(vramfit, tiny, flags, data):
    emit(vramfit, f"explain {_SMALL} --method lora {flags} --dataset {data} --emit python", "train.py", tiny)
    return runpy.run_path("train.py")["trainer"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        *(
            (f"--trainer {trainer}", rows)
            for trainer in ("transformers", "trl")
            for rows in ("messages", "conversations", "alpaca", "text", "completions")
        ),
        ("--method full --eval-batch-size 1", "messages"),
        ("--task orpo", "pairs"),
        ("--task dpo", "pairs under question"),
        ("--task dpo", "ShareGPT pairs"),
        *_OBJECTIVES,
    ],
)
def test_a_script_trains_on_its_data_and_leaves_a_model(vramfit, tiny, flags, rows):
    trainer = launch_script(vramfit, tiny, flags, save_rows(rows))
    assert len(trainer.train_dataset) + len(trainer.eval_dataset or ()) == 4
    if "--task" not in flags or "dpo" in flags:  # all six words, and no role that the template does not know
        row = trainer.train_dataset[0]
        tokens = row["prompt_ids"] + row["chosen_ids"] if "dpo" in flags else row["input_ids"]
        words = trainer.processing_class.convert_ids_to_tokens(tokens)
        assert words.count("a") == 6 and "<unk>" not in words
    assert trained_and_loads("outputs", tiny)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "rows"), [("--method full --eval-batch-size 1", "messages"), *_OBJECTIVES])
def test_trls_file_trains_and_leaves_a_model(vramfit, tiny, flags, rows):
    emit(vramfit, f"explain {_SMALL} --method lora {flags} --dataset {save_rows(rows)} --emit trl", "train.yaml", tiny)
    script = pytest.importorskip(f"trl.scripts.{flags.split()[1] if '--task' in flags else 'sft'}")
    script.main(
        *script.make_parser().parse_args_and_config(["--config", "train.yaml", "--use_cpu", "--report_to", "none"])
    )
    assert trained_and_loads("outputs", tiny)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("rows.tsv", "prompt\tcompletion\n" + "a a\t a a a a\n" * 4, "utf-8"),
        ("rows.csv", "Prompt;Completion\n" + "a a; a a a a\n" * 4, "utf-16"),
        ("rows.csv", "sep=;\nMy rows\nprompt;completion\n" + "a a; a a a a\n" * 4, "utf-8-sig"),
        ("rows.json", json.dumps({"version": 1, "data": [{"text": "a a a a a a"}] * 4}, indent=1), "utf-8"),
        ("rows.json", json.dumps([{"text": "a a a a a a"}] * 4, indent=1), "utf-8-sig"),
        ("rows.json", json.dumps([{"text": "a a a a a a"}] * 4), "utf-16"),
        ("rows.jsonl", '{"text": "a a a a a a"}\n' * 4, "utf-16"),
        ("rows.jsonl.gz", '{"text": "a a a a a a"}\n' * 4, "utf-8"),
        ("rows[1].txt", '{"text": "a a a a a a"}\n' * 4, "utf-8-sig"),
    ],
)
def test_a_script_reads_a_file_as_it_was_measured(vramfit, tiny, name, text, encoding):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode(encoding))
    rows = launch_script(vramfit, tiny, "", name).train_dataset
    assert [row["input_ids"].count(4) for row in rows] == [6] * 4


@pytest.mark.parametrize("trainer", ["transformers", "trl"])
def test_a_script_with_data_is_read_back(vramfit, trainer):
    save_tiny_tokenizer("words")
    line = f"{MODEL} --gpu L4 -s 300 --trainer {trainer} --tokenizer words --dataset {save_rows('conversations')}"
    emit(vramfit, f"explain {line} --emit python", "train.py")
    read = vramfit("check train.py --gpu L4 --format json").json
    assert (read["run"]["sequence_len"], read["uncertain"]) == (300, [])


@pytest.mark.parametrize("target", ["python", "unsloth", "trl", "axolotl", "llamafactory"])
def test_a_format_that_only_a_checkpoint_has_needs_that_checkpoint(vramfit, target):
    for quant in ("awq", "gptq", "fp8"):
        outcome = vramfit(f"explain {MODEL} --gpu H100 --quant {quant} --emit {target}")
        assert (outcome.code, outcome.out) == (2, ""), quant
        assert target != "python" or f"is not saved in {quant}" in outcome.err


@pytest.mark.parametrize("target", ["python", "trl", "axolotl", "llamafactory"])
def test_a_quantized_checkpoint_is_loaded_as_it_is(vramfit, target):
    text = emit(vramfit, f"explain Qwen/Qwen3-8B-AWQ --gpu H100 --emit {target}")
    assert "Qwen/Qwen3-8B-AWQ" in text and "4bit" not in text and "quantization_bit" not in text


def test_mxfp4_is_dequantized_as_it_was_estimated(vramfit):
    assert "dequantize=True" in emit(vramfit, "explain openai/gpt-oss-20b --gpu H200 --method lora --emit python")


@pytest.mark.parametrize("target", ["trl", "axolotl", "llamafactory"])
def test_sharded_weights_are_gathered_to_be_saved(vramfit, target):
    line = f"explain {MODEL} --gpu H100 --gpus 2 --method full --emit {target} --strategy"
    assert yaml.safe_load(emit(vramfit, f"{line} fsdp2"))["fsdp_config"]["state_dict_type"] == "FULL_STATE_DICT"
    zero = yaml.safe_load(emit(vramfit, f"{line} zero3"))["deepspeed"]["zero_optimization"]
    assert zero["stage3_gather_16bit_weights_on_model_save"]


@pytest.mark.parametrize("target", ["python", "unsloth", "trl", "axolotl", "llamafactory"])
def test_an_earlier_runs_folder_is_left_alone(vramfit, target):
    Path("outputs").mkdir()
    line = f"explain {MODEL} --gpu H100 --emit {target}"
    assert "outputs-2" in emit(vramfit, line) and "outputs-2" not in emit(vramfit, f"{line} --resume")


@pytest.mark.parametrize(
    ("words", "rows", "said"),
    [
        ("--emit python --task dpo", "messages", "chosen and rejected"),
        ("--emit python --task kto", "completions", "label"),
        ("--emit trl", "alpaca", "--emit python converts"),
        ("--emit trl", "conversations", "--emit python converts"),
        ("--emit llamafactory", "text", "prompt and completion"),
        ("--emit axolotl --task reward", "pairs", "system, input"),
    ],
)
@pytest.mark.slow
def test_rows_that_the_trainer_cannot_use_are_refused(vramfit, tiny, words, rows, said):
    outcome = vramfit(f"explain {_SMALL} {words} --dataset {save_rows(rows)}", tiny)
    assert (outcome.code, outcome.out) == (2, "") and said in " ".join(outcome.err.split())


@pytest.mark.parametrize("target", ["python", "unsloth", "trl", "axolotl", "llamafactory"])
def test_a_file_loads_only_the_shape_that_was_estimated(vramfit, target):
    Path("cut.json").write_text(vramfit(f"spec {MODEL} --set num_layers=2").out)
    Path("same.json").write_text(vramfit(f"spec {MODEL}").out)
    for model in (f"{MODEL} --set num_layers=2", "cut.json", "gpt-3-ada"):
        outcome = vramfit(f"explain {model} --gpu H100 --method lora --emit {target}")
        assert (outcome.code, outcome.out) == (2, "") and "--set hub_id" in outcome.err, model
    for model, loaded in {"cut.json --set hub_id=me/cut": "me/cut", "same.json": MODEL}.items():
        text = emit(vramfit, f"explain {model} --gpu H100 --emit {target}")
        assert re.search(rf"(?m)^(MODEL = '|base_model: |model_name_or_path: ){loaded}'?$", text)


def test_a_file_takes_the_tokenizer_that_was_measured_with(vramfit):
    save_tiny_tokenizer("words")
    line = f"explain {MODEL} --gpu L4 --tokenizer words --dataset {save_rows('messages')}"
    assert "\ntokenizer_config: words\n" in emit(vramfit, f"{line} --emit axolotl")
    assert "tokenizer_name='words'" in emit(vramfit, f"{line} --emit unsloth")
    for target in ("trl", "llamafactory"):
        assert "always takes the model's own tokenizer" in vramfit(f"{line} --emit {target}").err
    assert "embeds only 6" in vramfit(f"{line} --set vocab_size=6 --set hub_id=me/six --emit python").err


def test_a_run_resumes_in_the_last_folder(vramfit):
    for folder in ("outputs", "outputs-2"):
        Path(folder).mkdir()
    assert "\noutput_dir: outputs-2\n" in emit(vramfit, f"explain {MODEL} --gpu L4 --resume --emit trl")


def test_a_trainer_is_given_a_file_name_that_it_reads(vramfit, tiny):
    line = f"explain {tiny} --gpu L4 --method lora --dataset"
    Path(save_rows("messages")).rename("a[1].ndjson")
    assert "a[[]1].ndjson" in emit(vramfit, f"{line} a[1].ndjson --emit trl")
    assert "as .json or .jsonl" in vramfit(f"{line} a[1].ndjson --emit llamafactory").err
