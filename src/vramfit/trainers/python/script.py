"""Reads a script's keys with TRL's reader, under the defaults of the libraries that the script really calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from math import isqrt
from typing import Any

from vramfit.documents.keys import Keys
from vramfit.models.media import has_tower
from vramfit.releases.behaviours import Behaviours
from vramfit.trainers import trainer_named
from vramfit.trainers.common.adapters import note_initialization
from vramfit.trainers.common.arguments import read_optimizer
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.key_lists import LOW, known_keys
from vramfit.trainers.common.reading import Reading
from vramfit.trainers.common.rows import read_images
from vramfit.trainers.python.cards import card_edits, read_cards
from vramfit.trainers.python.keywords import FOUR_BIT, PREPARED, Options, keywords_of, unmodelled, worst_cases
from vramfit.trainers.trl.keys import CONFIG_FORMAT as TRL
from vramfit.trainers.trl.tasks import SUBCOMMAND

_HEADS = {"SequenceClassification": "classification", "MaskedLM": "mlm"}
_OTHER_HEADS = re.compile(
    r"^AutoModel$|(Classification|QuestionAnswering|MultipleChoice|PreTraining|Prediction|CTC|SpeechSeq2Seq|Encoding)$"
)
_PEFT_DEFAULTS = {"lora_r": 8, "lora_dropout": 0.0}
OLDER_SPELLINGS = {"dtype": "torch_dtype", "max_length": "max_seq_length"}
NEWER_SPELLINGS = {older: key for key, older in OLDER_SPELLINGS.items()}


def _read_loading(keys: Keys, reading: Reading) -> None:
    loader = keys.text("loader")
    if keys.has("use_cache"):
        reading.take("use_cache", keys, "use_cache", keys.boolean("use_cache"))
    if "Liger" in loader:
        reading.take("liger", keys, "loader", True)
    head = next((head for ending, head in _HEADS.items() if loader.endswith(ending)), None)
    if head and reading.options["task"] == "sft":
        reading.take("head", keys, "loader", head)
        if head == "classification":
            reading.take("num_labels", keys, "num_labels", keys.integer("num_labels", 2))
    elif _OTHER_HEADS.search(loader) and reading.options["task"] == "sft":
        raise keys.refuse(
            "loader", f"vramfit sizes language models and text classifiers, and not what {loader} builds."
        )
    elif (reading.model.saved_as or "head" in reading.model.defaults) and loader.endswith("CausalLM"):
        reading.take("head", keys, "loader", "lm")
    if keys.text("bias", "none") != "none":
        reading.errs("bias", LOW, "trains the model's biases")
    note_initialization(reading, keys, "init_lora_weights")
    reading.note_unmodelled(keys, unmodelled(), worst_cases(keys))


def _read_metrics(keys: Keys, reading: Reading) -> None:
    """Trainer.evaluation_loop makes each batch's logits for compute_metrics, however few it keeps."""
    if reading.options.get("head") == "classification":
        return
    if key := next(filter(keys.is_on, ("preprocess_logits_for_metrics", "batch_eval_metrics")), None):
        reading.take("eval_samples", keys, key, 1)
    elif steps := keys.integer("eval_accumulation_steps"):
        replicas = 1 if reading.known("strategy") == "split" else reading.known("gpus", 1)
        samples = steps * reading.known("eval_batch_size") * replicas
        reading.take("eval_samples", keys, "eval_accumulation_steps", samples)
    else:
        reading.errs("compute_metrics", LOW, "gathers every evaluation sample's logits; give --eval-samples")


def _finish(trainer: str, keys: Keys, reading: Reading) -> None:
    """What depends on the number of GPUs."""
    TRL.finish(keys, reading)
    read_cards(keys, reading, trainer)
    if keys.has("compute_metrics") and "eval_batch_size" in reading.options and "eval_samples" not in reading.flags:
        _read_metrics(keys, reading)


