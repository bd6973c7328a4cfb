"""The questions that are put to Axolotl, inside its own environment.

Only what needs a GPU is stood in for: the device map, bf16 support, FlashAttention, and Cut Cross Entropy's kernel.
"""

import gc
import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

import axolotl.cli.config
import axolotl.cli.train
import axolotl.integrations
import axolotl.train
import torch
import transformers
import yaml
from axolotl.cli.args import TrainerCliArgs
from axolotl.common.datasets import TrainDatasetMeta
from axolotl.integrations.cut_cross_entropy import CutCrossEntropyPlugin
from axolotl.loaders.model import ModelLoader
from axolotl.utils.config import prepare_plugins, validate_config
from axolotl.utils.dict import DictDefault
from axolotl.utils.schemas.config import AxolotlInputConfig
from datasets import Dataset

from benchmarks.trainer_environment import lay_out, real_parameters, save_tiny_model, trained_and_loads
from vramfit.measure.counters import CpuCounter


def _fields(schema):
    return {name for key, field in schema.model_fields.items() for name in (key, field.alias) if name}


def schema():
    """Every key, the bundled plugins' too."""
    keys = _fields(AxolotlInputConfig)
    for path in sorted(Path(axolotl.integrations.__path__[0]).glob("*/args.py")):
        # A plugin itself may need a package that its arguments do not.
        package = f"axolotl.integrations.{path.parent.name}"
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(path.parent)]
        for name, each in vars(importlib.import_module(f"{package}.args")).items():
            if name.endswith("Args") and hasattr(each, "model_fields"):
                keys |= _fields(each)
    return sorted(keys)


def validate(keys, gpus):
    """Why Axolotl refuses the file, or None."""
    _stand_in_for_the_gpu()
    config = DictDefault(keys)
    card = {"bf16": True, "fp8": False, "tf32": True, "n_gpu": gpus, "compute_capability": "sm_89"}
    try:
        prepare_plugins(config)
        validate_config(config, card, {"torch_version": torch.__version__.partition("+")[0]})
    except (ValueError, DeprecationWarning, NotImplementedError) as error:
        return " ".join(re.sub(r"^.*?Value error, |\[type=.*", "", str(error), flags=re.S).split())[:90]
    return None


def take(question):
    """What is wrong with an emitted file, or None. One that comes with a model is launched."""
    if "model" not in question:
        return validate(yaml.safe_load(question["text"]), question["gpus"])
    _stand_in_for_the_gpu()
    lay_out(question)
    sys.path.insert(0, str(Path.cwd()))  # where its launcher finds rewards.py
    config = axolotl.cli.config.load_cfg("train.yaml", dataset_num_proc=1, dataloader_num_workers=0)
    axolotl.cli.train.do_train(config, TrainerCliArgs())
    return None if trained_and_loads("outputs", "model") else "It left no model that loads."


def _stand_in_for_the_gpu():
    for module in (transformers.training_args, axolotl.cli.config, axolotl.utils.config):
        module.is_torch_bf16_gpu_available = lambda: True
    transformers.PreTrainedModel._check_and_adjust_attn_implementation = lambda _, name, *__, **___: (
        "eager" if name == "eager" else "sdpa"
    )
    place = ModelLoader._set_device_map_config
    ModelLoader._set_device_map_config = lambda loader: (place(loader), loader.model_kwargs.pop("device_map", None))
    CutCrossEntropyPlugin.pre_model_load = lambda *_: None


def _data(config):
    """Samples that fill the length exactly."""
    length = config.sequence_len
    if config.reward_model:
        row = {"chosen_ids": [4] * length, "rejected_ids": [4] * length}
    elif config.rl == "kto":
        row = {"prompt": "a ", "completion": "a " * (length - 2), "label": True}
    elif config.rl == "orpo":  # it adds a token at each end, and cuts the answer of a longer row to nothing
        row = {"prompt": "a ", "chosen": "a " * (length - 3), "rejected": "a " * (length - 3)}
    elif config.rl:  # TRL ends each answer with a token
        row = {"prompt": "a ", "chosen": "a " * (length - 2), "rejected": "a " * (length - 2)}
    else:
        row = {"input_ids": [4] * length, "labels": [4] * length, "attention_mask": [1] * length}
    return TrainDatasetMeta(Dataset.from_list([row] * 8), total_num_steps=config.max_steps)


class _Steps(transformers.TrainerCallback):
    def __init__(self, counter):
        self.counter = counter

    def on_step_begin(self, *_, **__):
        self.counter.enter("step")

    def on_step_end(self, *_, **__):
        self.counter.enter(None)


def _checkpointing(model):
    layer = next((each for each in model.modules() if getattr(each, "gradient_checkpointing", False)), None)
    if layer is None:
        return False
    return "reentrant" if layer._gradient_checkpointing_func.keywords["use_reentrant"] else "nonreentrant"


def _train(config):
    data = _data(config)
    with CpuCounter() as counter:
        trainer = axolotl.train.setup_model_and_trainer(config, data)[0]
        trainer.add_callback(_Steps(counter))
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            for weight in filter(torch.is_floating_point, model.parameters()):
                weight.data = weight.data.clone()  # on a CPU, one view of the mapped checkpoint would keep all of it
        gc.collect()
        trainer.train()
    parameters = real_parameters(trainer.model)
    arguments, reference = trainer.args, getattr(trainer, "ref_model", None)
    resolved = {
        "autocast": "bf16" if arguments.bf16 else "fp16" if arguments.fp16 else "none",
        "batch_size": arguments.per_device_train_batch_size,
        "grad_accum": arguments.gradient_accumulation_steps,
        "optimizer": arguments.optim.value,
        "checkpointing": _checkpointing(trainer.model),
        "use_cache": trainer.model.config.use_cache,
    }
    found = {"parameters": parameters, "resolved": resolved, "step_peak_bytes": counter.peaks["step"]}
    return found | ({"reference": real_parameters(reference)} if reference else {})


def load(model, keys, trains):
    _stand_in_for_the_gpu()
    save_tiny_model("model", model)
    loop = {"max_steps": 2, "save_strategy": "no", "dataset_num_proc": 1, "dataloader_num_workers": 0}
    names = {"base_model": "model", "tokenizer_type": "PreTrainedTokenizerFast", "datasets": [{"path": "data"}]}
    Path("train.yaml").write_text(yaml.safe_dump(keys | loop | names | {"learning_rate": 1e-5}))
    if "fsdp_config" in keys:
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    config = axolotl.cli.config.load_cfg("train.yaml")
    if trains:
        return _train(config)
    return {"parameters": real_parameters(axolotl.train.setup_model_and_tokenizer(config)[0])}
