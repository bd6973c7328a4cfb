"""The most that a setting which is not modelled can cost, by the key that turns it on.

Each worst case is other options, or tensors that the library's source makes. Where their type depends on the
settings, they are counted in fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from vramfit.documents.keys import Keys
from vramfit.doubt import Extra, Worst
from vramfit.errors import VramfitError
from vramfit.models.lookup import load_model
from vramfit.models.pictures import picture_of
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.module import Module
from vramfit.models.weights.modules import count_parameters
from vramfit.options.objectives import ADAPTIVE_LOSS
from vramfit.options.targets import modules_built
from vramfit.options.workload import RunSizes, Workload
from vramfit.units import ITEM_BYTES

_FP32 = ITEM_BYTES["fp32"]
_TRAINING_STATE = ("gradient", "first moment", "second moment", "update")
# What torch.linalg.svd holds. No factor is larger than the matrix.
_SVD = ("fp32 copy", "copy for cuSOLVER", "workspace", "left factor", "right factor")
# The temporaries of torchao's _f32_to_floatx_unpacked, and of its _do_fake_quantize_affine.
_TO_FLOATS = ("upcast", "scaled", "clamped", "sign", "magnitude", "odd bit", "shifted", "masks", "codes")
_TO_INTEGERS = ("scaled", "rounded before the shift", "dequantized copy", "shifted back")


def _modules(job: Workload) -> list[tuple[Module, int]]:
    """With the number of each. A tower runs only with images."""
    assert job.model.spec
    built = modules_built(job.model.spec, job.run.head, job.run.num_labels, job.behaviours)
    return [(module, count) for module, count in built.counted() if job.run.images or not module.in_tower]


def _live_linears(job: Workload) -> list[tuple[Module, int]]:
    """Those whose saved tensors are alive together: under checkpointing, one layer's.

    Liger's loss and Cut Cross Entropy take the head's weight, and never call its module.
    The adaptive loss does the same, outside evaluation.
    """
    takes_weight = job.run.loss in ("liger", "cce") or (job.run.loss == ADAPTIVE_LOSS and not job.run.eval_batch_size)
    skipped = "head" if takes_weight else None
    linears = [(each, count) for each, count in _modules(job) if each.kind == "linear" and each.group != skipped]
    return [(each, 1 if job.run.checkpointing else count) for each, count in linears]


def _rows(module: Module, sizes: RunSizes) -> int:
    """Of the module's input."""
    run, tower = sizes.job.run, sizes.spec.vision_tower
    if not (tower and module.in_tower):
        return sizes.tokens
    picture, images = picture_of(tower, run.image_size), sizes.tokens // sizes.point.length * (run.images or 0)
    return images * picture.tiles * (picture.rows * picture.columns + 1)  # with a class token


def _copies(of: str, elements: int, names: Sequence[str], *, while_loading: bool = False) -> Extra:
    return Extra(f"{of}: {', '.join(names)}", len(names) * elements * _FP32, while_loading)


def _of_largest_weight(names: Sequence[str], while_loading: bool, sizes: RunSizes) -> Iterator[Extra]:
    """For work that is done on one of the layers' weights at a time, or on a table that has an adapter."""
    run = sizes.job.run
    tables = run.lora_embed or "lm_head" in (run.lora_targets or ())
    weights = [each for each, _ in _modules(sizes.job) if tables or each.group not in ("head", "embedding")]
    yield _copies("the largest weight's", max(prod(each.shape) for each in weights), names, while_loading=while_loading)


def _unquantized_only(job: Workload) -> Workload:
    if job.format:
        raise VramfitError("This worst case does not size a model that was to be quantized.")
    return job


def _graph_pool(sizes: RunSizes) -> Iterator[Extra]:
    """Inductor's partitioner saves no more than eager autograd, whose choice is one of its cuts.

    But CUDA graphs keep their pool between steps, where no other tensor can use it, and a compiled backward returns
    all its gradients at once. Both are at most what the passes make.
    """
    yield Extra("the passes' tensors again, in the CUDA graphs' pool", sizes.passing_bytes)


def _resizing_copies(sizes: RunSizes) -> Iterator[Extra]:
    """resize_token_embeddings takes the covariance of the old rows, to draw the new ones."""
    table = sizes.spec.vocab_size * sizes.spec.model_dim
    yield Extra("the resized table", table * ITEM_BYTES[sizes.job.run.dtype], while_loading=True)
    yield _copies("the old table's", table, ("fp32 copy", "centred copy"), while_loading=True)


def _with_more_words(added: int, job: Workload) -> Workload:
    assert job.model.spec
    spec = replace(job.model.spec, vocab_size=job.model.spec.vocab_size + added)
    return replace(job, model=replace(job.model, spec=spec))


