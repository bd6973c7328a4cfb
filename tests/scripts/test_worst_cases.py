"""What a script leaves unknown is judged at its worst, where it has one."""

import pytest

MODEL = "Qwen/Qwen3-0.6B"
SCRIPT = f"""\
import os, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer
asked = int(input())
model = AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.bfloat16)
tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
callbacks, settings = [], dict(per_device_train_batch_size=1, max_length=256)
%s
SFTTrainer(model, SFTConfig(**settings), callbacks=callbacks).train()
"""
CALLBACK = """\
class Sample(TrainerCallback):
    def on_evaluate(self, args, state, control, **kwargs):
        model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=64)
callbacks = [Sample()]
"""


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("model = torch.compile(model)", "torch.compile"),
        ("settings['max_length'] = asked", "sequence_len"),
        ("settings['per_device_train_batch_size'] = min(asked, 16)", "batch_size"),
        (CALLBACK, "model.generate"),
        (f"other = AutoModelForCausalLM.from_pretrained('{MODEL}').cuda()", "from_pretrained"),
    ],
)
def test_it_fits_only_with_room_for_the_worst_case(check, code, name):
    roomy = check(SCRIPT % code).json
    assert (roomy["verdict"], roomy["uncertain"]) == ("fits", [])
    assert roomy["worst_case_bytes"] > check(SCRIPT % "").json["peak_bytes"]
    assert f"[--harmless {name}]" in roomy["assumed_worst"][0]
    assert check(SCRIPT % code, f"--vram {roomy['worst_case_bytes']} --full-rows").code == 1
    assert check(SCRIPT % code, f"--harmless {name}").json["worst_case_bytes"] is None


@pytest.mark.parametrize(
    "batch", ["asked", "min(asked, 4) * 2", "max(asked, 4)", "min(asked, 4) if input() else asked"]
)
def test_a_batch_that_nothing_limits_has_no_worst_case(check, batch):
    assert check(SCRIPT % f"settings['per_device_train_batch_size'] = {batch}").json["verdict"] == "tight"


def test_an_unknown_length_gets_the_longest_that_fits(check):
    script = SCRIPT % "settings['max_length'] = asked"
    length = check(script, "--vram 8GiB").json["longest_fitting_len"]
    assert length > 1024 and check(script, f"--vram 8GiB -s {length}").code == 0
