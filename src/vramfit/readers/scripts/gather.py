"""Collects the keywords of a trainer and of the objects that it was given, under their keys."""

import re
from collections.abc import Mapping

from vramfit.errors import VramfitError
from vramfit.readers.scripts.found import Found, Home
from vramfit.readers.scripts.training.script import DOUBT, adapters_of
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    Function,
    Thing,
    Unknown,
    Value,
    guessed,
    is_list,
    plain_or,
    truth,
)
from vramfit.readers.scripts.visible import put_visible
from vramfit.trainers.common.reading import MODELLED_TASKS
from vramfit.trainers.common.worst_cases import reward_models
from vramfit.trainers.launch.parallelism import SECTION as PARALLELISM
from vramfit.trainers.python.keywords import (
    ARGUMENTS,
    CONFIG,
    ENVIRONMENT,
    LOADER,
    LOOP,
    LORA,
    MODEL,
    PROCESSOR,
    PYTHON,
    QUANTIZATION,
    TRAINER,
    Keywords,
    extension_for,
    extensions,
    keywords_of,
)
from vramfit.trainers.python.optimizers import optim_of
from vramfit.trainers.trl.tasks import SUBCOMMAND


def _put(found: Found, call: str, given: Mapping[str, Value], keywords: Keywords = PYTHON) -> None:
    for key, (name, value) in keywords.read(call, given).items():
        found.put(key, value, name)


def _take(found: Found, thing: Thing, call: str, keywords: Keywords = PYTHON) -> None:
    _put(found, call, thing.fields, keywords)
    if thing.call:
        found.homes |= {key: Home(thing.call, name) for name, key in keywords.keys(call).items()}
    _note_unknowns(found, thing)


def _note_unknowns(found: Found, thing: Thing) -> None:
    for key, value in thing.fields.items():
        spot = (value.site if key == REST else guessed(value).spot) or value.spot or found.start
        if key == REST:
            found.unknowns[spot.text[:80]] = spot, "holds settings that could not be followed"
        elif str(key).startswith(DOUBT):
            found.unknowns[key.removeprefix(DOUBT)] = spot, guessed(value).data


def _thing_in(found: Found, value: Value | None, what: str) -> Thing | None:
    """The object in `value`. Notes a doubt if it could not be followed, or exists on only one side of a branch."""
    if value is None or value.data is None:
        return None
    if not isinstance(value.data, Thing):
        spot = value.site or value.spot or found.start
        found.unknowns[what] = spot, "could not be followed"
    data = guessed(value).data
    return data if isinstance(data, Thing) else None


def _take_model(found: Found, model: Thing) -> None:
    keywords = keywords_of(found.trainer)
    _take(found, model, LOADER, keywords)
    _take(found, model, MODEL)
    if not keywords.loader:  # transformers' from_pretrained no longer takes load_in_4bit
        found.homes = {key: home for key, home in found.homes.items() if home.call != model.call or "bit" not in key}
    if plain_or(model.fields.get("use_flash_attention_2")):
        found.put("attn_implementation", model.fields["use_flash_attention_2"]._replace(data="flash_attention_2"))
    _take_quantization(found, model.fields.get("quantization_config"))
    if config := _thing_in(found, model.fields.get("config"), "config"):
        _take(found, config, CONFIG)
    _take_adapters(found, model.fields.get("adapters"))
    found.put("has_adapters", Value(True) if model.get("adapters") else None)
    found.model_identity = model.born


def _take_quantization(found: Found, value: Value | None) -> None:
    config = _thing_in(found, value, "quantization_config")
    if config and config.kind == "BitsAndBytesConfig":
        _take(found, config, QUANTIZATION)
    elif config and config.call and config.kind != "Mxfp4Config":  # MXFP4 is counted dequantized
        found.unknowns[config.kind] = config.call, "quantizes the model in a way that is not modelled"


