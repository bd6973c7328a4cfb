"""Scripts and notebooks."""

import json
from pathlib import Path

import pytest

from tests.scripts.conftest import MODEL, SFT

LOADS = f"""\
import os, torch
from transformers import *
from peft import LoraConfig, get_peft_model
from datasets import load_dataset
data = load_dataset("rows")
tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
model = AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.bfloat16)
"""
TRAINS = """
data = data.map(lambda row: tokenizer(row["text"], truncation=True, max_length=256))
Trainer(model=model, args=TrainingArguments(per_device_train_batch_size=n), train_dataset=data).train()
"""
UNSLOTH = f"""\
from unsloth import FastLanguageModel
from trl import SFTTrainer, SFTConfig, GRPOTrainer, GRPOConfig
model, tokenizer = FastLanguageModel.from_pretrained("{MODEL}-bnb-4bit", max_seq_length=4096)
model = FastLanguageModel.get_peft_model(model, r=32)
"""


def notebook(*cells):
    made = [{"cell_type": "code", "source": each.splitlines(True), "outputs": []} for each in cells]
    return json.dumps({"nbformat": 4, "cells": [{"cell_type": "markdown", "source": ["# A title"]}, *made]})


@pytest.mark.parametrize(
    "code",
    [
        "n = 2 * (1 + 1) - 1",
        "a, n = 1, 3",
        "start = 'lar'; n = {'small': 1, 'large': 3}.get(f'{start}ge')",
        "def size(times=1, *, less=0):\n    return 4 * times - less\nn = size(less=1)",
        "class C:\n    def __init__(self, n):\n        self.n = n + 1\nn = C(2).n",
        "n = 1\nfor step in (1, 1):\n    n += step",
        "n = 3 if torch.cuda.get_device_capability()[0] >= 8 else 1",
        "n = 3\nif os.path.exists('x'):\n    n = 5\n    raise SystemExit",
        "n = 1\ndef grow():\n    global n\n    n = 3\ngrow()",
        "n = 3\nif False:\n    n = 64",
        "os.environ['N'] = '3'\nn = int(os.getenv('N', 1))",
        "n = len('''\n!a''')",
        "n = int(os.environ.get('N', 3))",
        # The worst of the ways that a branch could go.
        "n = 1\nif torch.rand(1) > 0.5:\n    n = 3",
        "def size():\n    if big():\n        return 3\n    return 1\nn = size()",
        "c = {'n': 3}\nif big():\n    c['n'] = 2\nn = c['n']",
        "n = 1\ntry:\n    import apex\n    n = 3\nexcept ImportError:\n    pass",
    ],
)
def test_a_value_is_followed(check, code):
    outcome = check(LOADS + code + TRAINS)
    assert (outcome.code, outcome.json["run"]["batch_size"], outcome.json["uncertain"]) == (0, 3, [])


@pytest.mark.parametrize(
    "code",
    [
        "n = int(os.environ['N'])",
        "from settings import n",
        "n = 1\nwhile more():\n    n += 1",
        "from other import merge_into\nc = {'n': 1}\nmerge_into(c)\nn = c['n']",
    ],
)
def test_an_unknown_setting_is_named_and_never_fits_until_it_is_given(check, code):
    outcome = check(LOADS + code + TRAINS)
    (doubt,) = outcome.json["uncertain"]
    assert outcome.code == 1 and "train.py, line " in doubt and "--batch-size" in doubt
    assert check(LOADS + code + TRAINS, "-b 2").code == 0


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("model = patch(model)", "patch"),
        ("model.merge_things()", "model.merge_things"),
        ("for p in model.parameters():\n    p.data = other", "data"),
        ("class Trainer(Trainer):\n    def compute_loss(self): ...", "Trainer"),
        ("teacher = AutoModelForCausalLM.from_pretrained(pick()).cuda()", "from_pretrained"),
    ],
)
def test_an_unknown_use_of_the_model_is_a_doubt(check, code, name):
    text = f"{LOADS}n = 1\n{code}{TRAINS}"
    assert check(text).code == 1 and f"--harmless {name}" in check(text).json["uncertain"][0]
    assert check(text, f"--harmless {name}").code == check(f"# vramfit: --harmless {name}\n{text}").code == 0


def test_nothing_is_run(check):
    Path("kept").write_text("")
    assert check("import os, shutil\nos.remove('kept')\nopen('made', 'w')\n" + SFT).code == 0
    assert Path("kept").exists() and not Path("made").exists()