@dataclass(frozen=True)
class Script:
    """One that loads its model with transformers, and adds its adapters with peft."""

    trainer: str
    half: str  # the card's 16-bit type

    def values(self, keys: Keys, reading: Reading) -> dict[str, Any]:
        """With the defaults of from_pretrained, BitsAndBytesConfig, LoraConfig and TrainingArguments."""
        defaults: dict[str, Any] = dict(_PEFT_DEFAULTS) if keys.is_on("use_peft") else {}
        if keys.is_on("load_in_4bit"):
            defaults["bnb_4bit_quant_type"] = "fp4"
        if keys.has("loader") or keys.is_null("dtype"):
            is_quantized = keys.is_on("load_in_4bit") or keys.is_on("load_in_8bit")
            follows = reading.behaviours.loading_follows_checkpoint_dtype
            defaults["dtype"] = "auto" if follows else "float16" if is_quantized else "float32"
        if self.trainer != "trl":
            defaults |= {"bf16": False, "gradient_checkpointing": False}
        return defaults | {key: value for key, value in keys.values.items() if value is not None}

    def read(self, keys: Keys, reading: Reading) -> None:
        values, task = self.values(keys, reading), keys.text(SUBCOMMAND)
        # A script hands these over itself, whichever spelling this release of TRL reads.
        values |= {older: values[key] for key, older in OLDER_SPELLINGS.items() if key in values}
        known = known_keys("training_arguments") | known_keys("trl") | known_keys(f"trl_{task}") | {SUBCOMMAND}
        # An optimizer that the script builds need not be one that `optim` could name.
        is_built = bool(re.search(r"[. ]", keys.text("optim")))
        known -= {"use_cache", "optim"} if is_built else {"use_cache"}
        TRL.read(replace(keys, values={key: value for key, value in values.items() if key in known}), reading)
        if is_built:
            read_optimizer(reading, keys, "optim")
        self.read_own(keys, reading)
        _read_loading(keys, reading)
        if has_tower(reading.model) and (keys.has("images") or self.implies_images(keys)):
            self.read_images(keys, reading, isqrt(keys.integer("max_pixels") or 0) or None)
        if keys.has("ref_model") and reading.options["task"] in ("dpo", "kto"):
            reading.take("dpo_reference", keys, "ref_model", "model")
        if keys.has("foreach"):
            reading.take("optimizer_foreach", keys, "foreach", keys.boolean("foreach"))

    def read_own(self, keys: Keys, reading: Reading) -> None:
        """What this loader does, where TRL's script would do otherwise."""
        if reading.options.get("quant") in FOUR_BIT:
            key = "bnb_4bit_compute_dtype"
            reading.take("compute_dtype", keys, key, keys.text(key, "float32"))
        is_wrapped = keys.has("has_adapters") and reading.options["task"] == "sft"
        trl_decides = self.trainer == "trl" and (reading.behaviours.trl_prepares_wrapped_models or not is_wrapped)
        if reading.options["method"] == "qlora" and (keys.is_on(PREPARED) or not trl_decides):
            reading.take("kbit_prep", keys, PREPARED, "all" if keys.is_on(PREPARED) else "none")
        elif keys.is_on(PREPARED):  # it upcasts an unquantized model all the same
            reading.take("dtype", keys, PREPARED, "fp32")

    def implies_images(self, keys: Keys) -> bool:
        """TRL loads a processor for a model that it is given by name. Only the data says whether there are images."""
        return self.trainer == "trl" and not keys.has("loader")

    def read_images(self, keys: Keys, reading: Reading, side: int | None) -> None:
        room = reading.known("sequence_len") or reading.known("prompt_len", 0)
        if read_images(reading, keys, "images", side, within=room):
            reading.warnings.append(
                "Each sample is taken to have one image. Give --images if yours have more, or none."
            )

    def idle_vllm_share(self, get: Callable[[str, Any], Any]) -> float | None:
        """The share of the card that the loader gives vLLM, even if the run generates nothing. `get` looks up a key."""
        return None

    def write(self, options: Options, keys: Keys, behaviours: Behaviours) -> dict[str, Any]:
        edits = {
            NEWER_SPELLINGS.get(key, key): value
            for key, value in TRL.write(options, keys, behaviours).items()
            if not key.startswith("env.")
        }
        if options.get("kbit_prep") in ("all", "none"):
            edits[PREPARED] = options["kbit_prep"] == "all"
        if options.get("quant") in FOUR_BIT and not keys.is_on("load_in_4bit"):
            edits["bnb_4bit_compute_dtype"] = "float16" if keys.is_on("fp16") else "bfloat16"
        return edits | card_edits(options, keys)

    @property
    def format(self) -> ConfigFormat:
        return replace(
            TRL,
            name=self.trainer,
            title=trainer_named(self.trainer).title,
            read=self.read,
            finish=partial(_finish, self.trainer),
            write=self.write,
            sets_environment=False,
            refuse_task=lambda _: None,
        )


def script_of(trainer: str, half: str) -> Script:
    kind: type[Script] = import_module(f"vramfit.trainers.{keywords_of(trainer).name}.script").Script
    return kind(trainer, half)
