"""What a trainer does to a run, whether a file or flags describe that run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vramfit.data.lengths import Preparation
from vramfit.models.model import Model
from vramfit.models.spec import ModelSpec
from vramfit.options.declared import Options
from vramfit.options.draft import Draft
from vramfit.options.workload import Workload
from vramfit.releases.behaviours import Behaviours
from vramfit.releases.versions import Versions


class Parameter(NamedTuple):
    """A floating-point parameter, as both engines can describe it."""

    module: str  # the last part of its module's name, such as q_proj
    role: Literal["norm", "embedding", "head", "adapter", "magnitude", "other"]  # magnitude is DoRA's
    trained: bool


class Cast(NamedTuple):
    """One pass over the model that converts some parameters."""

    selects: Callable[[Parameter], bool]
    dtype: str


class Reference(NamedTuple):
    """How a reference model's loading differs from that of the trained model."""

    frozen_dtype: str | None = None  # it is loaded frozen, in this type
    casts: tuple[Cast, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FsdpRules:
    shards_by_itself: bool = False  # it calls fully_shard, where others leave FSDP2 to accelerate
    upcasts_shards: bool = True  # under FSDP2, to fp32
    places_model: bool = False  # on the card, before it is sharded
    wraps_reference_by_layer: bool = False  # under FSDP2 too
    stages_quantized: Callable[[Versions], bool] = lambda versions: False  # it can quantize in host RAM
    loads_efficiently: Callable[[Behaviours], bool] = lambda behaviours: True  # unless a launcher says otherwise


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """The defaults describe transformers' Trainer."""

    name: str  # of its folder
    title: str
    script: str = ""  # the --emit that writes its Python script, where it has no file of its own

    # What it offers.
    objectives: tuple[str, ...]
    own_options: tuple[str, ...] = ()  # options that are refused under a trainer that does not list them
    optimizations: tuple[str, ...] = ()  # the keys of OPTIMIZATIONS that it has
    takes_target_parameters: bool = True  # LoraConfig's, through which peft adapts stacked experts
    memory_efficient_loss: Callable[[Behaviours], str] = lambda behaviours: "liger"  # the --loss that a fix offers
    rewrites_libraries: bool = False  # it edits their source as they load, so only the releases that it pins work

    one_process: Callable[[Behaviours], tuple[str, ...]] = lambda behaviours: ()  # its strategies without a launcher

    # How it resolves options.
    # Runs before the general defaults, once the method, task, strategy, precision and releases are known.
    set_defaults: Callable[[Draft], None] = lambda draft: None
    # Runs last. It corrects what the trainer would quietly change, and raises VramfitError for what it would refuse.
    finish: Callable[[Draft], None] = lambda draft: None

    # How it loads and prepares the model.
    checkpoint_for: Callable[[Model, Options[None]], Model] = lambda model, run: model  # it may swap the one named
    loads_with_device_map: bool = False  # even without quantization, so transformers warms the allocator up
    own_device_map: str = ""  # its loader's default. It keeps Trainer from DataParallel, and a process to its card.
    reward_head: Literal["score", "lm"] = "score"  # lm: a value head is added, and the logits are still made
    casts_before_adapters: Callable[[Workload], Iterable[Cast]] = lambda job: ()
    casts_after_adapters: Callable[[Workload], Iterable[Cast]] = lambda job: ()  # in full training too
    undoes_kbit_upcast: bool = False  # for --kbit-prep norms, peft upcasts everything and all but the norms go back
    reference: Callable[[Workload], Reference] = lambda job: Reference()
    shares_vllm_weights: bool = False
    vllm_batch_tokens: int = 4096  # its max_num_batched_tokens, here as TRL sets it
    fsdp: FsdpRules = FsdpRules()

    # How it makes batches.
    preparation: Callable[[Workload], Preparation] = lambda job: Preparation()  # of a data set's rows
    pads_to_multiple: Callable[[Workload], int] = lambda job: 1
    masks_packed_rows: bool = False  # its collator makes a square mask for them

    # How it runs a step.
    # Neither Trainer nor accelerate: no collator, no clipping, one group of parameters, and outputs as they come.
    bare_loop: bool = False
    replaces_layers: Callable[[Workload], bool] = lambda job: False  # hand-written ones run in place of transformers'
    upcasts_residual: Callable[[Workload], bool] = lambda job: False  # the hidden states between layers are fp32
    infers_sinks_eagerly: bool = False  # its fused attention for gpt-oss runs only in training
    checkpoints_force_gradients: bool = False  # a trained layer's input needs one, even in a vision tower
    mlp_tile_tokens: Callable[[ModelSpec], int] = lambda spec: 2**15  # in one slice of a tiled MLP
    turns_cache_off: Callable[[Behaviours], bool] = lambda behaviours: behaviours.trainer_disables_cache
    uses_trl_loss: bool = False  # SFTTrainer's, which also measures accuracy and entropy
    selects_labelled_states: bool = False  # by logits_to_keep, which copies them for a loss that makes no logits
    scores_unshifted_logits: bool = False  # its preference losses shift the labels instead, and keep no logits
    has_own_grpo: bool = False  # ms-swift's: it pads on the right, scales logits in place and sends weights together
    softmaxes_all_logits: bool = False  # its preference losses take one fp32 softmax of them, unlike TRL's