def _take_adapters(found: Found, value: Value | None) -> None:
    if _thing_in(found, value, "peft_config") and (adapters := adapters_of(value)):
        found.put("use_peft", Value(True, adapters.call))
        for keywords in (PYTHON, *extensions()):  # they need not come from the loader's library
            _take(found, adapters, LORA, keywords)
    elif "peft_config" in found.unknowns:
        found.put("use_peft", Value(True))


def _take_checkpointing(found: Found, model: Thing) -> None:
    """Checkpointing that was turned on in the model stays on, whatever the trainer's arguments say."""
    key = "activation_checkpointing" if "activation_checkpointing" in found.entries else "gradient_checkpointing"
    if "checkpointing" in model.fields and not found.get(key) and truth(model.fields["checkpointing"]) is not False:
        found.put(key, model.fields["checkpointing"])
        found.put(f"{key}_kwargs", model.fields.get("checkpointing_kwargs"))


def _take_optimizer(found: Found, optimizer: Thing) -> None:
    kind = optimizer.fields["class"]
    name = optim_of(kind.data, optimizer.get)
    found.put("optim", kind._replace(data=name), "the optimizer")
    found.put("foreach", optimizer.fields.get("foreach"))


def _take_loop(found: Found, script: Thing) -> None:
    unseen = Value(Unknown(), found.start)
    loader, optimizer = script.get("loader"), script.get("optimizer")
    size = loader.fields.get("batch_size", Value(1, loader.call)) if loader else unseen
    found.put("per_device_train_batch_size", size, "batch_size")
    found.put("gradient_accumulation_steps", script.fields.get("accumulation"))
    if optimizer:
        _take_optimizer(found, optimizer)
    else:
        found.put("optim", unseen, "the optimizer")
    if autocast := script.fields.get("autocast"):
        dtype = plain_or(autocast)
        key = "bf16" if dtype in ("bfloat16", "bf16") else "fp16"
        found.put(key, autocast if dtype is None else Value(dtype not in ("no", "float32"), autocast.spot), "autocast")


def _ring_size(config: Value | None) -> Value | None:
    """The cp_size of a ParallelismConfig that asks for nothing else. Any other stays a doubt."""
    if not (config and isinstance(config.data, Thing) and config.data.kind == "ParallelismConfig"):
        return None
    fields = config.data.fields
    others = [each for key, each in fields.items() if key not in ("cp_size", "cp_backend", "dp_shard_size")]
    is_plain = type(plain_or(fields.get("cp_size"))) is int and all(plain_or(each) == 1 for each in others)
    return fields["cp_size"] if is_plain else None


def _take_arguments(found: Found, trainer: Thing) -> None:
    if arguments := _thing_in(found, trainer.fields.get("args"), "args"):
        given = dict(arguments.fields)
        if ways := _ring_size(given.get(PARALLELISM)):
            found.options["context_parallel"] = ways
            del given[PARALLELISM]
        _put(
            found,
            ARGUMENTS,
            {key: each for key, each in given.items() if key != REST and not isinstance(each.data, Function)},
        )
        _note_unknowns(found, arguments)
        found.usual_home = arguments.call
    _put(found, TRAINER, {key: each for key, each in trainer.fields.items() if each.data is not None})
    _take_adapters(found, trainer.fields.get("peft_config"))
    _take_quantization(found, trainer.fields.get("quantization_config"))
    pair = trainer.get("optimizers")
    own = _thing_in(found, pair[0] if is_list(pair) and pair else trainer.fields.get("optimizers"), "optimizers")
    if own and own.kind == "optimizer":
        _take_optimizer(found, own)
    for key in ("compute_metrics", "preprocess_logits_for_metrics"):
        if trainer.get(key) is not None:
            found.put(key, trainer.fields[key]._replace(data=True))
    if trainer.get("compute_loss_func") is not None:
        found.unknowns["compute_loss_func"] = found.start, "is a loss of your own"


