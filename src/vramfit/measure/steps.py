"""Loads a model with random weights, and trains it with the real trainer."""

import gc
from collections.abc import Callable
from itertools import chain, repeat
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import transformers

from vramfit.measure.counters import Counter
from vramfit.measure.result import EVALUATION, LOADING, STEPS, TRAINING
from vramfit.run.job import Job
from vramfit.trace import adapters, recipe
from vramfit.trace.batches import FIRST_WORD, Batch, batch_of
from vramfit.trace.fake.patching import Patches
from vramfit.trace.images import image_inputs
from vramfit.trace.losses import Supervised
from vramfit.trainers.python.keywords import PYTHON

_MOST_WORDS = 1000  # past these come the tokens that stand for images
_WORD = "word"
_DRAWN = 1_000_003  # a prime, so that the rows of a weight still differ
_REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


def train(job: Job, device: str, counter: Counter, compile_mode: str | None = None) -> None:
    run = job.run
    counter.enter(LOADING)
    base = _load(job, device)
    if run.method == "qlora":
        recipe.upcast(base, run)
        if run.kbit_prep == "norms":
            recipe.keep_only_norms_wide(base, run)
    with recipe.forced_kernel(run), TemporaryDirectory() as folder:
        if run.trainer == "manual":
            _plain_loop(job, base, device, counter)
            return
        compiling = {"torch_compile": True, "torch_compile_mode": compile_mode} if compile_mode else {}
        trainer = _trainer(job, base, device, _arguments(job, device, folder) | compiling)
        if run.method != "full":
            adapters.cast_adapters(trainer.model, job)
        if run.checkpointing == "reentrant" and run.method != "full":
            base.enable_input_require_grads()
        recipe.set_cache(base, job.evaluation_uses_cache)  # checkpointing turns it off for training
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(_Phases(counter))
        trainer.train()


def _build(job: Job) -> Any:
    with Patches() as patches:
        for name in ("normal_", "uniform_"):
            patches.set(torch.Tensor, name, _repeating(getattr(torch.Tensor, name)))
        return recipe.build(job)


