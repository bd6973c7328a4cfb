"""What uneven routing can add where experts run one by one. Both engines follow these facts."""

from vramfit.run.job import Job

# The widths of an MLP's input and of its inside, as configs spell them.
_MODEL_KEYS = ("hidden_size", "d_model")
_EXPERT_KEYS = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size", "d_ff")

_OUTSIDE = ("input", "output", "weighted output", "gradient of the input")
_INSIDE = ("gate", "up", "activation", "product")
_CLAMPED_INSIDE = (*_INSIDE, "clamped gate", "clamped up", "scaled gate", "shifted up")


def has_four_bit_experts(job: Job) -> bool:
    """A gpt-oss that was saved by bitsandbytes has linear layers for experts, and code of its own to run them."""
    spec = job.model.spec
    return bool(spec and spec.model_type == "gpt_oss" and spec.prequantized and job.run.quantize_experts)


def experts_run_one_by_one(job: Job) -> bool:
    """transformers 5 multiplies all the sorted tokens at once, or slice by slice into one output."""
    if (spec := job.model.spec) and (spec.routing == "every" or not spec.num_experts or has_four_bit_experts(job)):
        return False
    return not job.behaviours.experts_are_fused or (spec.linear_experts if spec else job.run.trust_remote_code)


def busiest_expert(job: Job) -> list[tuple[str, int]]:
    """The label and width of each temporary of an expert that gets every token. Any of them may be in fp32.

    What the experts save for backward adds up to the same however the tokens are shared out.
    """
    if not experts_run_one_by_one(job):
        return []
    spec = job.model.spec
    outer, inner = (spec.model_dim, spec.mlp_dim) if spec else (_width(job, _MODEL_KEYS), _width(job, _EXPERT_KEYS))
    inside = _CLAMPED_INSIDE if spec and spec.activation == "clamped_swiglu" else _INSIDE
    widths = dict.fromkeys(_OUTSIDE, outer) | dict.fromkeys(inside, inner)
    return [(f"busiest expert's {name}", width) for name, width in widths.items()]


def _width(job: Job, keys: tuple[str, ...]) -> int:
    config = job.model.config or {}
    text = config.get("text_config") or config
    return next((text[key] for key in keys if isinstance(text.get(key), int)), 0)
