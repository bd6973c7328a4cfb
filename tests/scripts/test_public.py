"""Twins of what other people's projects do."""

from pathlib import Path

import pytest

from tests.scripts.conftest import MODEL, SFT

LOADED = f"""\
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer
def load(**more):
    return AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.bfloat16, **more)
"""
SWEEP = f"""{LOADED}
import optuna
def objective(trial):
    rate = trial.suggest_categorical("rate", [1e-4, 2e-4])
    arguments = SFTConfig(per_device_train_batch_size=%s, max_length=512, learning_rate=rate)
    SFTTrainer(load(), arguments).train()
optuna.create_study().optimize(objective, n_trials=9)
"""


def definite(outcome):
    assert outcome.code in (0, 1), outcome.err
    assert not outcome.json["uncertain"]
    return outcome.json["run"]


@pytest.mark.parametrize(
    ("batch", "worst"),
    [
        ("trial.suggest_categorical('batch', [2, 8, 4])", 8),
        ("2 ** trial.suggest_int('power', 0, 2)", 4),
        ("12 // trial.suggest_int('parts', 2, 6, step=2)", 6),
    ],
)
def test_a_sweep_is_judged_by_its_worst_trial(check, batch, worst):
    assert definite(check(SWEEP % batch))["batch_size"] == worst


def test_a_sweep_too_wide_to_read_is_not_certain(check):
    assert check(SWEEP % "trial.suggest_int('batch', 1, 4096)").json["uncertain"]


def test_a_model_on_the_card_knows_its_device(check):
    train = "SFTTrainer(model, SFTConfig(per_device_train_batch_size=1 if model.device.type == 'cpu' else 3)).train()"
    assert definite(check(f"{LOADED}model = load(device_map='auto')\n{train}"))["batch_size"] == 3


@pytest.mark.parametrize(("package", "is_certain"), [("swanlab.integration.transformers", True), ("elsewhere", False)])
def test_a_callback_that_may_not_be_installed_is_read_both_ways(check, package, is_certain):
    outcome = check(f"""{LOADED}
try:
    from {package} import Tracker
except ImportError:
    Tracker = None
trainer = SFTTrainer(load(), SFTConfig(per_device_train_batch_size=1))
if Tracker is not None:
    trainer.add_callback(Tracker())
trainer.train()
""")
    assert (not outcome.json["uncertain"]) == is_certain


def test_a_serializing_base_leaves_a_dataclass_its_fields(check):
    text = f"""{LOADED}
from dataclasses import dataclass
from dataclasses_json import DataClassJsonMixin
from transformers import HfArgumentParser
@dataclass
class Options(DataClassJsonMixin):
    batch: int = 3
options = %s
SFTTrainer(load(), SFTConfig(per_device_train_batch_size=options.batch)).train()
"""
    assert definite(check(text % "HfArgumentParser(Options).parse_args_into_dataclasses()[0]"))["batch_size"] == 3
    assert check(text % "Options.from_json(input())").json["uncertain"]


@pytest.mark.parametrize(
    ("folder", "model"), [("D:/llms/llama3.2-1b", MODEL), ("/data/qwen-2.5-0.5b", "Qwen/Qwen2.5-0.5B")]
)
def test_a_folder_may_spell_its_model_loosely(check, folder, model):
    assert check(SFT.replace(MODEL, folder)).json["model"] == model


@pytest.mark.slow
def test_a_large_library_in_the_project_counts_as_unknown_code(check):
    Path("vendored").mkdir()
    for index in range(50):
        Path(f"vendored/part{index}.py").touch()
    Path("vendored/__init__.py").write_text("def setup(*given):\n" + "    x = [1, 2, 3, 4, 5, 6, 7, 8]\n" * 400)
    opening = "import vendored\nsettings = {'batch': 2}\n" + "vendored.setup()\n" * 60
    assert definite(check(opening + SFT))["batch_size"] == 2
    changed = opening + "vendored.setup(settings)\n" + SFT.replace("BATCH = 2", "BATCH = settings['batch']")
    assert check(changed).json["uncertain"]


LIGHTNING = f"""{LOADED}
import lightning as L
from torch.utils.data import DataLoader
class Tuned(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = load()
rows = AutoTokenizer.from_pretrained("{MODEL}")(open("rows").readlines(), truncation=True, max_length=640)
L.Trainer(devices=2).fit(Tuned(), DataLoader(rows, batch_size=3))
"""