def _take_init_kwargs(found: Found) -> None:
    """TRL loads a model that it is given by name."""
    entry = found.entries.pop("model_init_kwargs", None)
    fields = entry.value.data if entry and entry.value.data is not None else {}
    if not isinstance(fields, dict):
        fields = {REST: entry.value if entry else NONE}
    name = found.entries["model_name_or_path"].value
    _take_model(found, Thing(MODEL, {**fields, "model_name": name}, None))


def _take_other_models(found: Found, trainer: Thing) -> None:
    if trainer.get("ref_model") is not None:
        found.put("ref_model", Value(True, trainer.fields["ref_model"].site))
    rewards = trainer.fields.get("reward_funcs", NONE)
    names = []
    for each in rewards.data if is_list(rewards.data) else [rewards]:
        is_model = isinstance(each.data, Thing) and each.data.kind == MODEL
        if is_model or isinstance(each.data, str):
            found.put("reward_model_name_or_path", each.data.fields["model_name"] if is_model else each)
            names.append(found.get("reward_model_name_or_path"))
    if names[1:]:
        worst = reward_models(names) if all(isinstance(name, str) for name in names) else None
        found.bound("reward_funcs", rewards.spot or found.start, "names more than one reward model", worst)


def options_in(environment: Mapping[str, Value]) -> dict[str, Value]:
    """The options that environment variables set. An unknown setting of the allocator counts as off."""
    options = {}
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if setting := environment.get(name):
            is_on = bool(re.search(r"expandable_segments:\s*True", str(plain_or(setting))))
            options["expandable_segments"] = Value(is_on, setting.spot)
    if (setting := environment.get("HF_DEACTIVATE_ASYNC_LOAD")) and plain_or(setting) == "1":
        options["async_load"] = Value(False, setting.spot)
    return options


def gather(trainer: Thing, script: Thing, environment: Mapping[str, Value]) -> Found:
    """The run that a trainer starts."""
    kind, given = trainer.get("class"), trainer.fields.get(MODEL, NONE)
    assert trainer.call
    classes = {name: each for keywords in (PYTHON, *extensions()) for name, each in keywords.trainers.items()}
    if kind not in classes:
        raise VramfitError(f"{trainer.call.place}: {kind} is not modelled. {MODELLED_TASKS}")
    model = guessed(given).data
    model = model if isinstance(model, Thing) and model.kind == MODEL else None
    name, task, _ = classes[kind]
    extension = extension_for(str(model.get("loader"))) if model else None
    found = Found(extension.name if extension else name, trainer.call)
    found.put(SUBCOMMAND, Value(task, trainer.call), kind)
    if kind == LOOP:
        _take_loop(found, script)
    else:
        _take_arguments(found, trainer)
    _note_unknowns(found, trainer)
    _note_unknowns(found, script)
    if model:
        _take_model(found, model)
        _take_checkpointing(found, model)
    else:
        found.put("model_name_or_path", given._replace(spot=given.spot or trainer.call), MODEL)
        _take_init_kwargs(found)
    if length := found.entries.pop("max_seq_length", None):
        found.entries.setdefault("max_length", length)
    if (images := guessed(script.fields.get("images", NONE))) and isinstance(images.data, Thing):
        found.put("images", Value(images.data.kind + ", resizing" * ("resize" in images.data.fields), images.spot))
        _put(found, PROCESSOR, images.data.fields)
    found.put("use_liger_kernel", script.fields.get("liger"))
    _take_other_models(found, trainer)
    found.put("memory_fraction", script.fields.get("memory_fraction"))
    options = {"gpus": "gpus", "images": "image_count", "image_size": "image_size"}
    found.options |= {name: script.fields[key] for name, key in options.items() if key in script.fields}
    _put(found, ENVIRONMENT, environment, keywords_of(found.trainer))
    put_visible(found, environment)
    found.options |= options_in(environment)
    return found