def test_what_is_unsaid_takes_the_default_of_the_library(check):
    text = LOADS.replace(", dtype=torch.bfloat16", "") + TRAINS.replace("per_device_train_batch_size=n", "")
    old, new = (check(text, f"--versions transformers={each}").json["run"] for each in ("4.57", "5.6"))
    assert (old["dtype"], new["dtype"], new["autocast"]) == ("fp32", "bf16", "none")
    assert (new["method"], new["batch_size"], new["checkpointing"]) == ("full", 8, False)


def test_a_length_that_nothing_limits_is_a_doubt(check):
    text = LOADS + "Trainer(model=model).train()"
    assert "--sequence-len" in check(text).json["uncertain"][0]
    Path("rows.jsonl").write_text(json.dumps({"input_ids": [1] * 77}))
    assert check(text, "--dataset rows.jsonl").json["uncertain"] == []


def test_a_loop_written_by_hand(check):
    loop = """
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
data = data.map(lambda row: tokenizer(row["text"], max_length=128, truncation=True))
for step, batch in enumerate(torch.utils.data.DataLoader(data, batch_size=6)):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    if (step + 1) % 4 == 0:
        optimizer.step()
"""
    run = check(LOADS + loop).json["run"]
    read = [run[name] for name in ("trainer", "batch_size", "grad_accum", "sequence_len", "optimizer", "autocast")]
    assert read == ["manual", 6, 4, 128, "adamw_torch_fused", "bf16"]


def test_added_tokens_grow_the_vocabulary(check):
    grown = "tokenizer.add_tokens(['a', 'b'])\nmodel.resize_token_embeddings(len(tokenizer))\nn = 1"
    before, after = (check(LOADS + code + TRAINS).json["parameters"] for code in ("n = 1", grown))
    assert after - before == 2 * 2048


def test_the_card_decides_a_branch_and_emulated_bf16_is_tried_too(check):
    text = SFT.replace("max_length=512", "max_length=LENGTH, bf16=ok, fp16=not ok").replace("bfloat16", "float32")
    text = text.replace("arguments).", "arguments, peft_config=LoraConfig()).")
    text = "import torch\nfrom peft import LoraConfig\nok = torch.cuda.is_bf16_supported()\n" + text
    short, long = (text.replace("LENGTH", length) for length in ("512", "6000"))
    assert [check(short, f"--gpu {card}").json["run"]["autocast"] for card in ("T4", "L4")] == ["fp16", "bf16"]
    assert check(short, "--gpu T4").code == 0
    assert "emulated bf16" in check(long, "--gpu T4").json["uncertain"][0]


def test_unsloth_has_its_own_defaults(check):
    run = check(UNSLOTH + "SFTTrainer(model, SFTConfig()).train()").json["run"]
    read = [run[name] for name in ("trainer", "method", "lora_r", "sequence_len", "batch_size", "checkpointing")]
    assert read == ["unsloth", "qlora", 32, 4096, 4, "offloaded"]


def test_two_trainers_are_both_checked_and_the_worse_decides(check):
    second = "GRPOTrainer(model, f, GRPOConfig(per_device_train_batch_size=4096, max_completion_length=4000)).train()"
    outcome = check(f"{UNSLOTH}SFTTrainer(model).train()\n{second}")
    verdicts = [(each["run"]["task"], each["verdict"]) for each in outcome.json["runs"]]
    assert verdicts == [("sft", "fits"), ("grpo", "oom")]
    assert (outcome.code, outcome.json["place"]) == (1, "train.py, line 6")


def test_a_notebook(check):
    install = "%%capture\nif True:\n    !pip install trl==0.24.0 \\\n        transformers==4.57.1 3x\nfiles = !ls"
    found = check(notebook(install, "%%bash\nls (", SFT), name="a.ipynb").json
    assert found["run"]["versions"].items() >= {"trl": "0.24.0", "transformers": "4.57.1"}.items()
    assert {"cell 4, line 2"} == {each["place"] for each in found["settings"] if each["option"] == "batch_size"}


def test_a_notebook_may_launch_a_command(check):
    cells = notebook("BATCH = 3", f"!trl sft --model_name_or_path {MODEL} --per_device_train_batch_size $BATCH")
    assert check(cells, name="a.ipynb").json["run"]["batch_size"] == 3


