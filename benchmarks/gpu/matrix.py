"""The cases, most valuable first, and how each is sized to a card."""

from dataclasses import dataclass
from importlib.util import find_spec

from vramfit.errors import VramfitError
from vramfit.estimator import assess
from vramfit.measure.compare import OPTIONS, host_ram_bytes, job_here
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.units import ITEM_BYTES, MIB

SHARE_OF_CARD = 0.7  # so that a prediction that is well too low still gives a figure
SHARE_OF_HOST = 0.4  # the weights are built there first
MOST_STEP_SECONDS = 4
_LEAST_TOKENS = 256

_SMALL = ("meta-llama/Llama-3.2-1B", "HuggingFaceTB/SmolLM2-135M")
_QWEN = ("Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M")
_LARGE = ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.2-3B", *_SMALL)
_SEEING = ("Qwen/Qwen3-VL-2B-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")

_LORA = {"method": "lora", "batch_size": 4, "sequence_len": 2048, "padded": False}
_PADDED = _LORA | {"padded": True}
_TRL = {"trainer": "trl"}
_QLORA = {"method": "qlora", "batch_size": 2}
_GRPO = {"task": "grpo", "batch_size": 8, "sequence_len": None, "prompt_len": 512, "completion_len": 64}
_GRPO |= {"num_generations": 4}  # so that a batch has two prompts, and padding
_IMAGES = {"batch_size": 2, "images": 1, "image_size": "512", "lora_targets": "all-linear"}
_COMPILED = _LORA | {"sequence_len": 1024}
_EXPANDABLE = _PADDED | {"expandable_segments": True}

_TINY_MODEL = ("num_layers=2", "model_dim=128", "mlp_dim=256", "num_query_heads=1", "num_kv_heads=1", "vocab_size=1024")
_TINY_TOWER = ("model_dim=32", "mlp_dim=64", "num_heads=2")
_TINY_SIZES = {"sequence_len": 32, "prompt_len": 16, "completion_len": 4, "image_size": "64"}


@dataclass(frozen=True)
class Case:
    name: str
    models: tuple[str, ...]  # the first that suits the machine is taken
    options: dict
    compile_mode: str | None = None
    cap: str | None = None  # where the allocator is capped: see `_cap_bytes`
    most_seconds: int = 150
    needs: tuple[str, ...] = ()

    def missing(self, has_gpu):
        options, needs = self.options, ["torch", "transformers", "peft", "accelerate", *self.needs]
        if options.get("trainer") == "trl":
            needs += ["trl", "datasets"]
        if options["method"] == "qlora" or options.get("optimizer", "").endswith("bit"):
            needs.append("bitsandbytes")
        if self.compile_mode and has_gpu:
            needs.append("triton")
        return [name for name in needs if not find_spec(name)]


CASES = (
    Case("trainer", _SMALL, _LORA),
    Case("trl-padded", _QWEN, _PADDED | _TRL),
    Case("cap-fits", _SMALL, _PADDED, cap="fits"),
    Case("trl-qlora", _LARGE, _PADDED | _TRL | _QLORA),
    Case("cap-fits-expandable", _SMALL, _EXPANDABLE, cap="fits"),
    Case("trainer-padded", _SMALL, _PADDED),
    Case("grpo", _SMALL, _PADDED | _TRL | _GRPO),
    Case("images", _SEEING, _PADDED | _IMAGES),
    Case("trainer-full", _QWEN, _PADDED | {"method": "full", "grad_accum": 2}),
    Case("cap-oom", _SMALL, _PADDED, cap="oom"),
    Case("cap-oom-expandable", _SMALL, _EXPANDABLE, cap="oom"),
    Case("eager", _SMALL, _COMPILED),
    Case("compile", _SMALL, _COMPILED, compile_mode="default", most_seconds=200),
    Case("trainer-qlora", _SMALL, _PADDED | _QLORA | {"optimizer": "paged_adamw_8bit"}),
    Case("dpo", _SMALL, _PADDED | _TRL | {"task": "dpo", "batch_size": 2}),
    Case("cap-between", _SMALL, _PADDED, cap="between"),
    Case("cap-between-expandable", _SMALL, _EXPANDABLE, cap="between"),
    Case("trl-full", _QWEN, _LORA | _TRL | {"method": "full", "checkpointing": False}),
    Case("evaluation", _SMALL, _PADDED | {"batch_size": 1, "eval_batch_size": 4}),
    Case("cuda-graphs", _SMALL, _COMPILED, compile_mode="reduce-overhead", most_seconds=200),
    Case("flash", _SMALL, _PADDED | {"attention": "flash_attention_2"}, needs=("flash_attn",)),
)


