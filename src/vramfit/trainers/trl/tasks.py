"""Which of TRL's trainers a file is for, and the keys that only that trainer's config has."""

from collections.abc import Iterator
from configparser import ConfigParser
from functools import cache
from pathlib import Path

from vramfit.documents.keys import Keys
from vramfit.options.objectives import OBJECTIVES
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers.common.key_lists import HIGH, LOW, known_keys
from vramfit.trainers.common.reading import Reading, unsupported_task
from vramfit.trainers.common.sampling import GATHER, read_sampling, read_vllm
from vramfit.trainers.common.worst_cases import OWN_SOFTMAX, whole_context

SFT_LOSSES = ("nll", "chunked_nll", "dft")
SFT_LOSS_TYPES = {"full": "nll", "chunked": "chunked_nll"}  # by --loss, in the releases that offer both
DPO_LOSSES = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_pair"),
    *("aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo", "kto_pair"),
)
_GRPO_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
_LOSSES = {"sft": SFT_LOSSES, "dpo": DPO_LOSSES, "kto": ("kto", "apo_zero_unpaired"), "grpo": _GRPO_LOSSES}
_DPO_SIGNS = ("beta", "ref_model", "ref_model_name_or_path")
# Older releases of DPO have these beside max_length. GRPO has them in its place.
_PART_LENGTHS = ("max_completion_length", "max_prompt_length")
SUBCOMMAND = "subcommand"  # the key under which a command or a script names its task
# The keys that make a new file read back as its task. ORPO has no key of its own, and no command.
MARKS: dict[str, dict[str, object]] = {
    "dpo": {"beta": 0.1},
    "kto": {"desirable_weight": 1.0},
    "reward": {"lora_task_type": "SEQ_CLS"},
}


@cache
def other_objectives() -> dict[str, str]:
    """Each key that no modelled task has, with the objective that does."""
    parser = ConfigParser(interpolation=None)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    parser.read(Path(__file__).with_name("other_objectives.cfg"), encoding="utf-8")
    return {key: objective for objective, keys in parser["signs"].items() for key in keys.split()}


def refuse_task(keys: Keys) -> None:
    for key, objective in other_objectives().items():
        if key in keys.values and keys.has(key):
            raise unsupported_task(keys, key, objective)
    if keys.text("lora_task_type", "CAUSAL_LM") not in ("CAUSAL_LM", "SEQ_CLS"):
        raise unsupported_task(keys, "lora_task_type", keys.text("lora_task_type")[:80])
    if not set(keys.names("loss_type")) <= set().union(*_LOSSES.values()):
        raise keys.refuse("loss_type", "no task that vramfit models has that loss.")


def _signs(keys: Keys) -> Iterator[tuple[str, str]]:
    """Each key that marks the file as a task, with that task. The surest come first."""

    def own(task: str, *others: str) -> Iterator[tuple[str, str]]:
        names = known_keys(f"trl_{task}").difference(*(known_keys(f"trl_{each}") for each in ("sft", *others)))
        return ((key, task) for key in sorted(names - {"chat_template_kwargs"}) if keys.has(key))

    if keys.has(SUBCOMMAND):
        yield SUBCOMMAND, keys.choice(SUBCOMMAND, {name: name for name in OBJECTIVES}, "")
    for task in ("grpo", "kto", "reward"):
        yield from own(task, "dpo")
    if keys.get("lora_task_type") == "SEQ_CLS":
        yield "lora_task_type", "reward"
    losses = set(keys.names("loss_type"))
    yield from (("loss_type", task) for task, names in _LOSSES.items() if task != "sft" and losses & set(names))
    if keys.has(part := keys.first(*_PART_LENGTHS)) and "max_length" not in keys.values:
        yield part, "grpo"
    yield from ((key, "dpo") for key in _DPO_SIGNS if keys.has(key))
    yield from own("dpo")


def task_of(keys: Keys) -> tuple[str, str]:
    """The key that marks the file's task, and that task."""
    return next(_signs(keys), (SUBCOMMAND, "sft"))


def read_task(reading: Reading, keys: Keys) -> None:
    sign, task = task_of(keys)
    reading.take("task", keys, sign, task)
    if "task" not in reading.flags and not keys.has(SUBCOMMAND):
        why = f"{sign} marks it as {OBJECTIVES[task].title}"
        why = "it is read as SFT, having no other task's key, such as beta" if task == "sft" else why
        reading.warnings.append(f"A TRL file does not name its task: {why}. --task overrides that.")


_PACKING = {"bfd": True, "bfd_split": True, "bfd-requeue": True, "ffd": True, "wrapped": False}
_PRECOMPUTED = "precompute_ref_log_probs"


def packs_by_position(keys: Keys) -> bool:
    """The wrapped strategy only concatenates samples, so its rows are ordinary ones."""
    return keys.boolean("packing") and keys.choice("packing_strategy", _PACKING, "bfd")


def read_sft(reading: Reading, keys: Keys) -> None:
    _read_sft_loss(reading, keys, reading.behaviours)
    if keys.boolean("packing"):
        reading.take("packing", keys, "packing", packs_by_position(keys))
    truncates = keys.document.values.get("max_length", "the default") is not None
    joins_unpacked = keys.boolean("padding_free") and not keys.boolean("packing")
    if joins_unpacked and truncates and reading.behaviours.trl_cannot_truncate_joined_rows:
        reading.rejects("TRL", "padding_free without packing, unless max_length is null")
    if keys.section("dataset_kwargs").is_on("skip_prepare_dataset") and "sequence_len" not in reading.flags:
        what = "turns truncation off, so your longest sample decides"
        reading.errs("dataset_kwargs.skip_prepare_dataset", LOW, what, whole_context(reading.model.spec))
    _note_cloned_template(reading, keys)


