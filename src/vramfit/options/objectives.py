"""What each --task trains on. Its passes and losses are in `peak_model/objectives` and, for the tracer, in `trace`."""

from dataclasses import dataclass

USUAL_LENGTH = 512  # TRL's for a completion in GRPO. It has no limit for a prompt.
ON_THE_CARD = ("vllm", "vllm-sleep")  # the values of --generation that put vLLM beside the model
USUAL_SHARE = 0.3  # of the card, which TRL gives such a vLLM
RUN_LENGTH = "sequence"  # as vLLM's context: a prompt and its completion
ADAPTIVE_LOSS = "unsloth"  # the --loss that sizes its chunks by the memory that is free


@dataclass(frozen=True, kw_only=True)
class Objective:
    name: str
    title: str  # also what the names of TRL's config and trainer begin with
    rows: int = 1  # that one example puts in a batch
    has_reference: bool = False  # a frozen model scores the same rows
    # Trainer's own loss, on labels. Only then can samples be packed or labels smoothed, or the model be an encoder.
    supervised: bool = False
    losses: tuple[str, ...] = ("full", "fused", ADAPTIVE_LOSS)  # the values of --loss that it can take
    generates: bool = False  # it samples its own completions before each update
    scores: bool = False  # the model ends in one number, where others have a head over the vocabulary
    keeps_dropout: bool = False
    usual_trainer: str = "trl"
    learning_rates: tuple[float, float] = (5e-7, 5e-6)  # the usual ones, for all the weights and for adapters


SFT = Objective(
    name="sft",
    title="SFT",
    supervised=True,
    losses=("full", "chunked", "fused", "liger", "cce", ADAPTIVE_LOSS),
    keeps_dropout=True,
    usual_trainer="transformers",
    learning_rates=(2e-5, 2e-4),
)
DPO = Objective(name="dpo", title="DPO", rows=2, has_reference=True)

GRPO = Objective(
    name="grpo", title="GRPO", has_reference=True, generates=True, keeps_dropout=True, learning_rates=(1e-6, 1e-5)
)
KTO = Objective(name="kto", title="KTO", has_reference=True)
ORPO = Objective(name="orpo", title="ORPO", rows=2, losses=("full",), learning_rates=(5e-6, 5e-5))
REWARD = Objective(name="reward", title="Reward", rows=2, scores=True, losses=("full",), learning_rates=(1e-5, 1e-4))
OBJECTIVES = {each.name: each for each in (SFT, DPO, GRPO, KTO, ORPO, REWARD)}
