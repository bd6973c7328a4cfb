"""`vramfit.check(trainer)` on real trainers."""

import copy
import pickle
import random
from types import SimpleNamespace

import pytest

import vramfit
from vramfit.gpus.capacity import capacity_for

pytestmark = pytest.mark.slow
torch, transformers, trl, peft, datasets = map(
    pytest.importorskip, ["torch", "transformers", "trl", "peft", "datasets"]
)
USUAL = {
    **{"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "max_steps": 2},
    **{"per_device_train_batch_size": 2, "dataloader_pin_memory": False},
}
MIB = 2**20


def check(trainer, **options):
    return vramfit.check(trainer, **{"gpu": "A100-80GB"} | options)


def tokenized(*lengths):
    return datasets.Dataset.from_dict({name: [[2] * each for each in lengths] for name in ("input_ids", "labels")})


@pytest.fixture
def build(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)

    def load(**keywords):
        return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **keywords)

    def plain(model=None, arguments=None, kind=transformers.Trainer, **parts):
        usual = {"train_dataset": tokenized(9, 70, 30), "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)}
        return kind(model or load(), transformers.TrainingArguments(**USUAL | (arguments or {})), **usual | parts)

    def of_trl(title, rows, arguments=None, model=checkpoint, **parts):
        config = getattr(trl, f"{title}Config")(**USUAL | (arguments or {}))
        data = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
        return getattr(trl, f"{title}Trainer")(model=model, args=config, train_dataset=data, **parts)

    return SimpleNamespace(load=load, plain=plain, trl=of_trl, tokenizer=tokenizer)


def lora(**more):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | more)


def length_of(completions, **_):
    return [float(len(each)) for each in completions]


def in_4_bits(build):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return build.load(quantization_config=config, dtype="bfloat16")


TEXTS = [{"text": "a " * 63}, {"text": "a " * 9}] * 2
PAIRS = [{"prompt": "a " * 20, "chosen": "b " * 43, "rejected": "a " * 30}] * 4
PROMPTS = [{"prompt": [{"role": "user", "content": "a " * 31}]}] * 4
SAMPLING = {"num_generations": 2, "max_completion_length": 16}
CASES = {
    "Trainer": (lambda b: b.plain(), {"trainer": "transformers", "method": "full", "sequence_len": 70}),
    "Trainer, adapters": (
        lambda b: b.plain(peft.get_peft_model(b.load(dtype="bfloat16"), lora(modules_to_save=["lm_head"]))),
        {"method": "lora", "dtype": "bf16", "adapter_dtype": "fp32", "lora_r": 4, "checkpointing": False},
    ),
    "Trainer, 4 bits": (
        lambda b: b.plain(peft.get_peft_model(peft.prepare_model_for_kbit_training(in_4_bits(b)), lora())),
        {"method": "qlora", "quant": "nf4", "dtype": "bf16", "kbit_prep": "all", "compute_dtype": "fp32"},
    ),
    "SFT": (lambda b: b.trl("SFT", TEXTS, peft_config=lora()), {"trainer": "trl", "checkpointing": "nonreentrant"}),
    "SFT, packed": (lambda b: b.trl("SFT", TEXTS, {"packing": True, "max_length": 74}), {"packing": True}),
    "DPO": (lambda b: b.trl("DPO", PAIRS), {"task": "dpo", "dpo_reference": "model"}),
    "DPO, adapters": (
        lambda b: b.trl("DPO", PAIRS, model=peft.get_peft_model(b.load(), lora())),
        {"dpo_reference": "adapters"},
    ),
    "GRPO": (
        lambda b: b.trl("GRPO", PROMPTS, SAMPLING, reward_funcs=length_of),
        {"task": "grpo", "prompt_len": 32, "completion_len": 16},
    ),
    "KTO": (lambda b: b.trl("KTO", [{"prompt": "a a", "completion": " b", "label": True}] * 4), {"task": "kto"}),
    "reward": (
        lambda b: b.trl("Reward", [{"chosen": "a a", "rejected": "b"}] * 4, peft_config=lora(task_type="SEQ_CLS")),
        {"task": "reward"},
    ),
}


def stored_bytes(tensors):
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


@pytest.mark.parametrize("case", CASES)
def test_an_ordinary_trainer_gets_a_definite_answer(case, build):
    make, expected = CASES[case]
    trainer = make(build)
    found = check(trainer)
    assert (found.verdict, found.uncertain) == ("fits", ())
    assert {name: getattr(found.run, name) for name in expected} == expected
    assert found.trainable_parameters == trainer.get_num_trainable_parameters()


@pytest.mark.parametrize("case", ["Trainer", "Trainer, adapters", "SFT", "DPO", "GRPO"])
def test_what_stays_is_what_the_trainer_really_stores(case, build):
    trainer = CASES[case][0](build)
    live = check(trainer).breakdown
    trainer.train()
    models = [each for each in (trainer.model, getattr(trainer, "ref_model", None)) if each is not None]
    moments = [each for state in trainer.optimizer.state.values() for each in state.values() if each.ndim]
    real = stored_bytes([*(each for model in models for each in model.parameters()), *moments])
    stays = sum(each.bytes for each in live if each.category in ("weights", "adapters", "optimizer"))
    assert real <= stays <= real * 1.01


