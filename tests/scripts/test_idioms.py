"""Ways of writing that are common in public projects, each beside a twin that must be read otherwise."""

import inspect
import pkgutil
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.scripts.test_training import OPENING, PLAIN, SFT, doubts, mapped, read
from vramfit.estimator import assess
from vramfit.releases.accepted import LIBRARIES, keywords_of

CHAT = "[{'role': 'user', 'content': row['q']}]"


@pytest.mark.parametrize(("chat", "expected"), [(CHAT, []), (f"[{CHAT}]", ["sequence_len"])])
def test_a_slice_cuts_one_conversation_and_not_a_list_of_them(chat, expected):
    assert doubts(OPENING + mapped(f"ids = tok.apply_chat_template({chat})['input_ids'][:40]") + PLAIN) == expected


@pytest.mark.parametrize(("lora", "batch"), [("{'r': 8}", 1), ("'None'", 64)])
def test_a_part_of_a_config_is_not_equal_to_a_text(lora, batch):
    code = f"from omegaconf import OmegaConf\nsize = 1 if OmegaConf.create({{'lora': {lora}}}).lora != 'None' else 64"
    [file] = read(OPENING + code + SFT.replace("=1,", "=size,"))
    assert file.job.run.batch_size == batch


@pytest.mark.parametrize(("model", "verdict"), [("Qwen3-0.6B", "tight"), ("Qwen3-32B", "oom")])
def test_a_batch_that_is_not_known_fails_only_where_one_row_does(model, verdict):
    code = OPENING.replace("Qwen3-4B", model) + SFT.replace("=1,", "=int(input()), gradient_checkpointing=False,")
    [file] = read(code)
    assert assess(file.job).verdict == verdict


LINEAR = "list({n.split('.')[-1] for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)})"


@pytest.mark.parametrize(("rank", "verdict"), [(8, "fits"), (800, "tight")])
def test_targets_that_a_script_finds_are_bounded_by_every_module(rank, verdict):
    text = OPENING.replace("Qwen3-4B", "Qwen3-1.7B").replace('["q_proj"]', f"{LINEAR}, r={rank}") + SFT
    [found], [linear] = read(text), read(text.replace(LINEAR, "'all-linear'"))
    estimate = assess(found.job)
    assert (estimate.verdict, assess(linear.job).verdict) == (verdict, "fits")
    assert assess(linear.job).peak_bytes == estimate.peak_bytes < estimate.worst_case_bytes


ASKING = """
import inspect
taken = set(inspect.signature(SFTConfig.__init__).parameters.keys())
key = "max_length" if "max_length" in taken else "max_seq_length" if "max_seq_length" in taken else "seed"
wanted = {key: 512, "per_device_train_batch_size": 2 if key == "max_length" else 3, "no_such_keyword": 1}
SFTTrainer(model, SFTConfig(**{k: v for k, v in wanted.items() if k in taken}), train_dataset=data%s).train()
"""


@pytest.mark.parametrize(
    ("requirements", "keyword", "batch"), [("", "", 2), ("trl==0.15.2", "", 3), ("", ", tokenizer=tok", 3)]
)
def test_a_signature_is_that_of_the_releases_that_are_counted(requirements, keyword, batch):
    Path("requirements.txt").write_text(requirements, encoding="utf-8")
    [file] = read(OPENING.replace("dtype=", "torch_dtype=") + ASKING % keyword)
    assert (file.job.run.sequence_len, file.job.run.batch_size, file.job.doubts) == (512, batch, ())


@pytest.mark.slow
@pytest.mark.parametrize("path", ["trl.SFTConfig", "trl.SFTTrainer", "trl.DPOConfig", "transformers.TrainingArguments"])
def test_the_keywords_are_the_real_ones(path):
    real = inspect.signature(pkgutil.resolve_name(path)).parameters
    assert keywords_of(path, {each: version(each) for each in LIBRARIES}) == {*real}


@pytest.mark.parametrize(("script", "expected"), [("convert_hf_to_gguf.py", []), ("other.py", ["subprocess.run"])])
def test_a_conversion_to_gguf_leaves_the_card_alone(script, expected):
    code = f"import subprocess, sys\nsubprocess.run([sys.executable, 'llama.cpp/{script}', 'out'])"
    assert doubts(OPENING + SFT + code) == expected


@pytest.mark.parametrize(("batch", "verdict"), [(1, "fits"), (14, "tight")])
def test_a_checkpoint_of_an_unknown_type_is_counted_in_fp32_at_worst(batch, verdict):
    text = OPENING.replace("Qwen/Qwen3-4B", "microsoft/DialoGPT-large").replace(", dtype=torch.bfloat16", "")
    text = text.replace("q_proj", "c_attn") + mapped("ids = cut(row['q'], 256)")
    [file] = read(text + PLAIN.replace("=1)", f"={batch})"))
    assert assess(file.job).verdict == verdict
