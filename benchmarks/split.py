"""Each card's peak under accelerate's real hooks, beside the peak model's.

The cards are fake tensors' devices cpu:1, cpu:2 and so on, between which PyTorch copies as it does between GPUs.
"""

import weakref
from collections import Counter
from unittest import mock

import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from vramfit.estimator import worst_trial
from vramfit.options.targets import modules_built
from vramfit.run.kernels import cublas_workspace_bytes
from vramfit.run.parallel.placement import placement_of

# A loop of one's own, with kernels that are the same on the CPU.
OPTIONS = {
    **{"gpu": "H100", "strategy": "split", "trainer": "manual", "method": "full", "attention": "eager"},
    **{"dtype": "bf16", "autocast": "none", "optimizer": "sgd", "padded": False, "use_cache": False},
    **{"keep_logits": False, "keep_last_output": False, "versions": "installed"},
}


class Peaks(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.highest, self.seen = Counter(), Counter(), set()

    def count(self, tensor):
        storage, card = tensor.untyped_storage(), (tensor.device.index or 1) - 1
        if id(storage) not in self.seen:
            self.seen.add(id(storage))
            self.live[card] += storage.nbytes()
            self.highest[card] = max(self.highest[card], self.live[card])
            weakref.finalize(storage, self.free, id(storage), card, storage.nbytes())

    def free(self, identity, card, size):
        self.seen.remove(identity)
        self.live[card] -= size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self.count(each)
        return result


def _device_map(job):
    placement, modules = placement_of(job), modules_built(job.model.spec, "lm", 2, job.behaviours)
    cards = {each.path: placement.card_of(each) for each in (*modules.before, *modules.after)}
    cards |= {f"model.layers.{index}": card for index, card in enumerate(placement.layers)}
    cards["model.rotary_emb"] = cards["model.norm"]
    return {name: f"cpu:{card + 1}" for name, card in cards.items()}


def _placed(job):
    with torch.device("meta"):
        config = AutoConfig.for_model(**job.model.config)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager")
    device_map = _device_map(job)
    for name, device in device_map.items():
        for module in model.get_submodule(name).modules():
            for key, each in list(module.named_parameters(recurse=False)):
                setattr(module, key, torch.nn.Parameter(torch.empty(each.shape, dtype=each.dtype, device=device)))
            for key, each in list(module.named_buffers(recurse=False)):
                setattr(module, key, torch.empty(each.shape, dtype=each.dtype, device=device))
    model.tie_weights()
    # As dispatch_model does. That finds tied weights by their addresses, which fake tensors lack.
    with mock.patch("accelerate.hooks.set_module_tensor_to_device"):  # the weights are in place
        attach_align_device_hook_on_blocks(model, device_map | {"": "cpu:1"}, dict.fromkeys(device_map, False))
    if job.run.checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": job.run.checkpointing == "reentrant"})
    return model.train()


def real_peaks(job):
    peaks = Peaks()
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = _placed(job)
        for each in model.parameters():
            peaks.count(each)
        with peaks:
            ids = torch.zeros(job.run.batch_size, job.run.sequence_len, dtype=torch.long, device="cpu:1")
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return [peaks.highest[card] for card in range(job.run.gpus)]


def predicted_peaks(job):
    """Without what only CUDA has: two cuBLAS workspaces, and blocks that are not split."""
    trial = worst_trial(job)
    cards = sorted((trial, *trial.others), key=lambda each: each.timeline.card)

    def highest(card):
        steady = (size for name, size in card.peaks.items() if name != "quantization")
        return max(steady) - 2 * cublas_workspace_bytes(job) - card.unsplit_bytes

    return [highest(card) for card in cards]