@pytest.mark.parametrize(
    ("parts", "length"),
    [
        (lambda b: {"train_dataset": tokenized(9, 70, 30).select([0, 2])}, 30),
        (lambda b: {"train_dataset": list(tokenized(5, 41))}, 41),
        (lambda b: {"train_dataset": tokenized(5).with_transform(lambda _: {"input_ids": [[2] * 90]})}, 90),
        (lambda b: {"data_collator": transformers.DataCollatorForSeq2Seq(b.tokenizer, pad_to_multiple_of=64)}, 128),
        (lambda b: {"data_collator": transformers.DataCollatorForSeq2Seq(b.tokenizer, None, "max_length", 300)}, 300),
        (lambda b: {"data_collator": lambda rows: {"input_ids": torch.ones(len(rows), 200)}}, 200),
        (lambda b: {"eval_dataset": {"x": tokenized(150)}, "arguments": {"eval_strategy": "epoch"}}, 150),
        (
            lambda b: {
                "train_dataset": [{"text": "a " * 12}, {"text": "a " * 55}],
                "data_collator": lambda rows: b.tokenizer([each["text"] for each in rows], return_tensors="pt"),
                "arguments": {"remove_unused_columns": False},
            },
            55,
        ),
    ],
)  # fmt: skip
def test_the_longest_batch_is_found(parts, length, build):
    found = check(build.plain(**parts(build)))
    assert (found.workings.point.length, found.uncertain) == (length, ())


def test_a_stream_falls_back_on_the_limit_and_is_a_doubt_without_one(build):
    stream = datasets.Dataset.from_list(TEXTS).to_iterable_dataset()
    found = check(build.trl("SFT", stream, {"max_length": 256}))
    assert (found.workings.point.length, found.verdict) == (256, "fits")
    trainer = build.plain(train_dataset=tokenized(9).to_iterable_dataset())
    assert "sequence_len" in check(trainer).uncertain[0]
    assert check(trainer, sequence_len=64).verdict == "fits"


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.softmax(-1).sum()


class OwnLog(transformers.Trainer):
    def log(self, *arguments):
        super().log(*arguments)


class Samples(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **keywords):
        keywords["model"].generate(max_new_tokens=999)


class Keeps(transformers.TrainerCallback):
    def __init__(self, network):
        self.network = network

    def on_step_end(self, *_, **__):
        self.network(None)


class Saves(transformers.TrainerCallback):
    def on_save(self, args, state, control, model=None, **keywords):
        print(state.global_step, torch.cuda.max_memory_allocated())
        model.save_pretrained(args.output_dir)


def changed(model, change):
    change(model)
    return model


def upcast(model):
    model.lm_head.float()


def grow(model):
    model.model.layers.append(copy.deepcopy(model.model.layers[0]))


def hook(model):
    model.model.norm.register_forward_hook(lambda *_: None)


def adam(model, **keywords):
    return {"model": model, "optimizers": (torch.optim.AdamW(model.parameters(), **keywords), None)}


DOUBTS = {
    "compute_loss": lambda b: {"kind": OwnLoss},
    "compute_loss_func": lambda b: {"compute_loss_func": lambda *_, **__: 0},
    "Samples": lambda b: {"callbacks": [Samples()]},
    "Keeps": lambda b: {"callbacks": [Keeps(b.load())]},
    "lm_head.weight": lambda b: {"model": changed(b.load(dtype="bfloat16"), upcast)},
    "parameters": lambda b: {"model": changed(b.load(), grow)},
    "trainable": lambda b: {"model": peft.get_peft_model(b.load(), lora()).requires_grad_()},
    "hook": lambda b: {"model": changed(b.load(), hook)},
    "amsgrad": lambda b: adam(b.load(), amsgrad=True),
    "data_collator": lambda b: {"data_collator": lambda rows: {"input_ids": torch.ones(2 * len(rows), 9)}},
}


@pytest.mark.parametrize("name", DOUBTS)
def test_what_is_not_followed_is_a_doubt(name, build):
    found = check(build.plain(**DOUBTS[name](build)))
    assert name in " ".join([*found.uncertain, *found.assumed_worst])


def test_a_doubt_can_be_waived_by_name(build):
    trainer = build.plain(kind=OwnLoss)
    with pytest.raises(vramfit.DoesNotFit, match="Not certain"):
        check(trainer).require()
    check(trainer, harmless="compute_loss").require()


def test_code_that_only_logs_and_saves_is_no_doubt(build):
    callbacks = [Saves(), transformers.EarlyStoppingCallback()]
    found = check(build.plain(kind=OwnLog, callbacks=callbacks, **adam(build.load(), foreach=False)))
    assert (found.verdict, found.run.optimizer, found.run.optimizer_foreach) == ("fits", "adamw_torch", False)


