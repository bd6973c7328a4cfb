"""Ordinary code that makes a run larger than its settings say, each beside a twin that does not."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from tests.scripts.test_training import CUT, OPENING, PLAIN, SFT, doubts, read
from vramfit.readers.scripts.surroundings.parsers import STANDS_ALONE

PROMPT = "**tok('Hi', return_tensors='pt'), max_new_tokens=2048"
SIZED = SFT.replace("=1,", "=size,")
LONG = "".join(f"    part{at} = row['q'] + row['a'] + str({at})\n" for at in range(40))


def fits(text):
    return not doubts(text) and all(each.job.run.batch_size < 64 for each in read(text))


@pytest.mark.parametrize(
    "code",
    [
        f"model.generate({PROMPT}, num_beams=N)",
        f"model.generate({PROMPT}, num_return_sequences=N)",
        f"model.generate({PROMPT}, generation_config=transformers.GenerationConfig(num_beams=N))",
        f"model.generation_config.num_beams = N\nmodel.generate({PROMPT})",
        f"model.generation_config.update(num_beams=N)\nmodel.generate({PROMPT})",
        f"model.generation_config = transformers.GenerationConfig(num_beams=N)\nmodel.generate({PROMPT})",
        "model.generate(**tok(['Hi'] * N, return_tensors='pt'), max_new_tokens=2048)",
    ],
)
def test_the_rows_of_generate(code):
    assert [doubts(OPENING + SFT + code.replace("N", rows)) for rows in ("1", "64")] == [[], ["model.generate"]]


@pytest.mark.parametrize(
    ("code", "small", "large"),
    [
        (
            "import contextlib\nc = {'n': 1}\n@contextlib.contextmanager\ndef larger():\n    c['n'] = %s\n"
            "    try:\n        yield\n    finally:\n        c['n'] = 1\nwith larger():\n    size = c['n']",
            1,
            64,
        ),
        ("class C:\n    def __getattr__(self, name): raise AttributeError\nsize = getattr(C(), 'n', %s)", 1, 64),
        ("class C:\n    def __getattr__(self, name): %s\nsize = 1 if hasattr(C(), 'n') else 64", "...", "raise self"),
        (
            "c = SFTConfig()\nc.__dict__.update(per_device_train_batch_size=%s)\nsize = c.per_device_train_batch_size",
            1,
            64,
        ),
        ("import clearml\nc = {'n': 1}\nclearml.Task.init().%s(c)\nsize = c['n']", "upload_artifact", "connect"),
        ("import json, tuner\ntuner.tune('%s.json')\nsize = json.load(open('c.json'))['n']", "other", "c"),
        ("size = 1\nget_ipython().system('%s')", "pip install trl", "python other.py"),
        ("size = 1\nget_ipython().run_line_magic('%s', 'other')", "load_ext", "run"),
        ("size = 1\nteacher = torch.load('teacher.pt', map_location='%s')", "cpu", "cuda"),
        ("size = 1\nbank = torch.nn.Embedding(%s, 1024).cuda()", 8, 2**22),
        ("size = 1\nbest = {k: v.%sclone() for k, v in model.cuda().state_dict().items()}", "cpu().", ""),
        ("size = 1\nbest = copy.deepcopy(model%s.state_dict())", "", ".cuda()"),
    ],
    ids=range(12),
)
def test_before_training(code, small, large):
    Path("c.json").write_text('{"n": 1}')
    assert [fits(OPENING + code % each + SIZED) for each in (small, large)] == [True, False]


@pytest.mark.parametrize("filler", ["", LONG], ids=["followed", "skipped"])
@pytest.mark.parametrize(("change", "is_small"), [("c['n'] = 64", False), ("global c; c = {}", False), ("pass", True)])
def test_a_trainers_function_can_change_a_later_run(filler, change, is_small):
    code = f"c = {{'n': 1}}\ndef text(row):\n    {change}\n{filler}    return row['q']\nmore['formatting_func'] = text"
    assert fits(f"{OPENING}{code}{SFT}size = c.get('n', 64)\nmore = {{}}\ndel trainer{SIZED}") == is_small


@pytest.mark.parametrize(
    ("code", "about"),
    [
        ("trainer.data_collator.pad_to_multiple_of = 2**17", None),
        ("trainer.train_dataset = data.map(lambda row: tok(row['q']))", "train_dataset"),
    ],
)
def test_a_trainer_that_is_changed_after_it_is_built(code, about):
    text = OPENING + SFT.replace("trainer.train()", f"{code}\ntrainer.train()")
    assert about in doubts(text) if about else read(text)[0].job.run.sequence_len == 2**17


@pytest.mark.parametrize(
    ("texts", "about"),
    [
        ("[row['q'] for row in rows]", []),
        ("[row['q'] for row in rows] + [row['a'] for row in rows]", ["sequence_len"]),
        ("[each for row in rows for each in row['choices']]", ["sequence_len"]),
    ],
)
def test_a_collator_that_makes_several_rows_of_one(texts, about):
    code = f"collator = lambda rows: tok({texts}, truncation=True, max_length=16, padding=True, return_tensors='pt')"
    assert doubts(OPENING + CUT + code + PLAIN) == about


def test_a_library_that_loads_a_model_of_its_own_after_training():
    assert doubts(f"{OPENING}{SFT}import lm_eval\nlm_eval.simple_evaluate('hf', 'pretrained=x')") == ["from_pretrained"]


@pytest.mark.parametrize(("keeps", "about"), [("pass", set()), ("kept.append(trainer)", {"held"})])
def test_every_trainer_that_a_sweep_keeps_counts(keeps, about):
    body = f"model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16){SFT}{keeps}"
    loop = "for seed in range(4):\n    " + body.replace("\n", "\n    ")
    assert {*doubts(f"{OPENING}kept, more = [], {{'peft_config': LoraConfig()}}\n{loop}")} == about


@pytest.mark.parametrize(("magic", "code"), [("%load_ext autoreload", 0), ("%store -r size", 1), ("%load more.py", 1)])
def test_a_magic_that_is_not_known(check, magic, code):
    cells = [{"cell_type": "code", "source": each} for each in (OPENING, "size = 1", magic, SIZED)]
    assert check(json.dumps({"nbformat": 4, "cells": cells}), name="train.ipynb").code == code


@pytest.mark.parametrize("program", ["python hf.py", "trl sft --model_name_or_path Qwen/Qwen3-0.6B"])
@pytest.mark.parametrize(("option", "code"), [("output_dir", 0), ("do_train", 1)])
def test_an_unknown_word_after_a_switch(check, program, option, code):
    parsing = "args, = transformers.HfArgumentParser(SFTConfig).parse_args_into_dataclasses()"
    Path("hf.py").write_text(f"{OPENING}{parsing}\nSFTTrainer(model, args).train()")
    assert check(f"X=$(hostname)\n{program} --max_length 512 --{option} $X", name="run.sh").code == code


@pytest.mark.slow
def test_every_real_switch_is_known_to_need_no_value():
    trl = pytest.importorskip("trl")
    configs = (trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.RewardConfig, trl.ModelConfig, trl.ScriptArguments)
    switches = {each.name for config in configs for each in fields(config) if each.type in (bool, bool | None)}
    assert "do_train" in switches
    assert {each for each in switches if not STANDS_ALONE.fullmatch(each)} == set()
