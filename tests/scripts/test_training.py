"""What a script does with its data, its model and its trainer, before, during and after training."""

import json
import runpy
from pathlib import Path

import pytest

from vramfit.estimator import worst_case
from vramfit.gpus.capacity import capacity_for
from vramfit.options.declared import parse_options
from vramfit.readers.scripts.opening import open_script
from vramfit.readers.scripts.script_file import Request

OPENING = """\
import copy, itertools, logging, torch, transformers
import numpy as np
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer
NAME = "Qwen/Qwen3-4B"
tok = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
data = Dataset.from_dict({"q": ["a " * 90] * 4, "a": ["a " * 90] * 4})
collator, more = None, {}
def cut(text, most):
    return tok(text, truncation=True, max_length=most)["input_ids"]
"""
PLAIN = """
trainer = Trainer(model, TrainingArguments(per_device_train_batch_size=1), collator, data, **more)
trainer.train()
"""
SFT = """
trainer = SFTTrainer(model, SFTConfig(per_device_train_batch_size=1, max_length=2048), train_dataset=data, **more)
trainer.train()
"""
CUT = "data = data.map(lambda row: {'input_ids': cut(row['q'], 16)}, remove_columns=['q', 'a'])\n"
LOOP = f"""{CUT}
optimizer = torch.optim.AdamW(model.parameters())
for batch in DataLoader(data, batch_size=2):
"""
STEP = "    model(**batch).loss.backward()\n    optimizer.step()\n"