@pytest.mark.parametrize(
    ("text", "title", "words"),
    [
        (LIGHTNING, "Lightning", f"explain {MODEL} --batch-size 3 --sequence-len 640 --gpus 2`"),
        (f"from mlx_lm import load, tuner\ntuner.train(load('{MODEL}'), batch_size=4)", "MLX", "1B --batch-size 4`"),
        ("from torchtune.models import llama3\nllama3.lora_llama3_8b(lora_rank=8)", "torchtune", "--lora-r 8"),
        ("from verl.trainer.main_ppo import main\nmain()", "verl", "explain MODEL`"),
        (f"from openrlhf.models import Actor\nActor('{MODEL}')", "OpenRLHF", f"explain {MODEL}`"),
        ("import diffusers\ndiffusers.UNet2DModel()(0).sample.sum().backward()", "diffusers", "language models"),
    ],
)
def test_another_framework_is_named_with_the_nearest_command(check, text, title, words):
    outcome = check(text)
    said = " ".join(outcome.err.split())
    assert outcome.code == 2
    assert f"{title} is not modelled" in said
    assert words in said


@pytest.mark.parametrize(("batch", "is_enough"), [("2", True), ("int(input())", False)])
def test_the_model_option_is_offered_only_where_it_is_enough(check, batch, is_enough):
    text = SFT.replace(f'"{MODEL}"', "input()").replace("BATCH = 2", f"BATCH = {batch}")
    said = " ".join(check(text).err.split())
    assert ("Give it with --model" in said) == is_enough
    assert ("would leave per_device_train_batch_size" in said) != is_enough
    assert (not check(text, f"--model {MODEL}").json["uncertain"]) == is_enough


def test_a_helper_from_another_framework_does_not_refuse_the_script(check):
    assert definite(check(f"import lightning\nlightning.seed_everything(0)\n{SFT}"))["batch_size"] == 2


PICTURES = """\
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
NAME = "Qwen/Qwen2.5-VL-3B-Instruct"
model = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.bfloat16).cuda()
processor, optimizer = AutoProcessor.from_pretrained(NAME), torch.optim.AdamW(model.parameters())
parts = [{"type": "image"}] * 3 + [{"type": "text", "text": %s}]
text = processor.apply_chat_template([{"role": "user", "content": parts}])
inputs = processor(text=[%s], images=[Image.new("RGB", (280, 280))] * 3, return_tensors="pt")
model(**inputs, labels=inputs["input_ids"]).loss.backward()
optimizer.step()
"""


def test_a_sample_that_the_script_spells_out_has_its_text_and_its_images(check):
    length = definite(check(PICTURES % ("'a' * 500", "text")))["sequence_len"]
    assert 500 + 3 * 100 < length < 500 + 3 * 100 + 100


@pytest.mark.parametrize("parts", [("input()", "text"), ("'a'", "text + input()"), ("'a'", "f'{text}{input()}'")])
def test_a_sample_with_unknown_text_is_not_certain(check, parts):
    assert check(PICTURES % parts).json["uncertain"]


@pytest.mark.parametrize(
    ("ids", "length"),
    [
        ("cut(row['q'], most) + cut(row['a'], 100)", 164),
        ("cut(row['q'], most) if row['x'] else cut(row['a'], 100)", 100),
        ("cut(row['q'], most) + tok(row['a'])['input_ids']", None),
    ],
)
def test_the_bound_of_one_part_is_not_that_of_the_row(check, ids, length):
    outcome = check(f"""{LOADED}
from datasets import load_dataset
from transformers import Trainer, TrainingArguments
tok, most = AutoTokenizer.from_pretrained("{MODEL}"), min(64, int(input()))
def cut(text, most):
    return tok(text, truncation=True, max_length=most)["input_ids"]
rows = load_dataset("rows", split="train").map(lambda row: {{"input_ids": {ids}}})
Trainer(load(), TrainingArguments(), train_dataset=rows).train()
""")
    assert definite(outcome)["sequence_len"] == length if length else outcome.json["uncertain"]


def test_adapters_made_by_hand_are_named_as_the_cause(check):
    outcome = check(f"""{LOADED}
from transformers import BitsAndBytesConfig, Trainer
from elsewhere import add_adapters
model = load(quantization_config=BitsAndBytesConfig(load_in_4bit=True))
add_adapters(model)
Trainer(model).train()
""")
    assert outcome.code == 2
    assert "line 10 changes a quantized model by hand" in " ".join(outcome.err.split())