@pytest.mark.parametrize(("reduce", "samples"), [(None, 5), (lambda x, _: x, 5), (lambda x, _: x.argmax(-1), 1)])
def test_the_logits_that_metrics_gather_are_counted(reduce, samples, build):
    parts = {"eval_dataset": tokenized(*[9] * 5), "compute_metrics": lambda _: {}}
    found = check(build.plain(arguments={"eval_strategy": "epoch"}, preprocess_logits_for_metrics=reduce, **parts))
    assert (found.run.eval_samples, found.verdict) == (samples, "fits")


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("Seq2SeqLM", {"model_type": "t5", "d_model": 32, "d_ff": 64, "num_layers": 1}, {"target_len": 70}),
        ("SequenceClassification", {"model_type": "bert", "hidden_size": 24, "num_labels": 5}, {"num_labels": 5}),
        ("CausalLM", {"model_type": "gpt2", "n_embd": 24, "n_layer": 1}, {"engine": "model"}),
        ("CausalLM", {"model_type": "mixtral", "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}, {}),
        ("CausalLM", {"model_type": "xglm", "d_model": 32, "ffn_dim": 64, "num_layers": 1}, {"engine": "trace"}),
    ],
)
def test_a_model_is_sized_from_its_live_config(kind, config, expected, build):
    config = transformers.AutoConfig.for_model(**config, vocab_size=100)
    found = check(build.plain(getattr(transformers, f"AutoModelFor{kind}").from_config(config)))
    assert (found.verdict, found.uncertain) == ("fits", ())
    assert {name: getattr(found.run, name) for name in expected} == expected


@pytest.mark.parametrize("targets", [{}, {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}])
def test_adapters_on_experts_are_followed(targets, build):
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 100}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**shape))
    trainer = build.plain(peft.get_peft_model(model, lora(**targets)))
    found = check(trainer)
    assert (found.uncertain, found.trainable_parameters) == ((), trainer.get_num_trainable_parameters())


def test_it_changes_no_state(build):
    import numpy

    collator = transformers.DataCollatorForLanguageModeling(build.tokenizer, mlm=False)
    trainer = build.plain(
        data_collator=lambda rows: (random.random(), torch.rand(1), numpy.random.rand(), collator(rows))[-1],
        train_dataset=tokenized(9, 3).remove_columns("labels"),
    )

    def state():
        seeds = random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().tolist()
        return (
            seeds,
            dict(vars(trainer)),
            trainer.args.to_dict(),
            trainer.model.config.to_dict(),
            trainer.model.training,
        )

    before = state()
    assert check(trainer).verdict == "fits"
    assert state() == before


def test_a_run_that_does_not_fit_gets_fixes_in_pythons_words(build):
    trainer = build.plain(train_dataset=tokenized(*[2000] * 64), arguments={"per_device_train_batch_size": 64})
    with pytest.raises(vramfit.DoesNotFit, match=r"(?s)Does not fit.*per_device_train_batch_size=\d"):
        check(trainer, vram="1GiB").require()


def test_memory_in_use_is_counted_once(build, monkeypatch, request):
    """The driver is stood in for. The model's own bytes and the idle cache come back, and another tensor's do not."""
    trainer = build.plain()
    own = stored_bytes([*trainer.model.parameters(), *trainer.model.buffers()])
    answers = {
        **{"is_available": True, "get_device_name": "Tesla T4", "get_device_capability": (7, 5)},
        **{"mem_get_info": (900 * MIB, 15000 * MIB), "memory_reserved": 100 * MIB, "memory_allocated": own + 30 * MIB},
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    capacity_for.cache_clear()
    request.addfinalizer(capacity_for.cache_clear)
    assert vramfit.check(trainer).capacity_bytes == 970 * MIB


def test_what_is_not_modelled_is_refused_by_name(build):
    with pytest.raises(vramfit.VramfitError, match="of the type LlamaForCausalLM"):
        check(build.load())
    with pytest.raises(vramfit.VramfitError, match="IA3Config"):
        check(build.plain(peft.get_peft_model(build.load(), peft.IA3Config())))


def test_several_visible_cards_are_data_parallel(build):
    trainer = build.plain()
    trainer.args._n_gpu = 2
    found = check(trainer)
    assert (found.run.strategy, found.run.gpus, found.verdict) == ("dp", 2, "fits")


@pytest.mark.parametrize(("lowest", "verdict"), [(1, "fits"), (0, "tight")])
def test_a_split_model_is_certain_only_where_its_layers_are_as_estimated(build, lowest, verdict):
    trainer = build.plain()
    trainer.model.hf_device_map = {"model.embed_tokens": 0, "model.layers.0": lowest, "model.layers.1": 1}
    trainer.model.hf_device_map |= {"model.norm": 1, "lm_head": 1}
    found = check(trainer, max_memory=["2.2MiB", "1GiB"])
    assert (found.run.strategy, found.run.gpus, found.verdict) == ("split", 2, verdict)
