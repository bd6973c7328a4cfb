"""What a traceback's frames say of the request that failed: the part of the step, and the kind of tensor."""

import re
from dataclasses import dataclass

from vramfit.memory.timeline import WINDOWS

_BACKWARD = (*(each for each in WINDOWS if each.startswith("backward")), "central_autograd", "end_of_batch_autograd")
# By a frame's function or line: the part of the step in words, and its windows. The first that matches decides.
_PHASES = (
    (r"in (_?sample|generate|_generate\w*)\b", "generation", ("generation",)),
    (r"in (prediction_step|evaluation_loop)\b", "evaluation", ("evaluation",)),
    (r"in (from_pretrained|prepare_model_for_kbit_training|_move_model_to_device)\b", "loading", WINDOWS[:1]),
    (
        r"optimizer\.step\(|in _init_group|_tensor_adamw?\b|clip_grad_norm",
        "the update",
        ("optimizer_step",),
    ),
    (r"run_backward", "the backward pass", _BACKWARD),
)
# By a frame's line: the tensor in words, and a pattern for its labels. The innermost frame that matches decides.
_TENSORS = (
    (r"logits|cross_entropy|log_softmax|lm_head|_convert_to_fp32", "the logits", r"logit|log-|entropy|softmax back"),
    (r"_mask_function|create_causal_mask|_prepare_4d|causal_mask =|_expand_mask", "the attention mask", r"mask"),
    (
        r"scaled_dot_product_attention|attn_weights|flash_attn|repeat_kv|apply_rotary",
        "attention",
        r"attention|score|quer|key|[qkv]_proj|rotary",
    ),
    (r"act_fn|(gate|up|down)_proj|self\.mlp\(", "the MLP", r"MLP|(gate|up|down)_proj|adapter|expert"),
)
_NEAREST_CHARACTERS = 20_000  # before the message


@dataclass(frozen=True)
class Frames:
    words: str = ""  # such as "the logits"; empty where there is no traceback, or it says nothing
    windows: tuple[str, ...] = WINDOWS
    labels: str = ""


def frames_of(before: str) -> Frames:
    """`before` is the log up to the message."""
    traceback = before[-_NEAREST_CHARACTERS:].rpartition("Traceback (most recent call last)")[2]
    if not re.search(r"\.py\b", traceback):
        return Frames()
    phase, windows = next(((words, own) for sign, words, own in _PHASES if re.search(sign, traceback)), ("", WINDOWS))
    frames = re.split(r"\.py\b", traceback)[-3:]
    hits = [
        (at, found.end(), words, labels)
        for at, frame in enumerate(frames)
        for sign, words, labels in _TENSORS
        for found in re.finditer(sign, frame)
    ]
    # While loading, a frame names a module, and the request is for its weight.
    tensor, labels = max(hits)[2:] if hits and phase != "loading" else ("", "")
    return Frames(", in ".join(filter(None, (tensor, phase))), windows, labels)
