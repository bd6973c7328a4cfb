"""Runs in ms-swift's environment. Each file is read from disk, as `swift sft FILE` reads it."""

import dataclasses
import json
import os
import shutil
import sys
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from unittest import mock

import swift
import torch
import transformers
from accelerate.state import AcceleratorState
from swift import arguments, pipelines
from swift.callbacks import callbacks_map
from swift.cli.main import parse_yaml_args

from benchmarks.trainer_environment import real_parameters, save_tiny_model
from vramfit.measure.counters import CpuCounter

LIBRARIES = ("ms-swift", "torch", "transformers", "peft", "trl", "bitsandbytes", "accelerate")
COMMANDS = {"sft": pipelines.sft_main, "pt": pipelines.pretrain_main, "rlhf": pipelines.rlhf_main}


class Watcher(transformers.TrainerCallback):
    def __init__(self, counter):
        self.counter, self.found = counter, {}

    def on_train_begin(self, arguments, state, control, model, **_):
        layer = next(each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer))
        reentrant = "reentrant" if _is_reentrant() else "nonreentrant"
        self.found["parameters"] = real_parameters(model)
        self.found["resolved"] = {
            "autocast": "bf16" if arguments.bf16 else "fp16" if arguments.fp16 else "none",
            "attention": model.config._attn_implementation,
            "checkpointing": layer.gradient_checkpointing and reentrant,
            "optimizer": arguments.optim.value,
            "batch_size": arguments.per_device_train_batch_size,
            "grad_accum": arguments.gradient_accumulation_steps,
            "use_cache": model.config.use_cache,
        }

    def on_step_begin(self, *_, **__):
        self.counter.enter("step")

    def on_step_end(self, *_, **__):
        self.counter.enter(None)


def _is_reentrant():
    """ms-swift wraps PyTorch's function, and decides for every caller."""
    output = torch.utils.checkpoint.checkpoint(torch.neg, torch.ones(1, requires_grad=True))
    return "CheckpointFunction" in output.grad_fn.name()


def train(command, text):
    Path("train.yaml").write_text(text, encoding="utf-8")
    shutil.rmtree("outputs", ignore_errors=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    with ExitStack() as stack:
        # The counter does not see what other threads load.
        stack.enter_context(mock.patch.dict(os.environ, USE_HF="1", HF_DEACTIVATE_ASYNC_LOAD="1"))
        for module in (torch.utils.checkpoint, transformers.modeling_utils):  # each process wraps it once
            stack.enter_context(mock.patch.dict(vars(module)))
        # The one question that it puts to the driver.
        stack.enter_context(mock.patch.object(transformers.training_args, "is_torch_bf16_gpu_available", lambda: True))
        words = ["train.yaml", "--callbacks", "watcher"]
        parse_yaml_args(words)
        try:
            with CpuCounter() as counter:
                watcher = Watcher(counter)
                callbacks_map["watcher"] = lambda *_: watcher
                COMMANDS[command](words)
        except Exception as error:
            return watcher.found | {"error": f"{type(error).__name__}: {str(error).splitlines()[0][:200]}"}
    return watcher.found | {"step_peak_bytes": counter.peaks["step"]}


def _write_data(words):
    """More words than any max_length here, nearly all of them in the answer."""
    long = " ".join("a" * words)
    asked, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": long}
    chat = {"messages": [asked, answer]}
    prompt = {"messages": [asked | {"content": " ".join("a" * 32)}]}
    sets = {
        "long": [chat] * 2,
        "text": [{"messages": [answer]}] * 2,
        "prompts": [prompt] * 2,
        "uneven": [prompt, {"messages": [asked]}],
        "pairs": [chat | {"rejected_response": f"user {long}"}] * 2,
        "labelled": [
            chat | {"label": True},
            {"messages": [asked, answer | {"content": f"user {long}"}], "label": False},
        ],
    }
    for name, rows in sets.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * 24))


def _fields(holder):
    return " ".join(sorted(each.name for each in dataclasses.fields(holder) if each.init))


def main(request):
    for name, config in request["models"].items():
        save_tiny_model(name, config)
    _write_data(request["words"])
    configs = sorted(Path(swift.__file__).with_name("config").glob("*.json"))
    return {
        "versions": {name: metadata.version(name).partition("+")[0] for name in LIBRARIES},
        "fields": {"sft": _fields(arguments.SftArguments), "rlhf": _fields(arguments.RLHFArguments)},
        "configs": {
            each.stem: {key: value for key, value in json.loads(each.read_text()).items() if key[0] != "_"}
            for each in configs
        },
        "runs": {name: train(*each) for name, each in request["runs"].items()},
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
