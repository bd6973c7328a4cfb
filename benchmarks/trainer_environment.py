"""What the benchmarks of trainers with pins of their own share: an environment, a tiny model, and a way to compare.

Half of this runs inside the trainer's environment, where vramfit's dependencies are missing, so imports come late.
"""

import json
import os
import re
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
TORCH = "torch==2.13.0"  # nothing here needs a GPU, so point pip at a CPU build

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_DTYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32"}
_ADAPTERS = {"lora_A": "A", "lora_embedding_A": "A", "lora_B": "B", "lora_embedding_B": "B"}


def environment(folder, packages, without_dependencies=()):
    """The interpreter of a virtual environment in `folder`, which is made unless an earlier call finished it."""
    python, finished = Path(folder) / "bin" / "python", Path(folder) / "finished"
    if not finished.exists():
        venv.create(folder, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, TORCH], check=True)
        subprocess.run([*install, TORCH, *packages], check=True)
        if without_dependencies:
            subprocess.run([*install, "--no-deps", "--ignore-requires-python", *without_dependencies], check=True)
        finished.touch()
    return python


def run_in(python, module, request):
    """Run `python -m module REQUEST ANSWER` in an empty folder. Both arguments are paths of JSON files."""
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "request.json"), Path(folder, "answer.json")
        asked.write_text(json.dumps(request), encoding="utf-8")
        variables = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "src"))), "HF_HUB_OFFLINE": "1"}
        command = [python, "-m", module, asked, answered]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, errors="replace")
        if done.returncode:
            raise SystemExit(done.stderr[-4000:])
        return json.loads(answered.read_text(encoding="utf-8"))


def save_results(name, sections):
    """One line for each entry of a section, so that a change reads well in a diff."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())

    text = ",\n".join(f" {json.dumps(section)}: {{\n{lines(entries)}\n }}" for section, entries in sections.items())
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(f"{{\n{text}\n}}\n", encoding="utf-8")


def load_results(name):
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def save_tiny_tokenizer(folder):
    """Its one word is `a`, beside the marks of its chat template."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = [*special.values(), "a", "system", "user", "assistant"]
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(vocabulary)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(list(special.values()))
    Path(folder).mkdir(exist_ok=True)
    words.save(str(Path(folder, "tokenizer.json")))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE, **special}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")


def save_tiny_model(folder, config):
    """A checkpoint with random weights in the config's `torch_dtype`."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    model.to(getattr(torch, config["torch_dtype"])).save_pretrained(folder)
    save_tiny_tokenizer(folder)


def lay_out(question):
    """An emitted file, with its model and its data, in the working directory."""
    save_tiny_model("model", question["model"])
    for name, text in (question["files"] | {"train.yaml": question["text"]}).items():
        Path(name).write_text(text, encoding="utf-8")


def trained_and_loads(folder, base):
    """Whether a run left checkpoints with their optimizer, and a model that is the last of them and loads."""
    import peft
    import torch
    import transformers
    from safetensors.torch import load_file

    checkpoints = sorted(Path(folder).glob("checkpoint-*"), key=lambda each: int(each.name.split("-")[1]))
    name = "adapter_model.safetensors" if Path(folder, "adapter_config.json").exists() else "model.safetensors"
    final, last = (load_file(Path(each, name)) for each in (folder, checkpoints[-1]))
    scores = any(".score." in f".{key}" for key in final)
    kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(base if "adapter" in name else folder, **({"num_labels": 1} if scores else {}))
    if "adapter" in name:
        model = peft.PeftModel.from_pretrained(model, folder)
    is_finite = model(torch.tensor([[4, 4]])).logits.isfinite().all()
    is_last = final and all(torch.equal(weight, last[key].to(weight.dtype)) for key, weight in final.items())
    return bool(is_finite and is_last and any(checkpoints[-1].glob("optimizer.*")))


def _grouped(described):
    groups = {}
    for name, dtype, trained in described:
        groups.setdefault(f"{dtype} {'trained' if trained else 'frozen'}", set()).add(name)
    return {kind: " ".join(sorted(groups[kind])) for kind in sorted(groups)}


def real_parameters(model):
    """The names of each kind, such as {"fp32 trained": "q_proj.A q_proj.B"}. All layers share one name."""

    def describe(path, parameter):
        parts = re.sub(r"\.(base_layer|original_module|default|weight)\b", "", path).split(".")
        parts = [
            {**_ADAPTERS, "lora_magnitude_vector": "magnitude", "modules_to_save": "copy"}.get(p, p) for p in parts
        ]
        module = max(at for at, part in enumerate(parts) if part not in ("A", "B", "magnitude", "copy", "bias"))
        bits = {"Params4bit": "4-bit", "Int8Params": "int8"}.get(type(parameter).__name__)
        return ".".join(parts[module:]), bits or _DTYPES[str(parameter.dtype)], parameter.requires_grad

    return _grouped(describe(path, parameter) for path, parameter in model.named_parameters())


def predicted_parameters(job):
    """What `real_parameters` should give once the trainer has prepared the job's model."""
    from vramfit.peak_model.core.tape import Tape
    from vramfit.peak_model.layers.network import empty_network
    from vramfit.peak_model.loop.loading import load_weights
    from vramfit.peak_model.loop.preparation import prepare_for_training

    network = empty_network(Tape(job), job.model.spec, fold=True)
    load_weights(network, trainable=job.run.method == "full")
    prepare_for_training(network)

    def describe(weights):
        name, original = weights.module.name, weights.frozen or weights
        tensors = {"": None if weights.module.tied else original.weight, ".bias": original.bias}
        tensors |= {".A": weights.lora_a, ".B": weights.lora_b, ".magnitude": weights.magnitude}
        if weights.frozen:
            tensors |= {".copy": weights.weight, ".copy.bias": weights.bias}
        if weights.quantized:
            yield name, "int8" if job.run.quant == "int8" else "4-bit", False
        yield from ((name + part, each.dtype, each.node is not None) for part, each in tensors.items() if each)

    return _grouped(each for weights, _ in network.counted() for each in describe(weights))
