"""What any run must hold on each GPU, counted on the model that transformers builds.

Nothing here reads vramfit's modules, formats' storage or engines. Where a trainer has a choice, the smaller is taken.
"""

import json
import re
from functools import cache
from math import prod
from typing import NamedTuple

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from vramfit.models.families import WRAPPERS
from vramfit.models.files.hf_config import spec_of

transformers.logging.set_verbosity_error()

_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
_SHARDS_WEIGHTS = ("fsdp", "fsdp2", "zero3")
_TOWER = re.compile(r"vision|visual|audio|projector|connector")
# Parameters that no loss depends on: the pooler under a masked-LM head, and XLNet's for inputs that are not given.
_UNUSED = re.compile(r"pooler|mask_emb|seg_embed|r_s_bias")
# An encoder-decoder's stacks call embeddings of their own, so what peft wraps around this one never runs.
_SHARED_TABLE = re.compile(r"\bshared\b")


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str  # linear, embedding or head for the weight of one; experts for a stack of their weights; else other

    @property
    def module(self):
        return self.name.rpartition(".")[0]

    @property
    def elements(self):
        return prod(self.shape)


class Floor(NamedTuple):
    """Bytes on one GPU, or on all those that a model is split over."""

    weights: int
    gradients: int
    optimizer: int


def build(config, head=None):
    """The model on the meta device. Without a head, an encoder is bare."""
    spec = spec_of(config, "m")
    if spec.architecture == "encoder":
        masked = "AutoModelForCausalLM" if spec.model_type == "xlnet" else "AutoModelForMaskedLM"
        builder = {None: "AutoModel", "mlm": masked, "classification": "AutoModelForSequenceClassification"}[head]
    else:
        builder = "AutoModelForSeq2SeqLM" if spec.decoder_layers else "AutoModelForCausalLM"
    builder = "AutoModelForImageTextToText" if spec.model_type in (*WRAPPERS, "mistral4") else builder
    with torch.device("meta"):
        parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
        model = getattr(transformers, builder).from_config(parsed)
    if spec.model_type == "t5" and not spec.tied_embeddings:  # as from_pretrained does, given the checkpoint's own head
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


@cache
def _parameters(config, head):
    model = build(json.loads(config), head)

    def kind(name, tensor):
        owner = model.get_submodule(name.rpartition(".")[0])
        if "experts" in name and tensor.ndim == 3:
            return "experts"
        if not name.endswith(".weight"):
            return "other"
        if owner is model.get_output_embeddings():
            return "head"
        if isinstance(owner, torch.nn.Embedding):
            return "embedding"
        return "linear" if isinstance(owner, torch.nn.Linear | Conv1D) else "other"

    return [Parameter(name, tuple(each.shape), kind(name, each)) for name, each in model.named_parameters()]


def parameters_of(job):
    found = _parameters(json.dumps(job.model.config), job.run.head)
    return [each for each in found if not (job.run.head == "score" and each.name.startswith("lm_head"))]


def is_reached(name, job):
    """Whether backward must reach the parameter of that name."""
    run = job.run
    if _TOWER.search(name):
        # A reentrant checkpoint has no backward where its input needs no gradient, as under a frozen patch embedding.
        is_cut_off = run.checkpointing in ("reentrant", "offloaded") and run.method != "full"
        is_cut_off &= not job.trainer.checkpoints_force_gradients
        return bool(run.images and run.train_vision) and "audio" not in name and not is_cut_off
    if run.method != "full" and _SHARED_TABLE.search(name):
        return False
    return not (_UNUSED.search(name) or (job.objective.scores and "lm_head" in name))


def _is_named(path, names):
    return any(path == name or path.endswith(f".{name}") for name in names or ())


def _trained_elements(job, parameters):
    """Of the parameters themselves, of trained copies, and of adapters."""
    run, total = job.run, 0
    linear = [each.module for each in parameters if each.kind == "linear"]
    # peft may take a name that a linear layer has for that layer alone.
    bare = [name for name in run.lora_targets or () if not any(_is_named(path, [name]) for path in linear)]
    for each in parameters:
        if not is_reached(each.name, job):
            continue
        is_target = _is_named(each.name, bare) if each.kind == "experts" else _is_named(each.module, run.lora_targets)
        is_target &= run.lora_attn is not False or "attention" not in each.name  # BERT's output.dense is in both
        if run.method == "full" or _is_named(each.module, run.modules_to_save):
            total += each.elements
        elif is_target and each.kind != "other":
            total += prod(each.shape[:-2]) * run.lora_r * sum(each.shape[-2:])
    return total


def _state_bytes(run, parameter_bytes):
    """For each trained element. Adafactor keeps only rows and columns, and paged state may leave the card."""
    if "adamw" not in run.optimizer or run.optimizer.startswith("paged"):
        return 0
    bits = re.search(r"(\d+)bit", run.optimizer)
    return 2 * (int(bits[1]) / 8 if bits else parameter_bytes)


def floor_of(job):
    run, parameters = job.run, parameters_of(job)
    deepspeed, ways = run.strategy.startswith("zero"), min(run.gpus, run.gpus_per_node) if run.fsdp_hybrid else run.gpus
    # Sharding engines and some trainers keep the weights in the type that they compute in.
    item = min(_BYTES[run.dtype], _BYTES.get(run.autocast, 4))
    trained_item = min(item, _BYTES.get(run.adapter_dtype, 4), _BYTES.get(run.saved_modules_dtype, 4))
    experts_are_linear = run.versions.release("transformers") < (5, 0)
    packs_experts = experts_are_linear or run.quantize_experts or (job.format and job.format.saved_only)
    packed = ("linear", "experts") if packs_experts else ("linear",)
    quantized_item = (run.quant_bits or job.format.bits) / 8 if job.format else item

    weights = sum(each.elements * (quantized_item if each.kind in packed else item) for each in parameters)
    trained = _trained_elements(job, parameters)
    if run.dpo_reference == "model":  # a trainer may load it in 16 bits beside a policy in 32
        weights += weights * 2 / item
    weights += 0 if run.method == "full" else trained * trained_item
    gradients = trained * trained_item
    masters = deepspeed and item < 4
    optimizer = trained * (4 * masters + _state_bytes(run, 4 if deepspeed else trained_item))

    if run.strategy in _SHARDS_WEIGHTS:
        weights /= ways
    if run.strategy not in ("single", "ddp", "split", "dp"):
        gradients, optimizer = gradients / ways, optimizer / ways
    if run.cpu_offload != "none":
        gradients = optimizer = 0
    return Floor(0 if run.cpu_offload == "all" else int(weights), int(gradients), int(optimizer))
