"""The length of a sequence, and GRPO's options."""

from collections.abc import Mapping
from math import lcm
from typing import Any

from vramfit.errors import VramfitError
from vramfit.options.declared import RUN_OPTIONS, SAMPLING, flag
from vramfit.options.draft import Draft
from vramfit.options.objectives import ON_THE_CARD, RUN_LENGTH, USUAL_LENGTH, USUAL_SHARE
from vramfit.run.job import Job
from vramfit.units import round_up

VLLM_OPTIONS = ("vllm_share", "vllm_max_model_length", "vllm_gpus")
_USUAL_SEQUENCE = 1024


def generation_of(options: Mapping[str, Any]) -> str:
    """The value of --generation. Giving any of vLLM's options implies vllm."""
    return options.get("generation") or ("vllm" if any(map(options.get, VLLM_OPTIONS)) else "transformers")


def resolve_lengths(draft: Draft) -> None:
    """In GRPO, --sequence-len is the prompt's and the completion's together."""
    run = draft.run
    if not draft.objective.generates:
        if stray := [
            name for name, each in RUN_OPTIONS.items() if each.group == SAMPLING and getattr(run, name) is not None
        ]:
            raise VramfitError(f"{flag(stray[0])} applies to --task grpo. Drop it, or add that.")
        spec = draft.model.spec
        draft.default(sequence_len=min(_USUAL_SEQUENCE, spec.max_length) if spec else _USUAL_SEQUENCE)
        return
    draft.default(generation=generation_of(vars(run)))  # before the trainer's defaults, which depend on it
    if (whole := run.sequence_len) is None:
        whole = (run.prompt_len or USUAL_LENGTH) + (run.completion_len or USUAL_LENGTH)
    if run.prompt_len is None:
        run.prompt_len = whole - run.completion_len if run.completion_len else min(USUAL_LENGTH, whole // 2)
        draft.notes.append(f"Prompts are taken to have at most {run.prompt_len:,} tokens. --prompt-len changes that.")
    if not 0 < run.prompt_len < whole:
        raise VramfitError(f"--sequence-len {whole} must hold both a prompt and a completion. Raise it, or drop it.")
    run.sequence_len, run.completion_len = whole, whole - run.prompt_len


def resolve_sampling(draft: Draft) -> None:
    run = draft.run
    if not draft.objective.generates:
        return
    run.num_generations = run.num_generations or 8
    draft.default(kl=bool(run.dpo_reference))
    if run.generation == "transformers":
        run.vllm_share = run.vllm_max_model_length = run.vllm_gpus = None
    else:
        _resolve_vllm(draft)
    if run.generation == "transformers" and run.strategy == "zero3":
        draft.default(gather_for_generation=True)
    else:
        run.gather_for_generation = None
    if "grad_accum" not in draft.given and not run.effective_batch:  # an update takes whole groups
        rows = run.batch_size * run.gpus
        run.grad_accum = lcm(rows, run.num_generations) // rows
    elif (samples := run.batch_size * run.gpus * run.grad_accum) % run.num_generations:
        draft.notes.append(
            f"TRL wants an update's {samples:,} samples to be a multiple of the {run.num_generations} generations. "
            "The next multiple is counted."
        )


def _resolve_vllm(draft: Draft) -> None:
    run, on_the_card = draft.run, draft.run.generation in ON_THE_CARD
    if run.vllm_max_model_length == RUN_LENGTH:
        is_implied = on_the_card and draft.behaviours.grpo_limits_vllm_context
        run.vllm_max_model_length = None if is_implied else run.sequence_len
    if not on_the_card:
        return
    draft.default(vllm_share=USUAL_SHARE)
    if run.quant == "int8":
        raise VramfitError("vLLM cannot take int8 weights. Use --quant nf4, or --generation transformers.")
    if run.gpus % (run.vllm_gpus or 1):
        raise VramfitError(f"vLLM's tensor parallel size of {run.vllm_gpus} must divide --gpus {run.gpus}.")


def generated_rows(job: Job, batch: int) -> int:
    """The completions that one GPU samples at once: those of a whole update, or of an evaluation batch."""
    run = job.run
    assert run.num_generations
    steps = -(-run.effective_batch // (batch * run.gpus)) if run.effective_batch else run.grad_accum
    grouped = round_up(batch * steps * run.gpus, run.num_generations) // run.gpus
    return max(batch * steps, grouped, run.eval_batch_size or 0)