def test_saved_outputs_do_not_count_against_the_limit(check):
    large = json.loads(notebook(SFT))
    large["cells"][1]["outputs"] = [{"text": ["x" * 5_000_000]}]
    assert check(json.dumps(large), name="a.ipynb").code == 0


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("x = 1\ndef (", "train.py, line 2: not valid in Python"),
        ("x = 10**10**10", "line 1: this number is over the limit"),
        ("x = 1 << 10**12", "over the limit"),
        ("x = " + "+".join("1" * 500), "nested more than 100 deep"),
        ("x = " + "(" * 5000, "line 1"),
        ("#" * 2**21, "over the limit of 1"),
        ("print(1)", "starts no training"),
        ("from trl import PPOTrainer\nPPOTrainer().train()", "line 2: PPOTrainer is not modelled"),
        ("from trl import SFTTrainer\nSFTTrainer(pick()).train()", "--model would leave model in doubt"),
        (LOADS + "model = get_peft_model(model, IA3Config())" + TRAINS, "only LoRA"),
    ],
    ids=lambda each: each[:30],
)
def test_what_cannot_be_read_is_refused_with_its_cause(check, text, said):
    outcome = check(text)
    assert outcome.code == 2 and said in outcome.err


@pytest.mark.parametrize("name", ["train.py", "a.ipynb"])
def test_write_changes_the_literal_and_nothing_else(check, vramfit, name):
    text = SFT.replace("BATCH = 2", "BATCH = 4096  # größer")
    outcome = check(notebook(text) if name.endswith("nb") else text, f"--write new{Path(name).suffix}", name)
    fix = outcome.json["fixes"][0]
    batch, steps = fix["options"]["batch_size"], fix["options"]["grad_accum"]
    assert fix["lines"][0].endswith(f"line 2: BATCH = {batch}")
    written = Path(f"new{Path(name).suffix}").read_text(encoding="utf-8")
    written = "".join(json.loads(written)["cells"][1]["source"]) if name.endswith("nb") else written
    assert written == text.replace("4096", str(batch)).replace("})", f"}}, gradient_accumulation_steps={steps})")
    assert vramfit(f"check new{Path(name).suffix} --gpu H100").code == 0


def test_write_leaves_a_literal_that_another_setting_shares(check):
    text = SFT.replace("BATCH = 2", "BATCH = 2048").replace("512", "BATCH")
    batch = check(text, "--write new.py").json["fixes"][0]["options"]["batch_size"]
    written = Path("new.py").read_text(encoding="utf-8")
    assert "BATCH = 2048" in written and f"batch_size={batch}, max_length=BATCH" in written


@pytest.mark.parametrize(
    "flags",
    [
        "python",
        "python --method full --checkpointing offloaded --optimizer adamw_8bit -b 2 --grad-accum 3",
        "python --method lora --dora --lora-dropout 0.1 --neftune --eval-batch-size 2 --expandable-segments",
        "python --quant int8 --checkpointing reentrant --kbit-prep none --modules-to-save lm_head",
        "python --trainer trl --packing --activation-offload",
        *(f"python --task {task}" for task in ("dpo", "kto", "orpo", "reward")),
        "python --task grpo --generation vllm-sleep --kl --completion-len 300 --vllm-max-model-length 1k",
        "python --task grpo --prompt-len 100",
        "python --gpus 2 --strategy fsdp2 --method lora",
        "python --gpus 4 --strategy zero3 --method full",
        "unsloth",
        "unsloth --method full -s 3000 --checkpointing false",
        "unsloth --method lora --tiled-mlp --modules-to-save lm_head --task dpo",
        "unsloth --task grpo --generation vllm --vllm-share 0.4 --prompt-len 200",
        "unsloth --task grpo --generation vllm-sleep",
    ],
)
def test_an_emitted_script_reads_back_to_the_same_run(vramfit, flags):
    target, _, flags = flags.partition(" ")
    trainer = "--trainer unsloth" * (target == "unsloth")
    Path("train.py").write_text(vramfit(f"explain {MODEL} --gpu H100 --emit {target} {flags}").out, encoding="utf-8")
    launch = "train.py"
    if "--gpus" in flags:
        Path("a.yaml").write_text(vramfit(f"explain {MODEL} --gpu H100 --emit accelerate {flags}").out)
        launch = "-- accelerate launch --config_file a.yaml train.py"
    meant = vramfit(f"explain {MODEL} --gpu H100 --format json {trainer} {flags}").json
    read = vramfit(f"check --gpu H100 --format json {launch}").json
    assert (read["run"], read["peak_bytes"], read["uncertain"]) == (meant["run"], meant["peak_bytes"], [])