def _fake_quantized(embeddings: bool, sizes: RunSizes, steps: Sequence[str] = _TO_FLOATS) -> Iterator[Extra]:
    """torchao's FakeQuantizedLinear, on its weight and its input.

    _do_fake_quantize_affine saves the most for backward, and _f32_to_floatx_unpacked has the most temporaries.
    """
    linears = _live_linears(sizes.job)
    each = [(prod(module.shape), count) for module, count in linears]
    each += [(_rows(module, sizes) * module.shape[1], count) for module, count in linears]
    each += [(sizes.spec.vocab_size * sizes.spec.model_dim, 1)] * embeddings
    yield _copies("weights and inputs", sum(map(prod, each)), ("rounded", "clamped", "fake-quantized"))
    yield _copies("the largest of them on its way to 4 bits", max(size for size, _ in each), steps)


def _converting(sizes: RunSizes) -> Iterator[Extra]:
    """torchao's quantize_ takes one weight at a time through _quantize_affine. No pass is running, as in loading."""
    largest = max(prod(each.shape) for each, _ in _modules(sizes.job))
    yield _copies("the largest weight's", largest, ("fp32 copy", "scaled", "rounded"), while_loading=True)
    yield Extra("its codes", largest, while_loading=True)
    state = ("weights", "first moment", "second moment")
    yield _copies("the trainer's", sizes.trainable_parameters, state, while_loading=True)


def _fp8_copies(sizes: RunSizes) -> Iterator[Extra]:
    """Transformer Engine keeps each weight in fp8, and torchao casts to it by way of fp32."""
    weights = sum(count * prod(each.shape) for each, count in _modules(sizes.job) if each.kind == "linear")
    live = [(each.shape, _rows(each, sizes), count) for each, count in _live_linears(sizes.job)]
    yield Extra("fp8 weights and their transposes", 2 * weights)
    yield Extra("fp8 inputs and their transposes", 2 * sum(count * rows * shape[1] for shape, rows, count in live))
    largest = max(max(prod(shape), rows * max(shape)) for shape, rows, _ in live)
    yield _copies("the largest tensor on its way to fp8", largest, ("magnitude", "upcast", "scaled", "clamped"))


def _logits(names: Sequence[str], sizes: RunSizes) -> Iterator[Extra]:
    yield _copies("the logits", sizes.tokens * sizes.spec.vocab_size, names)


def _anchoring(sizes: RunSizes) -> Iterator[Extra]:
    """LLaMA-Factory's asft_loss_func."""
    yield Extra("a reference model", sizes.parameters * ITEM_BYTES[sizes.job.run.dtype])
    names = ("shifted", "the reference's", "those shifted", "log-softmax", "softmax", "KL terms", "their gradient")
    yield from _logits(names, sizes)


def _router_loss(sizes: RunSizes) -> Iterator[Extra]:
    """load_balancing_loss_func."""
    scores = sizes.tokens * sizes.spec.num_layers * (sizes.spec.num_experts or 0)
    yield _copies("every router's logits", scores, ("kept", "joined", "softmax", "masked", "gradient"))
    yield Extra(
        "the choices of experts, one-hot", scores * sizes.spec.experts_per_token * (ITEM_BYTES["int64"] + 2 * _FP32)
    )


def _unfrozen(sizes: RunSizes) -> Iterator[Extra]:
    """Every weight that can take a gradient, which a quantized one cannot."""
    job = sizes.job
    able = [(each, n) for each, n in _modules(job) if not job.format or each.kind != "linear" or each.group == "head"]
    yield _copies("the unquantized weights'", sum(each.parameters * n for each, n in able), _TRAINING_STATE)
    yield Extra("the passes' tensors again, for those gradients", sizes.passing_bytes)


def _biases(sizes: RunSizes) -> Iterator[Extra]:
    """As if every module had one."""
    outputs = sum(count * prod(each.shape[:-1] or each.shape) for each, count in _modules(sizes.job))
    yield _copies("the biases'", outputs, ("copy", *_TRAINING_STATE))


def _projectors(rank: int, sizes: RunSizes) -> Iterator[Extra]:
    """GaLoreProjector. The moments that it projects are no larger than Adam's."""
    sides = [(min(each.shape), count) for each, count in _modules(sizes.job) if each.kind == "linear"]
    yield Extra("the projectors", _FP32 * sum(count * side * min(rank, side) for side, count in sides))
    yield from _of_largest_weight(_SVD, False, sizes)