def mapped(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    return f"def encode(row):\n{body}    return {{'input_ids': ids}}\ndata = data.map(encode)"


WHOLE = "ids = tok(row['q'])['input_ids'] + tok(row['a'])['input_ids']"
LENGTHS = [
    (mapped("ids = cut(row['q'], 16) + cut(row['a'], 24) + [tok.eos_token_id]"), 41),
    (mapped(WHOLE, "if len(ids) > 40:", "    ids = ids[:40]"), 40),
    (mapped(WHOLE, "ids = ids[-30:]"), 30),
    (mapped("ids = cut(row['q'], 16)", "if len(ids) < 16:", "    ids.append(0)"), 16),
    (mapped("ids = cut(row['q'], 16)", "ids.extend(cut(row['a'], 8))"), 24),
    (mapped("ids = cut(row['q'], 16)", "ids = ids + [0] * (48 - len(ids))"), 48),
    (mapped("ids = cut(row['q'], 16)", "ids = ids + tok(row['a'])['input_ids'][: 40 - len(ids)]"), 40),
    (
        f"""{CUT}
def group(rows):
    whole = {{key: list(itertools.chain(*rows[key])) for key in rows.keys()}}
    return {{key: [ids[i : i + 32] for i in range(0, len(ids), 32)] for key, ids in whole.items()}}
data = data.map(group, batched=True)""",
        32,
    ),
    (
        """
class Own(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, at):
        made = tok(texts[at], truncation=True, max_length=56, padding="max_length", return_tensors="pt")
        return {key: each.squeeze() for key, each in made.items()}
cut("a", 8)
texts, data = data["q"], Own()""",
        56,
    ),
    (
        """
class Own(torch.utils.data.Dataset):
    def __init__(self, texts):
        self.rows = []
        for text in texts:
            self.rows.append({"input_ids": cut(text, 20)})
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, at):
        return {"input_ids": self.rows[at]["input_ids"] + self.rows[at]["input_ids"]}
data = Own(data["q"])""",
        40,
    ),
    (mapped(WHOLE, "ids = ids[: min(len(row['q']), 20)]"), 20),
    (f"{CUT}collator = transformers.DataCollatorWithPadding(tok, padding='max_length', max_length=64)", 64),
    (f"{CUT}collator = transformers.DataCollatorForSeq2Seq(tok, model, pad_to_multiple_of=24)", 24),
    (
        f"""{CUT}
def collator(rows):
    most = max(len(row["input_ids"]) for row in rows)
    return {{"input_ids": torch.tensor([row["input_ids"] + [0] * (most - len(row["input_ids"])) for row in rows])}}""",
        16,
    ),
    (f"{CUT}data = data.train_test_split(0.5)['train'].shuffle().select(range(2))", 16),
]


def read(text):
    Path("train.py").write_text(text, encoding="utf-8")
    return open_script(Path("train.py"), Request(parse_options({"gpu": "L4"}), "bf16"), capacity_for("L4", None))


def doubts(text):
    """Those that have no worst case, or one for which the card has no room."""
    cases = [worst_case(file.job) for file in read(text)]
    return [doubt.about for case in cases for doubt in (*case.unbounded, *(case.bounded and case.too_costly()))]


@pytest.mark.parametrize(("code", "length"), LENGTHS, ids=range(len(LENGTHS)))
def test_the_length_that_reaches_the_model(code, length):
    (file,) = read(OPENING + code + PLAIN)
    assert (file.job.run.sequence_len, file.job.doubts) == (length, ())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_those_are_the_lengths_of_a_real_trainers_batches():
    pytest.importorskip("transformers")
    from benchmarks.trainer_environment import save_tiny_model
    from tests.scripts.test_tutorials import TINY

    save_tiny_model("tiny", TINY)
    for code, length in LENGTHS:
        Path("real.py").write_text(OPENING.replace("Qwen/Qwen3-4B", "tiny") + code + PLAIN.replace(".train()", ""))
        batches = runpy.run_path("real.py")["trainer"].get_train_dataloader()
        assert max(each["input_ids"].shape[1] for each in batches) == length, code


@pytest.mark.parametrize(
    "code",
    [
        mapped(WHOLE),
        mapped("ids = cut(row['q'], 16) + row['more']"),
        mapped("ids = cut(row['q'], 16) * row['times']"),
        mapped("ids = cut(row['q'], 16) if row['is_text'] else row['ids']"),
        mapped("ids = cut(row['q'], 16)", "for turn in row['turns']:", "    ids = ids + cut(turn, 16)"),
        mapped("ids = cut(row['q'], 16)", "for turn in row['turns']:", "    ids.extend(cut(turn, 16))"),
        mapped("ids = []", "for turn in row['turns']:", "    ids += cut(turn, 16)"),
        mapped("ids = [each for turn in row['turns'] for each in cut(turn, 16)]"),
        mapped("ids = [each for key in 'qa' for each in cut(row[key], 16)]"),
        mapped("ids = np.tile(cut(row['q'], 16), 9)"),
        mapped("ids = tok(row['q'], max_length=16, truncation=False)['input_ids']"),
        f"{CUT}data = data.map(lambda rows: {{'input_ids': [sum(rows['input_ids'], [])]}}, batched=True)",
        f"{CUT}from elsewhere import pack\ndata = pack(data)",
        f"{CUT}from elsewhere import pack\ndata = data.map(pack)",
        f"{CUT}from elsewhere import collator",
        f"{CUT}collator = lambda rows: tok.pad(rows + rows)",
        f"{CUT}def join(rows):\n    for at in range(size):\n        rows['input_ids'][at] += cut(text, 9)\n"
        "    return rows\ndata = data.map(join, batched=True)",
        "cut('a', 16)",
    ],
    ids=lambda each: each[-60:],
)
def test_a_length_that_is_not_followed_is_a_doubt(code):
    assert doubts(OPENING + code + PLAIN) == ["sequence_len"]


def test_trl_cuts_the_rows_and_a_collator_may_pad_them_again():
    padding = "more['data_collator'] = transformers.DataCollatorWithPadding(tok, 'max_length', 4096)"
    lengths = [read(OPENING + code + SFT)[0].job.run.sequence_len for code in ("", mapped(WHOLE), CUT, padding)]
    assert lengths == [2048, 2048, 16, 4096]


def test_ordinary_bookkeeping_is_no_doubt():
    code = """
import wandb
from tqdm import tqdm
log = logging.getLogger(__name__)
log.info("%s", model)
trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
for name, each in model.named_parameters():
    print(name, each.shape, each.dtype)
    if "embed" in name:
        each.requires_grad = False
device = next(model.parameters()).device
torch.ones(3).to(device)
model.config.use_cache, model.config.pad_token_id = False, tok.eos_token_id
model.generation_config.temperature = 1
wandb.watch(model)
if hasattr(model, "enable_input_require_grads"):
    model.enable_input_require_grads()
class Notes(TrainerCallback):
    def __init__(self):
        self.losses = []
    def on_log(self, args, state, control, logs=None, model=None, **rest):
        self.losses.append(logs["loss"])
        wandb.log({"loss": np.mean(self.losses)})
        model.save_pretrained(f"{args.output_dir}/{state.global_step}")
class SFTTrainer(SFTTrainer):
    def compute_loss(self, *given, **named):
        loss = super().compute_loss(*given, **named)
        print(loss)
        return loss
more["callbacks"] = [Notes(), transformers.EarlyStoppingCallback(3)]
"""
    after = """
wandb.config.update(trainer.args.to_dict())
trainer.save_model()
torch.save(model.state_dict(), "weights.pt")
print(tok.decode(model.generate(**tok("Hello", return_tensors="pt").to(model.device))[0]))
model.merge_and_unload().save_pretrained("merged")
transformers.pipeline("text-generation", model=model, tokenizer=tok)("Hello")
"""
    (file,) = read(OPENING + code + SFT + after)
    assert (file.job.doubts, file.job.run.eval_batch_size) == ((), None)


OTHER = "AutoModelForCausalLM.from_pretrained('Qwen/Qwen3-8B', dtype=torch.bfloat16)"
UNFREEZES = "for each in list(model.parameters()):\n            each.requires_grad = True"
CALLBACK = """
class Own(TrainerCallback):
    def on_epoch_end(self, *_, model, **rest):
        {}
more["callbacks"] = [Own()]"""


@pytest.mark.parametrize(
    ("before", "after", "about"),
    [
        ("model.base_model.requires_grad_(True)", "", "model.base_model.requires_grad_"),
        ("model.model.float()", "", "model.model.float"),
        ("model.config.num_hidden_layers = 80", "", "num_hidden_layers"),
        ("torch.backends.cuda.enable_flash_sdp(False)", "", "enable_flash_sdp"),
        ("transformers.models.qwen3.modeling_qwen3.Qwen3MLP.forward = print", "", "forward"),
        ("ballast = torch.empty(2**33, device='cuda')", "", "torch.empty"),
        (CALLBACK.format(UNFREEZES), "", "requires_grad"),
        (CALLBACK.format(f"{OTHER}.cuda()"), "", "from_pretrained"),
        ("from elsewhere import Probe\nmore['callbacks'] = [Probe()]", "", "Probe"),
        ("class SFTTrainer(SFTTrainer):\n    def get_train_dataloader(self): ...", "", "SFTTrainer"),
        (f"class Own:\n    judge = {OTHER}.to('cuda')", "", "from_pretrained"),
        ("judge = transformers.pipeline('text-generation', 'Qwen/Qwen3-8B')", "", "from_pretrained"),
        ("import vllm\nsampler = vllm.LLM(NAME)", "", "from_pretrained"),
        (f"more['compute_metrics'] = lambda _: {OTHER}.cuda()", "", "from_pretrained"),
        ("torch.cuda.set_per_process_memory_fraction(0.25)", "", "held"),
        ("", f"{OTHER}.cuda()", "from_pretrained"),
        ("from elsewhere import score", "score(model)", "score"),
        ("", "trainer.predict(data)", "compute_metrics"),
        ("", "trainer.hyperparameter_search()", "hyperparameter_search"),
        # The card has room for these, or they are not on it.
        (f"judge = {OTHER}", "", None),
        (f"judge = {OTHER}.cuda()\ndel judge", "", None),
        ("judge = AutoModelForCausalLM.from_pretrained('Qwen/Qwen3-0.6B', device_map='auto')", "", None),
        ("torch.cuda.set_per_process_memory_fraction(0.9)", "", None),
        ("", f"del model, trainer\n{OTHER}.cuda()", None),
        ("", "AutoModelForCausalLM.from_pretrained('merged', dtype=torch.bfloat16).cuda()", None),
    ],
    ids=lambda each: str(each)[-40:],
)
def test_what_else_takes_the_card(before, after, about):
    assert {*doubts(OPENING + before + SFT + after)} == {about} - {None}


def test_evaluate_counts_and_is_named_for_the_peak(check):
    found = check(
        f"{OPENING}{CUT.replace('16', '2048')}{PLAIN}trainer.evaluate(data)".replace(
            "=1)", "=1, gradient_checkpointing=True)"
        )
    ).json
    assert (found["run"]["eval_batch_size"], found["peak_name"]) == (8, "evaluation")
    assert "The peak is in the evaluation at train.py, line 20." in found["warnings"]


def test_each_train_is_a_run():
    again = "trainer.args.per_device_train_batch_size = 3\ntrainer.train()\ntrainer.train()"
    assert [each.job.run.batch_size for each in read(OPENING + SFT + again)] == [1, 3]


def test_trl_keeps_the_defaults_of_plain_arguments():
    run = read(OPENING + "SFTTrainer(model, TrainingArguments()).train()")[0].job.run
    assert (run.checkpointing, run.autocast) == (False, "none")


@pytest.mark.parametrize(
    "code",
    [
        "class C(SFTConfig):\n  def __post_init__(self):\n    self.per_device_train_batch_size = 5\nargs = C()",
        "args = SFTConfig()\nargs.set_dataloader(train_batch_size=5)",
    ],
)
def test_arguments_that_change_themselves(code):
    assert read(f"{OPENING}{code}\nSFTTrainer(model, args).train()")[0].job.run.batch_size == 5


def test_the_worst_path_answers_and_its_line_is_named():
    (file,) = read(OPENING + "size = 1 if torch.rand(1) else 64" + SFT.replace("=1,", "=size,"))
    assert file.job.run.batch_size == 64
    assert any("line 16 could go more than one way. The run fits on another" in each for each in file.warnings)


def test_a_path_that_the_trainer_refuses_is_dropped():
    (file,) = read(
        OPENING + "half = True if torch.rand(1) else False" + SFT.replace("=1,", "=1, bf16=True, fp16=half,")
    )
    assert (file.job.run.autocast, file.job.doubts) == ("bf16", ())


def test_a_loop_with_a_validation_loop():
    validation = """
@torch.no_grad()
def validate(loader):
    return sum(model(batch["input_ids"].cuda()).loss.item() for batch in loader)
validate(DataLoader(data, batch_size=64))"""
    (file,) = read(OPENING + LOOP + STEP + validation)
    run = file.job.run
    assert (run.batch_size, run.grad_accum, run.eval_batch_size, run.sequence_len, file.job.doubts) == (
        2,
        1,
        64,
        16,
        (),
    )


@pytest.mark.parametrize(
    ("step", "about"),
    [
        ("(model(**batch).loss + model(**batch).loss).backward()", "backward"),
        ("loss, *_ = model(**batch, return_dict=False); loss.backward()", None),
        ("model(**batch).logits.softmax(-1).mean().backward()", "loss"),
        ("torch.nn.functional.cross_entropy(model(**batch).logits.view(-1, 9), batch['labels']).backward()", None),
    ],
)
def test_a_step_that_keeps_more_is_a_doubt(step, about):
    assert doubts(f"{OPENING}{LOOP}    {step}\n    optimizer.step()") == [about] * bool(about)


def test_accelerates_loop_in_a_notebook_launcher():
    code = f"""{CUT}
from accelerate import Accelerator, notebook_launcher
from tqdm import tqdm
def train(size):
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
    net, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), DataLoader(data, size))
    for step, batch in enumerate(tqdm(loader)):
        with accelerator.accumulate(net):
            accelerator.backward(net(**{{key: each.to(accelerator.device) for key, each in batch.items()}}).loss)
            accelerator.clip_grad_norm_(net.parameters(), 1)
            optimizer.step()
notebook_launcher(train, (3,), num_processes=2)"""
    (file,) = read(OPENING + code)
    run = file.job.run
    assert (run.batch_size, run.grad_accum, run.autocast, run.gpus, file.job.doubts) == (3, 4, "bf16", 2, ())


def test_deepspeeds_own_loop():
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 3}
    Path("ds.json").write_text(json.dumps(config))
    code = f"""{CUT}
import deepspeed
engine, _, loader, _ = deepspeed.initialize(model=model, training_data=data, config="ds.json")
for batch in loader:
    engine.backward(engine(**batch).loss)
    engine.step()
engine.save_checkpoint("out")"""
    (file,) = read(OPENING + code)
    run = file.job.run
    assert (run.strategy, run.batch_size, run.autocast, file.job.doubts) == ("zero2", 3, "bf16", ())


