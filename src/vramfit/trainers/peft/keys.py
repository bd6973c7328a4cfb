"""A saved adapter_config.json, which describes the adapters and nothing else of the run."""

from vramfit.documents.keys import Keys
from vramfit.options.declared import flag
from vramfit.trainers.common.adapters import note_initialization, read_saved_modules, read_targets
from vramfit.trainers.common.arguments import note_revision
from vramfit.trainers.common.config_format import ConfigFormat
from vramfit.trainers.common.key_lists import HIGH, LOW, key_list
from vramfit.trainers.common.reading import Reading, note_unknown
from vramfit.trainers.common.table import Key, Writing

KEYS = {
    "lora_r": Key("r"),
    "lora_targets": Key("target_modules"),
    "lora_dropout": Key("lora_dropout", 0.0),
    "dora": Key("use_dora", False),
    "modules_to_save": Key("modules_to_save"),
}


_ARCHITECTURES = {"CAUSAL_LM": "decoder", "SEQ_2_SEQ_LM": "encoder_decoder", "SEQ_CLS": "encoder"}


def refuse_task(keys: Keys) -> None:
    if keys.text("peft_type", "LORA") != "LORA":
        raise keys.refuse("peft_type", "vramfit models only LORA adapters.")
    keys.choice("task_type", _ARCHITECTURES, "CAUSAL_LM")


def _read_task(reading: Reading, keys: Keys) -> None:
    task, spec = keys.text("task_type"), reading.model.spec
    if task and spec and spec.architecture != _ARCHITECTURES[task]:
        raise keys.refuse("task_type", f"vramfit does not model that head on {spec.name}.")
    if task == "SEQ_CLS":
        reading.take("head", keys, "task_type", "classification")


def _read_rank(reading: Reading, keys: Keys) -> None:
    """Where modules differ in rank, the highest bounds them all."""
    rank, others = keys.integer("r", 8) or 0, list(keys.section("rank_pattern").values.values())
    if not all(type(each) is int for each in others):
        raise keys.refuse("rank_pattern", "give each module a whole number.")
    highest = max([rank, *others])
    reading.take("lora_r", keys, "r" if highest == rank else "rank_pattern", highest)
    if highest > reading.known("lora_r"):
        reading.errs("rank_pattern", LOW, "gives some modules a higher rank than --lora-r")
    elif set(others) - {rank}:
        reading.errs("rank_pattern", HIGH, f"gives some modules a rank below the highest, {highest}")


def read(keys: Keys, reading: Reading) -> None:
    _read_task(reading, keys)
    reading.take("method", keys, "peft_type", "lora")
    _read_rank(reading, keys)
    reading.read(keys, KEYS)
    names = keys.names("target_modules")
    read_targets(reading, keys, "target_modules", names[0] if isinstance(keys.get("target_modules"), str) else names)
    read_saved_modules(reading, keys, "modules_to_save", keys.names("modules_to_save"))
    if keys.text("bias", "none") != "none":
        reading.errs("bias", LOW, "trains the model's biases")
    note_initialization(reading, keys, "init_lora_weights")
    note_revision(reading, keys, "revision")
    reading.note_unmodelled(keys, key_list("peft").unmodelled)
    note_unknown(reading, keys, key_list("peft").known, "not among LoraConfig's keys, so peft ignores that.")
    missing = [flag(name) for name in ("method", "sequence_len", "batch_size", "dtype") if name not in reading.flags]
    if missing:
        reading.warnings.append(f"An adapter's file does not describe the run, so {', '.join(missing)} took defaults.")


CONFIG_FORMAT = ConfigFormat(
    name="peft",
    title="peft",
    conversion="none",
    keys=KEYS,
    model_key="base_model_name_or_path",
    key_lists=("peft",),
    read=read,
    write=lambda options, keys, behaviours: Writing(options, keys, behaviours).write(KEYS),
    refuse_task=refuse_task,
    describes_run=False,
)