def read_reward(reading: Reading, keys: Keys) -> None:
    _note_cloned_template(reading, keys)
    _note_dropout(reading, keys)


def _note_cloned_template(reading: Reading, keys: Keys) -> None:
    """clone_chat_template"""
    if not keys.text("chat_template_path", ".jinja").endswith((".jinja", ".j2")):
        reading.errs("chat_template_path", LOW, "names a tokenizer, which can add tokens and then trains them")


def _read_sft_loss(reading: Reading, keys: Keys, behaviours: Behaviours) -> None:
    kind = keys.choice("loss_type", {"": None, **{each: each for each in SFT_LOSSES}}, "")
    reading.leave("loss", "loss_type")
    if behaviours.trl_fuses_head:  # every kind is then computed from the fused head's log-probabilities
        return
    if kind == "chunked_nll":
        reading.take("loss", keys, "loss_type", "chunked")
    elif kind == "dft" or (kind and not keys.boolean("use_liger_kernel")):
        reading.take("loss", keys, "loss_type", "full")
    if kind == "dft":
        reading.errs("loss_type", LOW, "is dft, which takes its own softmax over the logits", OWN_SOFTMAX)


def read_dpo(reading: Reading, keys: Keys) -> None:
    _read_reference(reading, keys)
    losses = keys.names("loss_type") or ["sigmoid"]
    if not set(losses) <= set(DPO_LOSSES):
        reading.rejects("TRL", "that loss_type for DPO")
    if isinstance(weights := keys.get("loss_weights"), list) and len(weights) != len(losses):
        reading.rejects("TRL", "loss_weights of another length than loss_type")
    if reading.behaviours.dpo_holds_outputs:
        _note_refused_losses(reading, keys, set(losses))
    if not reading.behaviours.trl_fuses_head:
        if "sft" in losses:
            reading.errs("loss_type", LOW, "holds sft, a second loss over the logits", OWN_SOFTMAX)
        reading.note_unmodelled(keys, {"use_weighting": (LOW, "takes a second softmax over the logits")})
    _note_dropout(reading, keys)


def read_kto(reading: Reading, keys: Keys) -> None:
    _read_reference(reading, keys)
    _note_dropout(reading, keys)


def read_grpo(reading: Reading, keys: Keys) -> None:
    read_sampling(reading, keys)
    read_vllm(reading, keys)
    if keys.has(GATHER):
        reading.take("gather_for_generation", keys, GATHER, keys.boolean(GATHER))


def _note_dropout(reading: Reading, keys: Keys) -> None:
    spec = reading.model.spec
    has_dropout = reading.known("lora_dropout") or not spec or spec.residual_dropout
    if not keys.boolean("disable_dropout", True) and has_dropout:
        reading.errs("disable_dropout", LOW, "is false, so dropout keeps its masks and copies")


def _note_refused_losses(reading: Reading, keys: Keys, losses: set[str]) -> None:
    """DPOTrainer.__init__, since it was rewritten in 0.29."""
    if "exo_pair" in losses and not keys.number("label_smoothing"):
        reading.rejects("TRL", "loss_type exo_pair without label_smoothing")
    if "udpo" in losses and not 0 <= keys.number("label_smoothing") < 0.5:
        reading.rejects("TRL", "loss_type udpo with label_smoothing of 0.5 or more")
    if keys.boolean("use_weighting") and losses & {"aot", "aot_unpaired"}:
        reading.rejects("TRL", "use_weighting with an aot loss")


def _read_reference(reading: Reading, keys: Keys) -> None:
    if keys.boolean(_PRECOMPUTED):
        reading.take("dpo_reference", keys, _PRECOMPUTED, "precomputed")
        _bound_precomputation(reading, keys, "precompute_ref_batch_size")
    elif keys.boolean("force_use_ref_model") and reading.behaviours.dpo_can_force_reference:
        reading.take("dpo_reference", keys, "force_use_ref_model", "model")
    for other in (_PRECOMPUTED, "use_peft"):
        if keys.boolean("sync_ref_model") and keys.boolean(other):
            reading.rejects("TRL", f"sync_ref_model with {other}")


def _bound_precomputation(reading: Reading, keys: Keys, key: str) -> None:
    """Scoring a batch before training needs no more than evaluating it beside the optimizer's state does."""
    size = keys.integer(key) or 0
    if size <= max(reading.known("batch_size"), reading.known("eval_batch_size", 0)):
        return
    if "eval_batch_size" in reading.flags:
        reading.errs(key, LOW, "scores larger batches than training or --eval-batch-size")
    else:
        reading.take("eval_batch_size", keys, key, size)
        reading.errs(key, HIGH, "scores its batches before the optimizer has state, and is counted as an evaluation")


READERS = {
    "sft": read_sft,
    "dpo": read_dpo,
    "grpo": read_grpo,
    "kto": read_kto,
    "orpo": _note_dropout,
    "reward": read_reward,
}