class Unsuited(Exception):
    """The case cannot run on this machine. The message says why."""


def sized(case, card):
    """The model and the options of the largest run that leaves room on the card and in host RAM, and is quick."""
    options = case.options | _precision(case, card)
    for name in case.models:
        model = load_model(name)
        for smaller in _halvings(options):
            try:
                found = estimate(model, smaller, card)
            except VramfitError as refusal:
                raise Unsuited(str(refusal)) from None
            if found.parameters * ITEM_BYTES[found.run.dtype] > SHARE_OF_HOST * (host_ram_bytes() or float("inf")):
                break
            is_quick = case.options.get("task") == "grpo" or (found.step_seconds or 0) <= MOST_STEP_SECONDS
            if found.peak_bytes <= SHARE_OF_CARD * card.free_bytes and is_quick:
                cap = {"test_set_gpu_mem_capacity": _cap_bytes(case.cap, model, smaller, card)} if case.cap else {}
                return {"model": name, "overrides": [], "options": smaller | cap}
    raise Unsuited("no size of it fits this machine")


def tiny(case):
    """The same case in a few seconds of a CPU."""
    if case.cap or "attention" in case.options:
        raise Unsuited("it needs a GPU")
    options = case.options | {name: size for name, size in _TINY_SIZES.items() if case.options.get(name)}
    options |= {"optimizer": options["optimizer"].removeprefix("paged_")} if "optimizer" in options else {}
    tower = [f"vision_tower.{each}" for each in _TINY_TOWER] if "images" in options else []
    return {"model": case.models[0], "overrides": [*_TINY_MODEL, *tower], "options": options}


def estimate(model, options, card):
    return assess(job_here(model, parse_options(options, OPTIONS), card), verdict_only=True)


def _precision(case, card):
    """Without bf16, the gradient scaler needs whatever trains to be in fp32."""
    if card.has_bf16:
        return {"dtype": "bf16", "autocast": "bf16"}
    trained = {"dtype": "fp32"} if case.options["method"] == "full" else {"dtype": "fp16", "adapter_dtype": "fp32"}
    return trained | {"autocast": "fp16"}


def _halvings(options):
    """The batch shrinks first, but keeps two rows while it can, since one has no padding to speak of."""
    length = "prompt_len" if options.get("prompt_len") else "sequence_len"
    least_tokens = _LEAST_TOKENS * (2 if options.get("images") else 1)
    yield options
    for name, least in (("batch_size", 2), (length, least_tokens), ("batch_size", 1)):
        while options[name] > least:
            options = options | {name: options[name] // 2}
            yield options


def _cap_bytes(where, model, options, card):
    """The smallest cap that is said to fit, the largest that is said to run out, or halfway between."""

    def first_mib(is_enough):
        low, high = 1, card.free_bytes // MIB
        while low < high:
            middle = (low + high) // 2
            found = estimate(model, options | {"test_set_gpu_mem_capacity": middle * MIB}, card)
            low, high = (low, middle) if is_enough(found) else (middle + 1, high)
        return high

    edges = {
        "fits": lambda: first_mib(lambda found: found.workings.survives),
        "oom": lambda: first_mib(lambda found: found.verdict != "oom") - 1,
        "between": lambda: (edges["fits"]() + edges["oom"]()) // 2,
    }
    return edges[where]() * MIB