def _rotations(block: int, sizes: RunSizes) -> Iterator[Extra]:
    """peft's OFTRotationModule, which has fewer parameters than LoRA at the rank of its block."""
    live = [(each, count * each.shape[1]) for each, count in _live_linears(sizes.job) if each.group != "head"]
    series = ("skew", "square", "cube", "fourth power", "sum")
    yield _copies("the rotations' series", block * sum(inputs for _, inputs in live), series)
    yield _copies("the layers' inputs", sum(_rows(each, sizes) * inputs for each, inputs in live), ("rotated",))


def _loftq(sizes: RunSizes) -> Iterator[Extra]:
    """NFQuantizer.quantize_block takes each weight's distance to all 16 codes, and then the absolute value."""
    (one,) = _of_largest_weight(("distances to the codes",), True, sizes)
    yield one._replace(bytes=2 * 16 * one.bytes)
    yield from _of_largest_weight((*_SVD, "residual", "dequantized copy"), True, sizes)


def _second_adapter(sizes: RunSizes) -> Iterator[Extra]:
    """subtract_mutated_init joins the trained adapter to the initial one."""
    yield _copies("the adapters", sizes.trainable_parameters, ("initial", "trained half", "initial half"))


def _sampling_cache(new_tokens: int | None, takes_loss: bool, sizes: RunSizes) -> Iterator[Extra]:
    spec, rows = sizes.spec, sizes.job.run.eval_batch_size or 1
    length = max(spec.max_length, sizes.point.length) if new_tokens is None else sizes.point.length + new_tokens
    one_head = 2 * rows * length * spec.head_size
    yield Extra("generate's keys and values", one_head * spec.num_kv_heads * spec.num_layers * _FP32)
    yield _copies("one layer's of those", one_head * spec.num_query_heads, ("extended", "repeated for each head"))
    if takes_loss:
        yield _copies("the prompts' logits", rows * length * spec.vocab_size, ("whole", "shifted", "log-softmax"))


def _other_weights(parameters: int, sizes: RunSizes) -> Iterator[Extra]:
    yield Extra("the other reward models' weights", parameters * _FP32)


def quantization_aware(*, embeddings: bool, to_integers: bool = False) -> Worst:
    tensors = partial(_fake_quantized, embeddings, steps=_TO_INTEGERS if to_integers else _TO_FLOATS)
    return Worst("quantization-aware training is not followed", tensors=tensors)


def resized(added: int) -> Worst:
    return replace(RESIZED, change=partial(_with_more_words, added))


def whole_context(spec: ModelSpec | None) -> Worst | None:
    """For a length that nothing limits."""
    return Worst("samples may fill the model's context", {"sequence_len": spec.max_length}) if spec else None


def generating(new_tokens: int | None, rows: int = 1, *, takes_loss: bool = False) -> Worst:
    """Prompts as long as a sample go through the model as in an evaluation of `rows`, or of the run's own batch.

    Without `new_tokens`, the context is filled.
    """
    cache = partial(_sampling_cache, new_tokens, takes_loss)
    return Worst("generate is not followed", {"eval_batch_size": rows}, tensors=cache)


def reward_models(names: Sequence[str]) -> Worst | None:
    """They score one after another, so the largest stands for the work of all."""
    try:
        specs = {name: load_model(name).spec for name in names}
    except VramfitError:
        return None
    counts = {name: count_parameters(spec) for name, spec in specs.items() if spec}
    if len(counts) < len(specs):
        return None
    largest = max(counts, key=counts.__getitem__)
    others = partial(_other_weights, sum(counts[name] for name in names) - counts[largest])
    return Worst("only one reward model is followed", {"reward_model": largest}, tensors=others)


def orthogonal(keys: Keys) -> Worst | None:
    """With oft_rank, the blocks grow with the layers."""
    block = keys.integer("oft_block_size") or 32
    options = {"lora_r": block, "lora_targets": ("all-linear",)}
    worst = Worst("OFT is not followed", options, tensors=partial(_rotations, block))
    return None if keys.is_on("oft_rank") or keys.text("oft_target", "all") != "all" else worst


