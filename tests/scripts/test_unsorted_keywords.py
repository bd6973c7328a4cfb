"""A keyword that the table does not settle is a doubt, in every call that sets a run up."""

import pytest

from tests.scripts.conftest import MODEL

SCRIPT = """
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer
bits = BitsAndBytesConfig(load_in_4bit=True, llm_int8_threshold=6.0, {bits})
model = AutoModelForCausalLM.from_pretrained("{name}", quantization_config=bits, token="x", {loader})
arguments = SFTConfig(per_device_train_batch_size=1, seed=1, {arguments})
SFTTrainer(model, arguments, peft_config=LoraConfig(lora_alpha=8, {lora}), {trainer}).train()
"""
CALLS = dict.fromkeys(("bits", "loader", "arguments", "lora", "trainer"), "")


def doubts(check, **more):
    answer = check(SCRIPT.format(name=MODEL, **CALLS | more)).json
    return " ".join([*answer["uncertain"], *answer["assumed_worst"]])


def test_harmless_keywords_and_those_that_are_off_raise_none(check):
    assert doubts(check, loader="output_attentions=False", trainer="rollout_func=None") == ""


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        *((call, "next_years_keyword=2") for call in CALLS),
        ("loader", "num_hidden_layers=99"),
        ("loader", "output_hidden_states=True"),
        ("loader", "tie_word_embeddings=False"),
        ("bits", "llm_int8_has_fp16_weight=True"),
    ],
)
def test_any_other_is_a_doubt(call, keyword, check):
    assert keyword.partition("=")[0] in doubts(check, **{call: keyword})


@pytest.mark.parametrize("optimizer", ["AdamW(model.parameters(), amsgrad=True)", "NAdam(model.parameters())"])
def test_an_optimizer_that_optim_could_not_name_is_a_doubt_and_no_error(optimizer, check):
    assert "optim" in doubts(check, trainer=f"optimizers=(torch.optim.{optimizer}, None)")


def test_a_reader_that_gives_up_offers_the_live_check(check):
    line = "vramfit.check(trainer).require()"
    assert line not in str(check(SCRIPT.format(name=MODEL, **CALLS)).json["warnings"])
    assert line in check(SCRIPT.format(name=MODEL, **CALLS | {"arguments": "**elsewhere()"})).json["warnings"][0]
    assert line in " ".join(check("import mine\nmine.main()").err.split())