def test_a_downloaded_model_with_a_saved_adapter():
    Path("saved").mkdir()
    Path("saved/adapter_config.json").write_text('{"peft_type": "LORA", "r": 24, "target_modules": ["v_proj"]}')
    code = """
from huggingface_hub import snapshot_download
model = AutoModelForCausalLM.from_pretrained(snapshot_download("Qwen/Qwen3-1.7B"))
model = PeftModel.from_pretrained(model, "saved", is_trainable=True)"""
    (file,) = read(OPENING + code + SFT)
    assert (file.job.model.name, file.job.run.lora_r, file.job.doubts) == ("Qwen/Qwen3-1.7B", 24, ())


@pytest.mark.parametrize(("release", "prepared"), [("0.18", "none"), ("0.21", "norms")])
def test_an_older_trl_prepares_only_the_model_that_it_wraps(check, release, prepared):
    text = OPENING.replace("bfloat16)", "bfloat16, load_in_4bit=True)") + SFT.replace("=1,", "=1, bf16=True,")
    assert check(text, f"--versions trl={release}").json["run"]["kbit_prep"] == prepared


@pytest.mark.parametrize(("image", "count", "about"), [("new('RGB', (224, 224))", 24, []), ("open(a)", 1, ["images"])])
def test_a_sample_with_several_images(image, count, about):
    code = f"""
from PIL import Image
name = "Qwen/Qwen3-VL-8B-Instruct"
model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters())
images = [Image.{image} for _ in range(24)]
prepare = transformers.AutoProcessor.from_pretrained(name)
model(**prepare(text=[text], images=images, truncation=True, max_length=2048, return_tensors="pt")).loss.backward()"""
    (file,) = read(OPENING + code)
    assert (file.job.run.images, [each.about for each in file.job.doubts]) == (count, about)