COMPILED = Worst("torch.compile is not followed", tensors=_graph_pool)
RESIZED = Worst("the vocabulary may be resized", tensors=_resizing_copies)
OWN_SOFTMAX = Worst(
    "this loss is not followed", {"loss": "full"}, tensors=partial(_logits, ("shifted", "masked", "their gradient"))
)
FAKE_QUANTIZED = Worst("torchao's quantize_ is not followed", tensors=partial(_fake_quantized, True))
CONVERTED = Worst("quantizing the trained model is not followed", tensors=_converting)
ROUTER_LOSS = Worst("the routers' loss is not followed", tensors=_router_loss)
DECOMPOSED = Worst(
    "decomposing the weights is not followed",
    tensors=partial(_of_largest_weight, (*_SVD, "product", "residual"), True),
)
# It keeps one moment where Adam keeps two, and orthogonalizes each update by Newton-Schulz.
MUON = Worst(
    "Muon is not followed",
    tensors=partial(
        _of_largest_weight, ("update", "iterate", "Gram matrix", "its square", "their sum", "product"), False
    ),
)
_FROM_SCRATCH = Worst("a model built anew may be in fp32", {"dtype": "fp32"}, _unquantized_only)
_FP8 = Worst("fp8 training is not followed", tensors=_fp8_copies)
_MERGING = partial(
    _of_largest_weight, ("dequantized copy", "adapter as one matrix", "scaled one", "merged copy"), False
)

_COMPILING = ("torch_compile", "torch_compile_backend", "torch_compile_mode", "torchdynamo")
_SOFTMAXES = (
    "use_dft",
    "use_eaft",
    "use_dft_loss",
    "use_eaft_loss",
    "rpo_alpha",
    "dpo_use_weighting",
    "use_weighting",
    "dpo_loss_type",
)
WORST_CASES = {
    **dict.fromkeys((*_COMPILING, "dynamo_config.dynamo_backend", "tiled_mlp_use_original_mlp"), COMPILED),
    **dict.fromkeys(_SOFTMAXES, OWN_SOFTMAX),
    **dict.fromkeys(("special_tokens", "shrink_embeddings"), RESIZED),
    **dict.fromkeys(("reinit_weights", "train_from_scratch"), _FROM_SCRATCH),
    **dict.fromkeys(("fp8", "fp8_enable_fsdp_float8_all_gather"), _FP8),
    **dict.fromkeys(("bias", "lora_bias"), Worst("trained biases are not followed", tensors=_biases)),
    **dict.fromkeys(("unfrozen_parameters", "lisa_n_layers"), Worst("any weight may be trained", tensors=_unfrozen)),
    "resize_token_embeddings_to_32x": resized(31),
    "moe_aux_loss_coef": ROUTER_LOSS,
    "use_muon": MUON,
    "pissa_init": DECOMPOSED,
    "pissa_convert": Worst("converting the adapter is not followed", tensors=_second_adapter),
    "peft.loftq_config": Worst("LoftQ is not followed", tensors=_loftq),
    "relora": Worst("ReLoRA's merges are not followed", tensors=_MERGING),
    "generate_during_eval": generating(0),  # up to max_length
}


def _of_qat(keys: Keys) -> Worst:
    return quantization_aware(embeddings=keys.is_on("qat.quantize_embedding"))


def _of_config(key: str, keys: Keys) -> Worst | None:
    only_routers = set(keys.section(key).values) <= {"output_router_logits", "router_aux_loss_coef"}
    return ROUTER_LOSS if only_routers else None


def _of_projection(key: str, keys: Keys) -> Worst:
    return Worst("the gradients' projection is not followed", tensors=partial(_projectors, keys.integer(key) or 16))


def _of_evaluation(keys: Keys) -> Worst:
    return generating(keys.integer("eval_max_new_tokens") or 128, takes_loss=True)


def _of_metrics(keys: Keys) -> Worst | None:
    """comet, which is among the defaults, loads a model of its own."""
    return None if "comet" in (keys.names("eval_causal_lm_metrics") or ["comet"]) else _of_evaluation(keys)


def _of_asft(keys: Keys) -> Worst | None:
    return None if keys.is_on("ref_model") else Worst("ASFT is not followed", {"loss": "full"}, tensors=_anchoring)


# The worst cases that depend on what the file says.
_BY_VALUE: dict[str, Callable[[Keys], Worst | None]] = {
    "qat": _of_qat,
    "tokens": lambda keys: resized(len(keys.names("tokens"))),
    "model_config": partial(_of_config, "model_config"),
    "overrides_of_model_config": partial(_of_config, "overrides_of_model_config"),
    "use_galore": partial(_of_projection, "galore_rank"),
    "use_apollo": partial(_of_projection, "apollo_rank"),
    "use_asft_loss": _of_asft,
    "eval_table_size": _of_evaluation,
    "do_causal_lm_eval": _of_metrics,
    "generate_samples": lambda keys: generating(keys.integer("generation_max_new_tokens") or 50),
}


def worst_of(key: str, keys: Keys) -> Worst | None:
    try:
        return _BY_VALUE[key](keys) if key in _BY_VALUE else None
    except VramfitError:  # a value that cannot be read bounds nothing
        return None
