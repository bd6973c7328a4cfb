"""A script is read, and then really run up to its train(). Both must describe the same run."""

import runpy
from pathlib import Path

import pytest

import vramfit

pytestmark = pytest.mark.slow
START = """
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, DataCollatorForLanguageModeling
from transformers import Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer
NAME = {checkpoint!r}
ON_THE_HOST = dict(use_cpu=True, report_to=[])
tokenizer = AutoTokenizer.from_pretrained(NAME)
texts = Dataset.from_list([dict(text="a " * 2000)] * 8)
rows = texts.map(lambda row: tokenizer(row["text"], truncation=True, max_length=96), remove_columns=["text"])
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
pairs = Dataset.from_list([dict(prompt="a " * 9, chosen="b " * 2000, rejected="a")] * 8)
"""
SCRIPTS = {
    "Trainer's defaults": """
model = AutoModelForCausalLM.from_pretrained(NAME)
trainer = Trainer(model, TrainingArguments(**ON_THE_HOST), collator, rows)
""",
    "adapters, and checkpointing on the model": """
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16, attn_implementation="eager")
model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
model = get_peft_model(model, LoraConfig(r=4, lora_dropout=0.1, modules_to_save=["lm_head"]))
arguments = TrainingArguments(**ON_THE_HOST, bf16=True, gradient_accumulation_steps=3, eval_strategy="epoch")
trainer = Trainer(model, arguments, collator, rows, rows)
""",
    "4 bits, prepared": """
bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_use_double_quant=True)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype="bfloat16", quantization_config=bits)
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(target_modules="all-linear"))
trainer = Trainer(model, TrainingArguments(**ON_THE_HOST, optim="paged_adamw_8bit"), collator, rows)
""",
    "an optimizer of its own, and more words": """
model = AutoModelForCausalLM.from_pretrained(NAME)
model.resize_token_embeddings(2500)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
trainer = Trainer(model, TrainingArguments(**ON_THE_HOST), collator, rows, optimizers=(optimizer, None))
""",
    "SFT's defaults": "trainer = SFTTrainer(NAME, SFTConfig(**ON_THE_HOST), train_dataset=texts)",
    "SFT, given TrainingArguments": "trainer = SFTTrainer(NAME, TrainingArguments(**ON_THE_HOST), train_dataset=texts)",
    "SFT, packed in 4 bits": """
bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype="bfloat16", quantization_config=bits)
arguments = SFTConfig(**ON_THE_HOST, packing=True, max_length=200, neftune_noise_alpha=5)
trainer = SFTTrainer(model, arguments, train_dataset=texts, peft_config=LoraConfig(use_dora=True))
""",
    "DPO": "trainer = DPOTrainer(NAME, args=DPOConfig(**ON_THE_HOST, max_length=128), train_dataset=pairs)",
    "DPO with adapters": """
model = AutoModelForCausalLM.from_pretrained(NAME, dtype="bfloat16")
trainer = DPOTrainer(model, args=DPOConfig(**ON_THE_HOST), train_dataset=pairs, peft_config=LoraConfig(r=2))
""",
    "KTO": "trainer = KTOTrainer(NAME, args=KTOConfig(**ON_THE_HOST, max_length=64), train_dataset=pairs)",
    "GRPO": """
# vramfit: --prompt-len 9
arguments = GRPOConfig(**ON_THE_HOST, num_generations=4, max_completion_length=40, beta=0.1, top_p=0.9)
trainer = GRPOTrainer(NAME, lambda completions, **_: [0.0] * len(completions), arguments, pairs)
""",
}


def described(estimate):
    run = vars(estimate.run) | {"lora_targets": sorted(estimate.run.lora_targets or ())}
    return run | {name: getattr(estimate, name) for name in ("verdict", "uncertain", "parameters", "peak_bytes")}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_reader_gives_the_live_trainers_run(name, checkpoint, monkeypatch):
    pytest.importorskip("trl")
    Path("train.py").write_text(START.format(checkpoint=checkpoint) + SCRIPTS[name] + "\ntrainer.train()\n")
    live = []
    with monkeypatch.context() as patch:
        patch.setattr("transformers.Trainer.train", lambda trainer: live.append(trainer))
        runpy.run_path("train.py")
    options = {"gpu": "A100-80GB", "versions": "installed"}
    assert described(vramfit.check("train.py", **options)) == described(vramfit.check(live[0], **options))
