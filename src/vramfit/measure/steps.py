"""Loads a model with random weights, and trains it with the real trainer."""

import gc
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import transformers

from vramfit.measure.counters import Counter
from vramfit.measure.result import EVALUATION, LOADING, STEPS, TRAINING
from vramfit.options.declared import Run
from vramfit.run.job import Job
from vramfit.trace import adapters, recipe
from vramfit.trace.batches import FIRST_WORD, Batch, batch_of
from vramfit.trace.losses import Supervised
from vramfit.trainers.python.keywords import PYTHON

_MOST_WORDS = 1000  # past these come the tokens that stand for images
_REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


def train(job: Job, device: str, counter: Counter) -> None:
    run = job.run
    counter.enter(LOADING)
    base = _load(job, device)
    if run.method == "qlora":
        recipe.widen(base, run)
        if run.kbit_prep == "norms":
            recipe.keep_only_norms_wide(base, run)
    with recipe.forced_kernel(run), TemporaryDirectory() as folder:
        if run.trainer == "manual":
            _plain_loop(job, base, device, counter)
            return
        trainer = _trainer(job, base, device, folder)
        if run.method != "full":
            adapters.cast_adapters(trainer.model, job)
        if run.checkpointing == "reentrant" and run.method != "full":
            base.enable_input_require_grads()
        recipe.set_cache(base, job.evaluation_uses_cache)  # checkpointing turns it off for training
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(_Phases(counter))
        trainer.train()


def _load(job: Job, device: str) -> Any:
    model = recipe.build(job)
    if job.run.method != "qlora":
        return model.to(device)
    model = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=model.state_dict(),
        quantization_config=recipe.quantization_config(job),
        device_map={"": device},
        **recipe.loading_options(model.config, job.run),
    )
    gc.collect()  # the unquantized model
    return model


def _micro_steps(run: Run) -> int:
    """The second meets the first one's gradients, and every later one is like it."""
    return min(run.grad_accum, 2)


def _collate(job: Job, config: Any, rows: list[dict[str, Any]]) -> Batch:
    """Random words, so that a router has something to tell apart."""
    batch = batch_of(job, len(rows), has_decoder_stack=recipe.is_encoder_decoder(config))
    words = min(_MOST_WORDS, getattr(config.get_text_config(), "vocab_size", _MOST_WORDS))
    batch["input_ids"].random_(min(FIRST_WORD, words - 1), words)
    return batch | {name: torch.tensor([row[name] for row in rows]) for name in _REFERENCE_COLUMNS if name in rows[0]}


def _arguments(run: Run, device: str, folder: str) -> dict[str, Any]:
    options = vars(run) | {"grad_accum": _micro_steps(run)}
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


def _trainer(job: Job, base: Any, device: str, folder: str) -> Any:
    run, options = job.run, _arguments(job.run, device, folder)
    lora = None if run.method == "full" else adapters.lora_config(base, job)
    samples = {"train_dataset": STEPS * _micro_steps(run) * run.batch_size}
    if run.eval_batch_size:
        samples["eval_dataset"] = max(run.eval_samples or 0, run.eval_batch_size)
    parts: dict[str, Any] = {name: [{"input_ids": [0]}] * count for name, count in samples.items()}
    common: dict[str, Any] = {
        "data_collator": partial(_collate, job, base.config),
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


def _on_one_gpu(arguments: Any) -> Any:
    """Trainer would spread each batch over all the visible ones."""
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _tokenizer() -> Any:
    """TRL asks for one."""
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1}, unk_token="<pad>"))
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

    def loss_of(samples: int) -> tuple[torch.Tensor, Any]:
        batch = _collate(job, base.config, [{}] * samples)
        loss, outputs = task.loss({name: each.to(device) for name, each in batch.items()})
        return loss, outputs if run.keep_logits else None

    counter.enter(TRAINING)
    model.train()
    for _ in range(STEPS):
        for _ in range(_micro_steps(run)):
            loss, outputs = loss_of(run.batch_size)
            loss.backward()
            if not run.keep_last_output:
                del loss, outputs
        optimizer.step()
        optimizer.zero_grad()
    if run.eval_batch_size:
        counter.enter(EVALUATION)
        model.eval()
        with torch.no_grad():
            loss_of(run.eval_batch_size)
