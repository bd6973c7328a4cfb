"""Runs in LLaMA-Factory's environment. Each file is read from disk, as `llamafactory-cli train FILE` reads it."""

import dataclasses
import json
import os
import shutil
import socket
import sys
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from unittest import mock

import transformers  # before the stand-in below, which it would take for the real package
from accelerate.state import AcceleratorState

from benchmarks.trainer_environment import lay_out, real_parameters, save_tiny_model, trained_and_loads
from vramfit.measure.counters import CpuCounter

sys.modules["torchaudio"] = mock.Mock(__spec__=mock.Mock())  # imported for audio data alone

from llamafactory.hparams import parser  # noqa: E402
from llamafactory.train import tuner  # noqa: E402

LIBRARIES = ("llamafactory", "torch", "transformers", "peft", "trl", "bitsandbytes", "accelerate")


class Watcher(transformers.TrainerCallback):
    def __init__(self, counter):
        self.counter, self.found, self.inputs = counter, {}, {}

    def on_train_begin(self, arguments, state, control, model, train_dataloader, **_):
        self.inputs = {
            name: list(each.shape) for name, each in next(iter(train_dataloader)).items() if each is not None
        }
        layer = next(each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer))
        mode = False
        if layer.gradient_checkpointing:
            function = layer._gradient_checkpointing_func
            reentrant = getattr(function, "__wrapped__", function).keywords["use_reentrant"]
            mode = "reentrant" if reentrant else "nonreentrant"
        self.found["resolved"] = {
            "autocast": "bf16" if arguments.bf16 else "fp16" if arguments.fp16 else "none",
            "attention": model.config._attn_implementation,
            "checkpointing": mode,
            "optimizer": arguments.optim.value,
            "batch_size": arguments.per_device_train_batch_size,
            "use_cache": model.config.use_cache,
            "resume": state.global_step > 0,
        }
        self.found |= {"inputs": self.inputs, "parameters": real_parameters(model)}

    def on_step_begin(self, *_, **__):
        self.counter.enter("step")

    def on_step_end(self, *_, model, **__):
        self.counter.enter(None)
        self.found["parameters"] = real_parameters(model)  # bitsandbytes converts biases as it runs


def _error(error):
    return f"{type(error).__name__}: {str(error).splitlines()[0][:120]}"


def _launch(text, stack):
    Path("train.yaml").write_text(text, encoding="utf-8")
    AcceleratorState._reset_state(reset_partial_state=True)
    stack.enter_context(mock.patch.dict(os.environ))  # TrainingArguments leaves its settings there
    stack.enter_context(mock.patch.object(sys, "argv", ["llamafactory-cli", "train.yaml"]))
    for module in (parser, transformers.training_args):  # the one question that they put to the driver
        stack.enter_context(mock.patch.object(module, "is_torch_bf16_gpu_available", lambda: True))


def train(text):
    with ExitStack() as stack:
        _launch(text, stack)
        try:
            with CpuCounter() as counter:
                watcher = Watcher(counter)
                tuner.run_exp(callbacks=[watcher])
        except Exception as error:
            return watcher.found | {"error": _error(error)}
    return watcher.found | {"step_peak_bytes": counter.peaks["step"]}


def _one_rank():
    """What torchrun sets for a single process."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    return address | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def validate(text):
    """None if get_train_args accepts the file."""
    with ExitStack() as stack:
        _launch(text, stack)
        if "deepspeed:" in text or "fsdp:" in text:
            os.environ.update(_one_rank())
        try:
            parser.get_train_args()
        except Exception as error:
            return _error(error)
        finally:
            transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return None


def take(question):
    """What is wrong with an emitted file, or None. One that comes with a model is launched."""
    shutil.rmtree("outputs", ignore_errors=True)
    if "model" not in question:
        return validate(question["text"])
    lay_out(question)
    with ExitStack() as stack:
        _launch(question["text"], stack)
        try:
            tuner.run_exp()
            return None if trained_and_loads("outputs", "model") else "It left no model that loads."
        except Exception as error:
            return _error(error)


def _write_data(words):
    """More words than any cutoff_len here, and a few short samples to pack."""
    Path("data").mkdir()
    long, short = " ".join("a" * words), " ".join("a" * 20)
    columns = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
    tagged = {"prompt": "instruction", "response": "output", "kto_tag": "tag"}
    sets = {
        "long": ({"instruction": "a", "input": "", "output": long}, {}),
        "short": ({"instruction": "a", "input": "", "output": short}, {}),
        "pairs": ({"instruction": "a", "chosen": long, "rejected": long}, {"ranking": True, "columns": columns}),
        "labelled": ({"instruction": "a", "output": long, "tag": True}, {"columns": tagged}),
        "text": ({"text": long}, {"columns": {"prompt": "text"}}),
    }
    for name, (row, _) in sets.items():
        Path(f"data/{name}.json").write_text(json.dumps([row] * (128 if name == "short" else 16)))
    listed = {name: {"file_name": f"{name}.json", **about} for name, (_, about) in sets.items()}
    Path("data/dataset_info.json").write_text(json.dumps(listed))


def main(request):
    if "emitted" in request:  # launches first, since a sharded file's process group outlasts it
        asked = sorted(request["emitted"].items(), key=lambda each: "model" not in each[1])
        return {name: take(question) for name, question in asked}
    for name, config in request["models"].items():
        save_tiny_model(name, config)
    _write_data(request["words"])
    runs = {}
    for name, text in request["runs"].items():
        if not name.startswith("resum"):  # that one finds what the run before it saved
            shutil.rmtree("outputs", ignore_errors=True)
        runs[name] = train(text)
    shutil.rmtree("outputs", ignore_errors=True)
    fields = {each.name for holder in parser._TRAIN_ARGS for each in dataclasses.fields(holder) if each.init}
    return {
        "versions": {name: metadata.version(name).partition("+")[0] for name in LIBRARIES},
        "fields": {"training": " ".join(sorted(fields))},
        "runs": runs,
        "errors": {name: validate(text) for name, text in request["files"].items()},
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
