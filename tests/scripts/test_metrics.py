"""What a script's loader builds, and what its evaluation makes for compute_metrics."""

import pytest

SCRIPT = """\
import torch, transformers
from trl import SFTConfig, SFTTrainer
model = transformers.{loader}.from_pretrained("Qwen/Qwen3-0.6B", dtype=torch.bfloat16)
arguments = SFTConfig(per_device_train_batch_size=1, max_length=4096, eval_strategy="epoch", {arguments})
SFTTrainer(model, arguments, eval_dataset=[], {trainer}).train()
"""
METRICS = "compute_metrics=lambda p: {}"


def script(loader="AutoModelForCausalLM", arguments="", trainer=""):
    return SCRIPT.format(loader=loader, arguments=arguments, trainer=trainer)


@pytest.mark.parametrize(
    ("arguments", "trainer", "status"),
    [
        ("", "", 0),
        ("", METRICS + ", preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)", 1),
        ("batch_eval_metrics=True", METRICS, 1),
        ("eval_accumulation_steps=1", METRICS, 1),
    ],
)
def test_a_batchs_logits_are_made_however_soon_they_go(check, arguments, trainer, status):
    """8 x 4,096 x 151,936 logits are 27.8 GiB in bf16 and fp32."""
    assert check(script(arguments=arguments, trainer=trainer), "--gpu 4090").code == status


def test_logits_are_gathered_from_every_gpu_until_they_are_moved(check):
    answer = check(script(arguments="eval_accumulation_steps=3", trainer=METRICS), "--gpus 2")
    assert '"eval_samples": 48' in answer.out


@pytest.mark.parametrize("loader", ["AutoModel", "AutoModelForTokenClassification", "AutoModelForQuestionAnswering"])
def test_a_loader_of_another_head_is_refused(check, loader):
    assert check(script(loader)).code == 2