def _repeating(draw: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Drawing billions of numbers on one core takes minutes, so a large weight repeats its first ones."""

    def fill(weight: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        if weight.numel() <= _DRAWN or not weight.is_contiguous():
            return draw(weight, *arguments, **options)
        first, *rest = weight.detach().view(-1).split(_DRAWN)
        draw(first, *arguments, **options)
        for part in rest:
            part.copy_(first[: len(part)])
        return weight

    return fill


def _as_saved(model: Any) -> dict[str, torch.Tensor]:
    """A checkpoint holds a tied weight once. Under both names, it would be copied to the card twice."""
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return {name: weight for name, weight in model.state_dict().items() if name not in tied}


def _load(job: Job, device: str) -> Any:
    """Under a device map, from_pretrained leaves the allocator in another state than `to` does."""
    model, quantizes = _build(job), job.run.method == "qlora"
    if not (quantizes or job.trainer.loads_with_device_map):
        return model.to(device)
    model = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=_as_saved(model),
        # accelerate refuses to train a quantized model whose device has no index.
        device_map={"": 0 if device == "cuda" else device},
        **({"quantization_config": recipe.quantization_config(job)} if quantizes else {}),
        **recipe.loading_options(model.config, job.run),
    )
    gc.collect()  # the first model
    return model


def micro_steps(job: Job) -> int:
    """The second meets the first one's gradients, and every later one is like it. GRPO samples for them all at once."""
    return job.run.grad_accum if job.objective.generates else min(job.run.grad_accum, 2)


def _collate(job: Job, config: Any, rows: list[dict[str, Any]]) -> Batch:
    """Random words and pixels, so that a router has something to tell apart, and no tile is taken for padding."""
    batch = batch_of(job, len(rows), has_decoder_stack=recipe.is_encoder_decoder(config))
    words = min(_MOST_WORDS, getattr(config.get_text_config(), "vocab_size", _MOST_WORDS))
    batch["input_ids"].random_(min(FIRST_WORD, words - 1), words)
    if job.run.images:
        batch |= image_inputs(job, batch["input_ids"], config)
        batch["pixel_values"].uniform_()
    return batch | {name: torch.tensor([row[name] for row in rows]) for name in _REFERENCE_COLUMNS if name in rows[0]}


def _collator(job: Job, config: Any) -> Callable[[list[dict[str, Any]]], Batch]:
    """Where lengths vary, the first step is about half as long, as in the replay that gives the verdict."""
    short = job.at(job.point._replace(length=(job.point.length + 1) // 2))
    is_short = job.lengths_vary and not job.run.images  # whose tokens might not fit
    jobs = chain([short] * micro_steps(job) if is_short else [], repeat(job))
    return lambda rows: _collate(next(jobs), config, rows)


def _arguments(job: Job, device: str, folder: str) -> dict[str, Any]:
    run = job.run
    options = vars(run) | {"grad_accum": micro_steps(job)}
    if run.checkpointing != "reentrant":
        options["checkpointing"] = run.checkpointing and "nonreentrant"
    evaluation = {"eval_strategy": "steps", "eval_steps": STEPS, **PYTHON.write(options, "eval_batch_size")}
    return {
        "output_dir": folder,
        "max_steps": STEPS,
        **PYTHON.write(options, "batch_size", "grad_accum", "checkpointing", "autocast", "optimizer"),
        "use_cpu": device == "cpu",
        "label_names": ["labels"],
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": [],
        "save_strategy": "no",
        "logging_strategy": "no",
        **(evaluation if run.eval_batch_size else {}),
    }


def _trainer(job: Job, base: Any, device: str, options: dict[str, Any]) -> Any:
    run = job.run
    lora = None if run.method == "full" else adapters.lora_config(base, job)
    samples = {"train_dataset": STEPS * micro_steps(job) * run.batch_size}
    if run.eval_batch_size:
        samples["eval_dataset"] = max(run.eval_samples or 0, run.eval_batch_size)
    if job.objective.generates:
        return _grpo_trainer(job, base, lora, options, samples)
    parts: dict[str, Any] = {name: [{"input_ids": [0]}] * count for name, count in samples.items()}
    common: dict[str, Any] = {
        "data_collator": _collator(job, base.config),
        "compute_metrics": (lambda _: {}) if run.eval_samples else None,
    }
    if run.trainer == "transformers":
        model = base if lora is None else peft.get_peft_model(base, lora)
        return transformers.Trainer(model, _on_one_gpu(transformers.TrainingArguments(**options)), **parts, **common)

    import datasets
    import trl

    datasets.disable_progress_bars()
    parts = {name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}
    parts |= {"peft_config": lora, "processing_class": _tokenizer()}
    kind, config = trl.SFTTrainer, trl.SFTConfig
    if run.task == "dpo":
        kind, config = trl.DPOTrainer, trl.DPOConfig
        options |= PYTHON.write(vars(run), "dpo_reference")
        parts["ref_model"] = _load(job, device) if run.dpo_reference == "model" else None
    # The collator makes the batches, so there is nothing to tokenize.
    ready = type(kind.__name__, (kind,), {"_prepare_dataset": lambda _, dataset, *__, **___: dataset})
    return ready(model=base, args=_on_one_gpu(config(**options)), **parts, **common)


def _grpo_trainer(job: Job, base: Any, lora: Any, options: dict[str, Any], samples: dict[str, int]) -> Any:
    """Every completion has the full length. In a padded run, every other prompt is a word shorter."""
    import datasets
    import trl

    run = job.run
    assert run.prompt_len
    lengths = run.prompt_len, max(1, run.prompt_len - bool(run.padded))
    prompts = {
        name: datasets.Dataset.from_dict({"prompt": [f"{_WORD} " * lengths[row % 2] for row in range(count)]})
        for name, count in samples.items()
    }
    config = trl.GRPOConfig(
        **options,
        num_generations=run.num_generations,
        max_completion_length=run.completion_len,
        generation_kwargs={"min_new_tokens": run.completion_len},
        shuffle_dataset=False,
        top_p=run.top_p or 1.0,
        beta=0.04 if run.kl else 0.0,
    )
    config.max_prompt_length = None  # older releases would cut the prompts
    return trl.GRPOTrainer(
        model=base,
        reward_funcs=_ranks,
        args=_on_one_gpu(config),
        peft_config=lora,
        processing_class=_tokenizer(),
        **prompts,
    )


def _ranks(completions: list[str], **_: Any) -> list[float]:
    """Rewards that differ, so that the advantages are not all zero."""
    return [float(rank) for rank in range(len(completions))]


def _on_one_gpu(arguments: Any) -> Any:
    """Trainer would spread each batch over all the visible ones."""
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _tokenizer() -> Any:
    """TRL asks for one."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1, _WORD: 2}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


class _Phases(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, counter: Counter) -> None:
        self.counter, self.batches = counter, 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.counter.enter(TRAINING)

    def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
        self.counter.enter(EVALUATION if control.should_evaluate else None)

    def on_prediction_step(self, *_: Any, eval_dataloader: Any, **__: Any) -> None:
        self.batches += 1
        if self.batches == len(eval_dataloader):  # what follows is done on the host
            self.counter.enter(None)


def _plain_loop(job: Job, base: Any, device: str, counter: Counter) -> None:
    run, model = job.run, base
    if run.method != "full":
        model = peft.get_peft_model(base, adapters.lora_config(base, job))
        adapters.cast_adapters(model, job)
    if run.checkpointing:
        recipe.enable_checkpointing(base, run)
    recipe.set_cache(base, job.evaluation_uses_cache)
    task, optimizer = Supervised(model, base, job, device), recipe.optimizer_for(model, run, foreach=device == "cuda")

    collate = _collator(job, base.config)

    def loss_of(samples: int) -> tuple[torch.Tensor, Any]:
        batch = collate([{}] * samples)
        loss, outputs = task.loss({name: each.to(device) for name, each in batch.items()})
        return loss, outputs if run.keep_logits else None

    model.train()
    for _ in range(STEPS):
        counter.enter(TRAINING)
        for _ in range(micro_steps(job)):
            loss, outputs = loss_of(run.batch_size)
            loss.backward()
            if not run.keep_last_output:
                del loss, outputs
        optimizer.step()
        optimizer.zero_grad()
        counter.enter(None)
    if run.eval_batch_size:
        counter.enter(EVALUATION)
        model.eval()
        with torch.no_grad():
            loss_of(run.eval_batch_size)
