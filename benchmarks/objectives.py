"""The peak model against TRL's own GRPO, KTO, ORPO and reward trainers, on a tiny model with real CPU tensors.

python -m benchmarks.objectives
"""

import gc
from itertools import product
from tempfile import TemporaryDirectory

import datasets
import peft
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from trl.experimental import orpo

from benchmarks.agreement import levels
from benchmarks.distributed import PHASES, job_for
from vramfit.estimator import timeline_of
from vramfit.measure.counters import CpuCounter
from vramfit.trace.cuda import trl_head
from vramfit.trace.fake.patching import Patches

LENGTH, PROMPT = 256, 128
_WINDOWS = {"generation": ("generation",), **PHASES}
_TRAINERS = {
    "grpo": (trl.GRPOConfig, trl.GRPOTrainer),
    "kto": (trl.KTOConfig, trl.KTOTrainer),
    "orpo": (orpo.ORPOConfig, orpo.ORPOTrainer),
    "reward": (trl.RewardConfig, trl.RewardTrainer),
}
CASES = list(product(_TRAINERS, ("lora", "full")))


def job_of(task, method):
    options = {"gpus": 1, "trainer": "trl", "autocast": "none", "optimizer": "adamw_torch_fused", "padded": True}
    options |= {"task": task, "method": method, "sequence_len": LENGTH, "checkpointing": "nonreentrant"}
    sampling = {"prompt_len": PROMPT, "num_generations": 4, "grad_accum": 2, "kl": True} if task == "grpo" else {}
    if task == "orpo":  # on the CPU, its log-probabilities are taken as they were before TRL had a kernel for them
        options["versions"] = "installed trl=1.13"
    return job_for("single", **options, **sampling)


def _tokenizer():
    """The end of a text is a word that a model with this many cannot be expected to draw."""
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1, "a": 2, "b": 3, "c": 4}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def _rows(task):
    """Every other row is a word shorter, so that each batch has padding."""
    for short in (0, 1) * 4:
        answer = " b" * (LENGTH - 2 - short - (task == "orpo"))
        pair = {"prompt": "a", "chosen": answer, "rejected": answer.replace("b", "c")}
        rows = {"grpo": {"prompt": " a" * (PROMPT - short)}, "kto": {"prompt": "a", "completion": answer}}
        yield rows.get(task, pair) | ({"label": bool(short)} if task == "kto" else {})


def _model(job):
    config = {name: value for name, value in job.model.config.items() if name != "model_type"}
    config = transformers.LlamaConfig(**config, attn_implementation="eager", pad_token_id=0, num_labels=1)
    kind = transformers.LlamaForSequenceClassification if job.objective.scores else transformers.LlamaForCausalLM
    return kind(config)


def _trainer(job, folder):
    run, (config, kind) = job.run, _TRAINERS[job.run.task]
    _model(job).save_pretrained(folder)
    settings = {"per_device_train_batch_size": run.batch_size, "gradient_accumulation_steps": run.grad_accum}
    settings |= {"max_steps": 2, "bf16": False, "use_cpu": True, "save_strategy": "no", "logging_strategy": "no"}
    settings |= {"model_init_kwargs": {"attn_implementation": "eager"}, "disable_tqdm": True, "report_to": []}
    parts = {"train_dataset": datasets.Dataset.from_list(list(_rows(run.task))), "processing_class": _tokenizer()}
    if job.objective.generates:
        settings |= {"max_completion_length": run.completion_len, "num_generations": run.num_generations, "beta": 0.1}
        settings["generation_kwargs"] = {"min_new_tokens": run.completion_len}
        parts["reward_funcs"] = lambda completions, **_: [float(index) for index in range(len(completions))]
    else:
        settings["max_length"] = LENGTH
    if run.method == "lora":
        task_type = "SEQ_CLS" if job.objective.scores else "CAUSAL_LM"
        parts["peft_config"] = peft.LoraConfig(r=run.lora_r, target_modules=list(run.lora_targets), task_type=task_type)
    trainer = kind(model=folder, args=config(folder, **settings), **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _marked(counter, owner, name, phase, after):
    real = getattr(owner, name)

    def call(*arguments, **options):
        counter.enter(phase)
        result = real(*arguments, **options)
        counter.enter(after)
        return result

    setattr(owner, name, call)


def _cleared(parameter):
    """The skipped kernels leave their outputs unwritten."""
    parameter.grad.zero_()


def measured(job):
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder, CpuCounter() as counter, Patches() as patches:
        trl_head.install(patches)
        trainer = _trainer(job, folder)
        gc.collect()
        # What it loads comes from a mapped file, which no allocator hands out.
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            for each in model.parameters():
                each.data = each.data.clone()
        _marked(counter, trainer, "compute_loss", "forward", "forward")
        _marked(counter, trainer.accelerator, "backward", "backward", None)
        for each in filter(lambda each: each.requires_grad, trainer.model.parameters()):
            each.register_post_accumulate_grad_hook(_cleared)
        _marked(counter, trainer.accelerator, "clip_grad_norm_", "optimizer", "optimizer")
        if job.objective.generates:
            _marked(counter, trainer, "_generate", "generation", "forward")
        _marked(counter, trainer.model, "zero_grad", None, None)
        trainer.train()
    return counter.peaks


def errors(task, method):
    """The prediction's relative error in each phase."""
    torch.manual_seed(0)
    job = job_of(task, method)
    ours, theirs = levels(timeline_of(job), job.point), measured(job)
    return {
        phase: (ours["resident"] + max(ours[name] for name in _WINDOWS[phase])) / theirs[phase] - 1
        for phase in _WINDOWS
        if phase in theirs
    }


def main():
    for task, method in CASES:
        print(f"{task:7}{method:5}", *(f"{phase} {error:+.2%}" for phase, error in errors(task, method).items()))


if __name__ == "__main__":
    main()
