"""Every option, declared once: its flag, CSV column, JSON key, validation and help come from here."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields
from pathlib import Path
from typing import Any, Generic, NamedTuple, Never, TypeVar

from vramfit import values
from vramfit.data.names import Names, parse_columns, parse_names
from vramfit.errors import VramfitError, either, quoted
from vramfit.gpus.cards import counted
from vramfit.options.aliases import meant
from vramfit.options.formats import FORMATS
from vramfit.options.objectives import OBJECTIVES, RUN_LENGTH
from vramfit.releases.versions import Versions, parse_versions
from vramfit.values import boolean, choice, fraction, integer, list_of


@dataclass(frozen=True)
class Option:
    name: str
    parse: values.Parser[Any]
    metavar: str
    help: str
    default: str  # in words, for people
    group: str
    short: str | None = None
    swept: bool = False  # `plan` takes a list of values
    methods: tuple[str, ...] = ()  # the only methods that it applies to; empty for all
    value: Any = None  # the default itself, where it depends on no other option
    aliases: tuple[str, ...] = ()  # other flags
    repeats: bool = False  # may be given more than once; `parse` then gets a list

    @property
    def flag(self) -> str:
        """The shortest of its long flags."""
        return min(flag(self.name), *self.aliases, key=len) if self.aliases else flag(self.name)

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.flag, *filter(None, [self.short]), flag(self.name), *self.aliases)))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Is(NamedTuple):
    """A default that is always the same. Any other is described in words, and `resolve` holds its rule."""

    value: Any

    def __str__(self) -> str:
        is_share = isinstance(self.value, float) and 0 < self.value < 1
        return f"{self.value:.0%}" if is_share else str(self.value).lower()


def option(parse: values.Parser[Any], metavar: str, help: str, default: str | Is, group: str, **more: Any) -> Any:
    declared = {"parse": parse, "metavar": metavar, "help": help, "default": str(default), "group": group}
    return field(metadata=declared | {"value": default.value if isinstance(default, Is) else None} | more)


def fixed_defaults(declared: Mapping[str, Option]) -> dict[str, Any]:
    return {name: each.value for name, each in declared.items() if each.value is not None}


def declared_options(holder: type) -> dict[str, Option]:
    return {each.name: Option(each.name, **each.metadata) for each in fields(holder)}


def _checkpointing(value: object) -> str | bool:
    mode = str(value).strip().lower().replace("-", "").replace("_", "")
    try:
        return mode if mode in ("reentrant", "nonreentrant", "offloaded") else boolean(value)
    except ValueError:
        raise ValueError("use true, false, reentrant, nonreentrant or offloaded.") from None


def _context(value: object) -> int | str:
    return RUN_LENGTH if value == RUN_LENGTH else values.length(value)


def _doubt_names(value: object) -> tuple[str, ...]:
    """A repeated flag gives a list of lists."""
    return _names([name for each in values.items(value) for name in values.items(each)])


def _image_size(value: object) -> str:
    try:
        sides = [integer(1, 2**16)(side) for side in re.split(r"[x×]", str(value).lower(), maxsplit=1)]
    except ValueError:
        raise ValueError("give pixels from 1 to 65,536, as 768 or 1024x768.") from None
    return f"{sides[0]}x{sides[-1]}"


_DTYPE_ALIASES = {
    **dict.fromkeys(("bfloat16", "torch.bfloat16"), "bf16"),
    **dict.fromkeys(("float16", "torch.float16", "half"), "fp16"),
    **dict.fromkeys(("float32", "torch.float32", "float"), "fp32"),
}
_dtype = choice("bf16", "fp16", "fp32", aliases=_DTYPE_ALIASES)
_autocast = choice(
    "bf16", "fp16", "none", aliases={"bfloat16": "bf16", "float16": "fp16", "no": "none", "false": "none"}
)
_optimizer = choice(
    *("adamw_torch", "adamw_torch_fused", "adamw_8bit", "paged_adamw_32bit", "paged_adamw_8bit"),
    *("adamw_torch_8bit", "adamw_torch_4bit", "adafactor", "sgd"),
    aliases={
        "adamw": "adamw_torch",
        "adamw_bnb_8bit": "adamw_8bit",
        "paged_adamw": "paged_adamw_32bit",
        "ao_adamw_8bit": "adamw_torch_8bit",
        "ao_adamw_4bit": "adamw_torch_4bit",
    },
)
# They keep the same tensors, and need no mask.
FLASH = ("flash_attention_2", "flash_attention_3", "flash_attention_4")
_attention = choice(
    *("sdpa", "eager", *FLASH, "flex_attention", "xformers", "sdpa_efficient", "sdpa_math"),
    aliases={"flash": FLASH[0], "flex": "flex_attention", **{f"fa{name[-1]}": name for name in FLASH}},
)
# Each trainer is a folder, and its record lies above this module.
_TRAINERS = sorted(path.parent for path in Path(__file__).parents[1].glob("trainers/*/rules.py"))
TRAINER_NAMES = tuple(each.name for each in _TRAINERS)
# One with keys of its own has a file, and one with keywords a script.
_WRITTEN = (each.name for each in _TRAINERS if (each / "keys.py").exists() or (each / "keywords.py").exists())
EMIT_TARGETS = (*_WRITTEN, "python", "accelerate", "deepspeed")
_trainer = choice(*TRAINER_NAMES)
SHARDS_WEIGHTS = ("fsdp", "fsdp2", "zero3")
ONE_PROCESS = ("split", "dp")  # on several cards, without a launcher
WITHOUT_ENGINE = ("single", "ddp", *ONE_PROCESS)
_strategy = choice(*WITHOUT_ENGINE, "fsdp", "fsdp2", "zero0", "zero1", "zero2", "zero3", aliases={"fsdp1": "fsdp"})
_names = list_of(values.text)


def _sizes(value: object) -> tuple[str, ...]:
    """As they were written, repeats too."""
    sizes = values.items(value)
    for each in sizes:
        values.size(each)
    return tuple(map(str, sizes))


CARD, SHAPE, DATA, LORA, PRECISION, LOOP, SAMPLING, SHARDING, ENGINE = GROUPS = (
    "GPU",
    "Size of the run",
    "Data and cost",
    "LoRA",
    "Precision",
    "Training loop",
    "GRPO",
    "Several GPUs",
    "Model and engine",
)
_PEFT = ("qlora", "lora")
_QLORA = ("qlora",)
Unset = TypeVar("Unset")


# fmt: off
@dataclass(kw_only=True)
class Options(Generic[Unset]):
    """Every option. One that does not apply to the run is None.

    `Unset` marks those that `resolve` always fills in. It is None in a draft, and drops out of a `Run`'s types.
    """

    gpu: str | None = option(
        values.text, "NAME", "A card from `vramfit gpus`, such as 4090; with a count, 8xH100; or colab or kaggle.",
        "the visible GPU", CARD)
    test_set_gpu_mem_capacity: int | None = option(
        values.size, "SIZE", "Pretend that this much is free to PyTorch: bytes, 8GiB or '24 GB'.",
        "the card's", CARD, aliases=("--vram",))
    headroom: float = option(
        fraction, "SHARE", "Share of the capacity held back for run-to-run variation.", Is(0.05), CARD)
    expandable_segments: bool | Unset = option(
        boolean, "BOOL", "PYTORCH_CUDA_ALLOC_CONF holds expandable_segments:True.",
        "false; true for axolotl", CARD)
    async_load: bool | Unset = option(
        boolean, "BOOL", "transformers 5.0 to 5.3 read weights ahead of quantizing them. False if "
        "HF_DEACTIVATE_ASYNC_LOAD=1 is set.", "true; false for axolotl", CARD)
    platform: str | Unset = option(
        choice("linux", "windows", aliases={"wsl": "windows"}), "OS",
        "linux, or windows (WSL too), where paged optimizer state stays on the card.", "linux", CARD)

    method: str = option(choice("qlora", "lora", "full"), "NAME", "qlora, lora or full.", Is("qlora"), SHAPE)
    sequence_len: int | Unset = option(
        values.length, "N", "Tokens in the longest sequence: 4096, or 4k.", "1024", SHAPE, short="-s", swept=True)
    batch_size: int = option(
        integer(1, 2**16), "N", "Sequences per step on each device.", Is(1), SHAPE, short="-b", swept=True)
    lora_r: int | None = option(
        integer(1, 2**14), "N", "LoRA rank.", "16", SHAPE, short="-r", swept=True, methods=_PEFT)
    grad_accum: int = option(integer(1, 2**20), "N", "Gradient accumulation steps.", Is(1), SHAPE)
    effective_batch: int | None = option(
        integer(1, 2**20), "N", "Sequences per update over all GPUs, which accumulation makes up.",
        "16 in a plan; else from --grad-accum", SHAPE)
    target_len: int | None = option(
        values.length, "N", "Tokens in an encoder-decoder's longest target.", "--sequence-len", SHAPE)
    padded: bool | None = option(
        boolean, "BOOL", "Batches vary in length and carry a padding mask.", "the worse of the two", SHAPE)
    packing: bool = option(boolean, "BOOL", "Samples are packed together up to the length.", Is(False), SHAPE)
    padding_free: bool | Unset = option(
        boolean, "BOOL", "Each batch is joined into one row, without padding.", "by trainer and packing", SHAPE)
    pad_to_multiple_of: int | None = option(
        integer(1, 2**20), "N", "Each batch's length is rounded up to a multiple of this.", "by trainer", SHAPE)

    images: int | None = option(
        integer(0, 2**10), "N", "Images in each sequence. Their tokens count within its length.", "0", SHAPE)
    image_size: str | None = option(
        _image_size, "PIXELS", "Of an image, before the processor's own limits: 768 or 1024x768.",
        "the processor's largest", SHAPE)
    train_vision: bool | None = option(
        boolean, "BOOL", "The vision tower and its projector are adapted or trained too.",
        "where --method full or --lora-targets reaches them", SHAPE)

    dataset: Names | None = option(
        parse_names, "NAME", "Your data: a file, folder, glob or Hub id; repeatable. Its lengths size the batches.",
        "every sample has the full length", DATA, repeats=True)
    eval_dataset: Names | None = option(
        parse_names, "NAME", "Evaluation data, in the same forms. It turns evaluation on, in batches of 8.",
        "rows of --dataset", DATA, repeats=True)
    columns: str | None = option(
        parse_columns, "LIST", "Which keys play which part, as in prompt=question,completion=answer.",
        "by their names", DATA, repeats=True)
    tokenizer: str | None = option(values.text, "NAME", "A Hub id or a folder.", "the model's", DATA)
    keep_thinking: bool | None = option(
        boolean, "BOOL", "Earlier turns keep their thinking, as under TRL's assistant_only_loss.", "by trainer", DATA)
    full_rows: bool | None = option(
        boolean, "BOOL", "Rows are padded or joined to the full length, whatever the data.", "by trainer", DATA)
    full_eval_rows: bool | None = option(
        boolean, "BOOL", "Evaluation's rows have the full length, whatever the data.", "false", DATA)
    epochs: float = option(values.positive(10**6), "N", "Passes over the data set.", Is(1), DATA)
    price: float | None = option(values.positive(10**6), "X", "What one GPU costs for an hour.", "", DATA)

    lora_embed: bool | None = option(
        boolean, "BOOL", "Adapt the embedding.", "false", LORA, short="-e", swept=True, methods=_PEFT)
    lora_attn: bool | None = option(
        boolean, "BOOL", "Adapt the attention projections.", "true", LORA, short="-a", swept=True,
        methods=_PEFT)
    lora_mlp: bool | None = option(
        boolean, "BOOL", "Adapt the MLP projections.", "true", LORA, short="-m", swept=True, methods=_PEFT)
    lora_targets: tuple[str, ...] | None = option(
        _names, "NAMES", "Module names, all-linear, or a regular expression.",
        "from the three switches", LORA, methods=_PEFT)
    lora_dropout: float | None = option(
        fraction, "SHARE", "Dropout on each adapter's input.", "0", LORA, methods=_PEFT)
    dora: bool | None = option(boolean, "BOOL", "Weight-decomposed LoRA.", "false", LORA, methods=_PEFT)
    modules_to_save: tuple[str, ...] | None = option(
        _names, "NAMES", "Modules trained in full beside the adapters.", "none", LORA, methods=_PEFT)

    dtype: str | Unset = option(
        _dtype, "TYPE", "The loaded weights: bf16, fp16 or fp32.", "bf16; fp16 on a card without it",
        PRECISION)
    autocast: str | Unset = option(
        _autocast, "TYPE", "Mixed precision: bf16, fp16 or none.",
        "the card's 16-bit type; none after --dtype fp32", PRECISION)
    quant: str | None = option(
        choice(*FORMATS), "NAME", f"{either(FORMATS)}.", "nf4", PRECISION, methods=_QLORA)
    double_quant: bool | None = option(
        boolean, "BOOL", "Quantize the 4-bit scales too.", "true", PRECISION, methods=_QLORA)
    compute_dtype: str | None = option(
        _dtype, "TYPE", "The type of 4-bit matmuls.", "--dtype", PRECISION, methods=_QLORA)
    quant_bits: int | None = option(
        integer(2, 8), "N", "Bits of a GPTQ or AWQ weight.", "the checkpoint's; else 4", PRECISION, methods=_QLORA)
    quant_group: int | None = option(
        integer(1, 2**24), "N", "Inputs that share a scale in GPTQ, AWQ or FP8.", "the checkpoint's; else 128",
        PRECISION, methods=_QLORA)
    quantize_experts: bool | None = option(
        boolean, "BOOL", "Axolotl's quantize_moe_experts: bitsandbytes takes the stacked experts too.",
        "false; true for unsloth", PRECISION, methods=_QLORA)
    kbit_prep: str | None = option(
        choice("all", "norms", "none"), "WHAT", "What is upcast to fp32 after quantizing: all, norms or none.",
        "all; otherwise by trainer and version", PRECISION, methods=_QLORA)
    adapter_dtype: str | None = option(
        _dtype, "TYPE", "The adapters' type.", "by trainer and version", PRECISION, methods=_PEFT)
    saved_modules_dtype: str | None = option(
        _dtype, "TYPE", "The type of the copies that --modules-to-save trains.", "as loaded; fp32 for llamafactory",
        PRECISION, methods=_PEFT)
    upcast_embeddings: str | None = option(
        choice("never", "loading", "kept"), "WHEN",
        "Axolotl upcasts the embedding and the head to fp32: never, while loading, or kept so with the norms.",
        "by release, method and attention", PRECISION)
    upcast_linears: bool | None = option(
        boolean, "BOOL", "Axolotl upcasts the linear layers to fp32, as load_in_4bit makes it do for plain LoRA.",
        "false", PRECISION, methods=("lora",))
    upcast_norms: bool | None = option(
        boolean, "BOOL", "The norms' weights are upcast to fp32.", "false", PRECISION, methods=("lora",))

    trainer: str = option(
        _trainer, "NAME", f"{either(TRAINER_NAMES)}.", "transformers; trl for a task other than sft", LOOP)
    checkpointing: str | bool | Unset = option(
        _checkpointing, "MODE",
        "Gradient checkpointing: true, false, reentrant, nonreentrant, or offloaded to host RAM.",
        "true, in the version's mode", LOOP)
    checkpoint_skip_layers: int | None = option(
        integer(0, 2**16), "N", "Layers that Unsloth leaves without a checkpoint.", "0", LOOP, methods=_PEFT)
    optimizer: str | Unset = option(
        _optimizer, "NAME", "adamw_torch, adamw_torch_fused, adamw_8bit, paged_adamw_32bit, "
        "paged_adamw_8bit, torchao's adamw_torch_8bit or adamw_torch_4bit, adafactor or sgd.", "by version", LOOP)
    optimizer_foreach: bool | None = option(
        boolean, "BOOL", "torch's foreach; false is the single-tensor update.", "true for adamw_torch", LOOP)
    attention: str | Unset = option(
        _attention, "NAME", "sdpa, eager, flash_attention_2 (or 3 or 4), flex_attention, xformers, sdpa_efficient or "
        "sdpa_math.",
        "sdpa, where the model has it", LOOP)
    loss: str | Unset = option(
        choice("full", "chunked", "fused", "liger", "cce", "unsloth"), "NAME",
        "full (the model's own), chunked (TRL 1.7 to 1.14), fused (TRL 1.15 on), liger, cce (Cut Cross Entropy) or "
        "unsloth.",
        "by trainer and version", LOOP)
    liger: bool | Unset = option(
        boolean, "BOOL", "Liger's fused norm, MLP and rotary kernels.", "true with --loss liger", LOOP)
    lora_kernels: bool | None = option(
        boolean, "BOOL", "Fused LoRA for the MLP and attention's projections.", "true for axolotl and unsloth", LOOP,
        methods=_PEFT)
    tiled_mlp: bool = option(boolean, "BOOL", "The MLP runs in slices, and again in backward.", Is(False), LOOP)
    activation_offload: bool = option(
        boolean, "BOOL", "TRL's activation_offloading: what checkpointing saves waits in host RAM.", Is(False), LOOP)
    scan_kernels: bool | None = option(
        boolean, "BOOL", "flash-linear-attention is installed, and runs the gated delta net of Qwen3.5 and Qwen3-Next.",
        "where it is installed, or the trainer brings it", LOOP)
    neftune: bool = option(boolean, "BOOL", "NEFTune adds noise to the embeddings.", Is(False), LOOP)
    label_smoothing: bool = option(boolean, "BOOL", "Trainer smooths the labels in its loss.", Is(False), LOOP)
    keep_logits: bool | Unset = option(
        boolean, "BOOL", "The loop holds the model's output through backward.", "true for manual", LOOP)
    keep_last_output: bool = option(
        boolean, "BOOL", "It holds that output on, through the update and the next forward pass.",
        "true with --keep-logits", LOOP)
    use_cache: bool | Unset = option(
        boolean, "BOOL", "The forward pass fills a key-value cache, as a model's config asks by default.",
        "by trainer and version; never with checkpointing", LOOP)
    versions: Versions = option(
        parse_versions, "LIST", "Releases, such as 'transformers=4.48 trl=0.13' or axolotl=0.19; installed; latest.",
        "those installed; else the newest that the trainer takes", LOOP, repeats=True)
    task: str = option(choice(*OBJECTIVES), "NAME", f"{either(OBJECTIVES)}.", Is("sft"), LOOP)
    eval_batch_size: int | None = option(
        integer(1, 2**16), "N", "Sequences per evaluation step.", "no evaluation", LOOP)
    eval_samples: int | None = option(
        integer(1, 2**30), "N",
        "Evaluation samples whose logits compute_metrics gathers on the GPU; 1 if each batch's are reduced at once.",
        "none", LOOP)
    dpo_reference: str | None = option(
        choice("model", "adapters", "precomputed"), "NAME",
        "The reference: model (a frozen copy), adapters (the same model with them off) or precomputed.",
        "adapters; model for full training", LOOP)
    resume: bool = option(boolean, "BOOL", "The run starts from a checkpoint.", Is(False), LOOP)
    load_best_model: bool = option(
        boolean, "BOOL", "Trainer's load_best_model_at_end, which under DeepSpeed loads a second optimizer state.",
        Is(False), LOOP)
    saving: str | None = option(
        choice("sharded", "full"), "HOW", "How sharded weights are saved: sharded, or gathered in full.",
        "by strategy", LOOP)

    prompt_len: int | None = option(values.length, "N", "Tokens in the longest prompt.", "512", SAMPLING)
    completion_len: int | None = option(
        values.length, "N", "Tokens in the longest completion.", "the rest of --sequence-len; else 512", SAMPLING)
    num_generations: int | None = option(integer(2, 2**16), "N", "Completions of each prompt.", "8", SAMPLING)
    kl: bool | None = option(boolean, "BOOL", "beta is not 0, so a reference scores too.", "by version", SAMPLING)
    generation: str | None = option(
        choice("transformers", "vllm", "vllm-sleep", "server", aliases={"vllm_sleep": "vllm-sleep"}), "NAME",
        "What samples: transformers, vllm on the same card, vllm-sleep, or a server.", "transformers", SAMPLING)
    vllm_share: float | None = option(
        fraction, "SHARE", "vLLM's gpu_memory_utilization.", "0.3; 0.5 for unsloth; 0.9 for a server", SAMPLING)
    vllm_max_model_length: int | str | None = option(
        _context, "N", "Tokens of one sequence that vLLM's cache must hold. `sequence` is a prompt and its completion.",
        "the model's whole context; sequence with --emit", SAMPLING)
    vllm_lora_rank: int | None = option(
        integer(1, 2**16), "N", "Unsloth's max_lora_rank, for which its vLLM keeps room.", "--lora-r", SAMPLING)
    vllm_gpus: int | None = option(integer(1, 2**10), "N", "vLLM's tensor_parallel_size.", "1", SAMPLING)
    top_p: float | None = option(values.positive(1), "P", "Below 1, sampling sorts the logits.", "1", SAMPLING)
    gather_for_generation: bool | None = option(
        boolean, "BOOL", "TRL's ds3_gather_for_generation: ZeRO-3 gathers the whole model to sample.", "true", SAMPLING)
    reward_model: str | None = option(values.text, "MODEL", "A model that scores the completions.", "none", SAMPLING)

    gpus: int = option(integer(1, 2**17), "N", "Number of GPUs.", Is(1), SHARDING)
    gpus_per_node: int | Unset = option(
        integer(1, 2**10), "N", "GPUs that share one host's RAM.", "--gpus, at most 8", SHARDING)
    strategy: str = option(
        _strategy, "NAME", "single, ddp, fsdp, fsdp2, zero0 to zero3; or in one process, split (the layers, by a "
        "device_map) or dp (DataParallel).",
        "single; above 1 GPU ddp, and in a plan the fastest that fits", SHARDING)
    context_parallel: int = option(
        integer(1, 2**10), "N", "GPUs that share each sequence: ring attention under fsdp2, which is then the default "
        "strategy, or Ulysses under ZeRO. --sequence-len is the whole sequence.", Is(1), SHARDING)
    device_map: str | None = option(
        choice("auto", "balanced_low_0", "sequential", aliases={"balanced": "auto"}), "NAME",
        "How --strategy split places the layers: auto, balanced_low_0 or sequential.", "auto", SHARDING)
    max_memory: tuple[str, ...] | None = option(
        _sizes, "SIZES", "The most that it puts on each card, such as 10GiB,14GiB, or one size for all.",
        "each card's free memory", SHARDING)
    cpu_offload: str = option(
        choice("none", "optimizer", "all"), "WHAT", "What moves to host RAM: none, optimizer or all.", Is("none"),
        SHARDING)
    reduce_dtype: str | None = option(
        _dtype, "TYPE", "The type in which gradients are reduced: FSDP's reduce_dtype, which it accumulates in too, "
        "or DeepSpeed's communication_data_type.", "that of the gradients", SHARDING)
    efficient_loading: bool | None = option(
        boolean, "BOOL", "No GPU loads the whole model before it is sharded.", "true for FSDP and ZeRO-3", SHARDING)
    fsdp_wrap: str | None = option(
        choice("layers", "model"), "UNIT", "What FSDP gathers at once: layers, or the whole model.", "layers", SHARDING)
    fsdp_reshard: bool | None = option(
        boolean, "BOOL", "FSDP frees each layer's weights after its forward pass.", "true", SHARDING)
    fsdp_hybrid: bool | None = option(
        boolean, "BOOL", "FSDP shards within each node, and every node has a copy.", "false", SHARDING)
    fsdp_forward_prefetch: bool | None = option(
        boolean, "BOOL", "FSDP1 gathers the next layer during the forward pass.", "false", SHARDING)
    fsdp_shard_quantized: bool | None = option(
        boolean, "BOOL", "bnb_4bit_quant_storage is a floating-point type, so FSDP can shard 4-bit weights.", "true",
        SHARDING)
    sync_each_batch: bool | None = option(
        boolean, "BOOL", "FSDP reduces gradients at every accumulation step, instead of keeping them whole.",
        "false", SHARDING)
    zero_bucket_size: int | None = option(
        integer(1, 2**40), "N", "DeepSpeed's reduce_bucket_size, in elements.", "5e8", SHARDING)
    zero_accum_dtype: str | None = option(
        _dtype, "TYPE", "DeepSpeed's grad_accum_dtype.", "that of the weights", SHARDING)
    zero_overlap: bool | None = option(
        boolean, "BOOL", "DeepSpeed's overlap_comm.", "true for zero3, else false", SHARDING)
    zero_sub_group_size: int | None = option(
        integer(1, 2**40), "N", "ZeRO-3's sub_group_size, in elements.", "1e9", SHARDING)
    zero_persistence_threshold: int | None = option(
        integer(0, 2**60), "N", "ZeRO-3 keeps a parameter of up to this many elements gathered.", "1e5", SHARDING)
    zero_prefetch_size: int | None = option(
        integer(0, 2**60), "N", "ZeRO-3's stage3_prefetch_bucket_size, in elements.", "5e7", SHARDING)
    zero_max_live: int | None = option(
        integer(0, 2**60), "N", "ZeRO-3's stage3_max_live_parameters, in elements.", "1e9", SHARDING)
    zero_reuse_distance: int | None = option(
        integer(0, 2**60), "N", "ZeRO-3's stage3_max_reuse_distance, in elements.", "1e9", SHARDING)

    head: str | Unset = option(
        choice("lm", "mlm", "classification", "score", aliases={"masked_lm": "mlm"}), "NAME",
        "What the model predicts: lm, or for an encoder mlm or classification.",
        "lm; mlm for an encoder; score for a reward model", ENGINE)
    num_labels: int | None = option(integer(1, 2**20), "N", "Classes of a classification head.", "2", ENGINE)
    engine: str = option(
        choice("auto", "model", "trace"), "NAME",
        "model (built in), trace (runs the installed libraries) or auto.", Is("auto"), ENGINE)
    trust_remote_code: bool = option(
        boolean, "BOOL", "Let the tracer run code from the model's repository.", Is(False), ENGINE)
    harmless: tuple[str, ...] | None = option(
        _doubt_names, "NAMES", "Doubts that you know to leave memory alone, by the names printed with them.", "none",
        ENGINE, repeats=True)

    @property
    def replicas(self) -> int:
        """How many batches run side by side."""
        return 1 if self.strategy == "split" else max(1, self.gpus // self.context_parallel)


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """How `plan` chooses and orders its rows."""

    num_configs: int = option(
        integer(1, 10_000), "N", "Rows shown.", "10 of a sweep; all of a recommended plan", "Output", value=10)
    sort: str = option(
        choice("recommended", "utilization", "tokens", "sequence-len", "lora-r"), "KEY",
        "recommended; or sweep a grid and rank it by utilization, tokens, sequence-len or lora-r.",
        Is("recommended"), "Output")
    plain_ranking: bool = option(
        boolean, "BOOL", "Take strictly the top of the grid, near-copies included.", Is(False), "Output")
# fmt: on


class Run(Options[Never]):
    """Every option, resolved and read-only."""

    def __init__(self, **options: Any) -> None:
        vars(self).update(vars(Options(**options)))

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


RUN_OPTIONS = declared_options(Run)
DATA_OPTIONS = tuple(name for name, each in RUN_OPTIONS.items() if each.group == DATA)
DATA_SETS = ("dataset", "eval_dataset")
RANKING_OPTIONS = declared_options(Ranking)
OTHER_NAMES = {alias[2:]: name for name, each in RUN_OPTIONS.items() for alias in each.aliases}


def parse_options(
    raw: Mapping[str, object],
    declared: Mapping[str, Option] = RUN_OPTIONS,
    *,
    sweep: bool = False,
    hint: Callable[[str, Collection[str], float], str | None] = meant,
) -> dict[str, Any]:
    """Check and convert what the user gave. None means not given. With `sweep`, swept options are tuples."""
    parsed = {}
    for written, value in raw.items():
        name = OTHER_NAMES.get(written, written)
        if name not in declared:
            near = hint(name, declared, 0.7)
            remedy = f"Did you mean {near}?" if near else "`vramfit explain --help-all` lists the options."
            raise VramfitError(f"Unknown option {quoted(name)}. {remedy}")
        if value is None:
            continue
        each = declared[name]
        try:
            parsed[name] = _parse_swept(each, value, sweep) if each.swept else each.parse(value)
        except ValueError as error:
            raise VramfitError(f"{each.flag} {quoted(value)}: {error}") from None
    return _with_gpu_count(parsed, declared) if isinstance(parsed.get("gpu"), str) else parsed


def _with_gpu_count(parsed: dict[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    """--gpu 2xT4 is --gpu T4 --gpus 2."""
    card, count = counted(parsed["gpu"])
    if count is None or "gpus" not in declared:
        return parsed | ({"gpu": card} if count == 1 else {})
    if parsed.get("gpus", count) != count:
        raise VramfitError(f"--gpu {quoted(parsed['gpu'])} contradicts --gpus {parsed['gpus']}. Use --gpu {card!r}.")
    return parsed | {"gpu": card} | parse_options({"gpus": count}, declared)


def _parse_swept(each: Option, value: object, sweep: bool) -> Any:
    values.refuse_thousands(value, lengths=each.name == "sequence_len")
    members = list_of(each.parse)(value) or (each.parse(value),)
    if sweep:
        return members
    if len(members) > 1:
        raise ValueError("give one value here, without commas; `vramfit plan` takes a list.")
    return members[0]
