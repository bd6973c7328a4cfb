"""What a trainer does to a run, whether a file or flags describe that run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vramfit.data.lengths import Preparation
from vramfit.doubt import Doubt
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


@dataclass(frozen=True, kw_only=True)
class FsdpHabits:
    shards_by_itself: bool = False  # it calls fully_shard, where others leave FSDP2 to accelerate
    widens_shards: bool = True  # under FSDP2, to fp32
    places_model: bool = False  # on the card, before it is sharded
    wraps_reference_by_layer: bool = False  # under FSDP2 too
    stages_quantized: Callable[[Versions], bool] = lambda versions: False  # it can quantize in host RAM
    loads_efficiently: Callable[[Behaviours], bool] = lambda behaviours: True  # unless a launcher says otherwise


@dataclass(frozen=True, kw_only=True)
class Trainer:
    name: str  # of its folder
    title: str
    objectives: tuple[str, ...]
    script: str = ""  # the --emit that writes its Python script, where it has no file of its own
    own_options: tuple[str, ...] = ()  # those that no other trainer takes
    savers: tuple[str, ...] = ()  # those of `run/savers.py` that it has
    adapts_bare_weights: bool = True  # it can give peft target_parameters, as stacked experts need
    # The model as it loads it, which may be another checkpoint than the one named. It takes the options so far.
    checkpoint_for: Callable[[Model, Options[None]], Model] = lambda model, run: model
    own_layers: Callable[[Workload], bool] = lambda job: False  # it replaces transformers' with hand-written ones
    widens_residual: Callable[[Workload], bool] = lambda job: False  # the hidden states between layers are fp32
    fuses_dropout: bool = True  # its LoRA kernels take adapters with dropout
    checkpoints_force_gradients: bool = False  # a trained layer's input needs one, even in a vision tower
    shares_vllm_weights: bool = False
    mlp_tile: Callable[[ModelSpec], int] = lambda spec: 2**15  # tokens in a slice of --tiled-mlp
    # Neither Trainer nor accelerate: no collator, no clipping, one group of parameters, and outputs as they come.
    bare_loop: bool = False
    # Runs before the general defaults, once the method, task, strategy and releases are known.
    set_defaults: Callable[[Draft], None] = lambda draft: None
    # Runs last. It corrects what the trainer would quietly change, and raises VramfitError for what it would refuse.
    finish: Callable[[Draft], None] = lambda draft: None
    casts_before_adapters: Callable[[Workload], Iterable[Cast]] = lambda job: ()
    casts_after_adapters: Callable[[Workload], Iterable[Cast]] = lambda job: ()  # in full training too
    preparation: Callable[[Workload], Preparation] = lambda job: Preparation()  # of a data set's rows
    pads_to_multiple: Callable[[Workload], int] = lambda job: 1
    loads_with_device_map: bool = False  # even without quantization, so transformers warms the allocator up
    # The type of a DPO reference that the trainer freezes; None where it is loaded like the trained model.
    frozen_reference_dtype: Callable[[Workload], str | None] = lambda job: None
    casts_reference: bool = False  # its casts before adapters reach a reference model too
    narrows_after_widening: bool = False  # --kbit-prep norms is peft's whole upcast, most of it then taken back
    turns_cache_off: Callable[[Behaviours], bool] = lambda behaviours: behaviours.trainer_disables_cache
    skips_liger_logits: Callable[[Behaviours], bool] = lambda behaviours: behaviours.trainer_skips_liger_logits
    uses_trl_loss: bool = False  # SFTTrainer's, which also measures accuracy and entropy
    scores_whole_logits: bool = False  # its own DPO takes a softmax of all of them, in fp32
    masks_packed_rows: bool = False  # its collator makes a square mask for them
    fsdp: FsdpHabits = FsdpHabits()
    # The loss that spares the logits, which a fix offers.
    lean_loss: Callable[[Behaviours], str] = lambda behaviours: "liger"
    doubts: Callable[[Workload], Iterable[Doubt]] = lambda job: ()
