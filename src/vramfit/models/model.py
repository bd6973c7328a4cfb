"""What a MODEL argument resolves to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vramfit.doubt import Doubt
from vramfit.models.spec import ModelSpec


@dataclass(frozen=True)
class Model:
    name: str
    spec: ModelSpec | None  # None where only the tracer can build the architecture
    config: Mapping[str, Any] | None = field(default=None, compare=False)  # the config.json, if one was read
    origin: str | None = None  # the folder or Hub id of that config, which is where remote code lives
    revision: str | None = None  # on the Hub, where it is not the main branch
    unmodelled: str | None = None  # why there is no spec
    saved_as: str | None = None  # what the checkpoint is, where no head that vramfit builds is its own
    defaults: Mapping[str, object] = field(default_factory=dict, compare=False)  # run options that it carries
    warnings: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    dataset_bytes: int | None = None  # a data set that the file mentions; it sits in host memory
    offline: bool = field(default=False, compare=False)  # the Hub is not asked about a trainer's swap of it
    stands_for: "Model | None" = field(default=None, compare=False)  # what the user named, where a trainer swapped it

    @property
    def family(self) -> str:
        """transformers' model_type."""
        return self.spec.model_type if self.spec else str((self.config or {}).get("model_type"))


def is_saved_quantized(model: Model) -> bool:
    """In any format, whether or not it is trained in that."""
    if spec := model.spec:
        return spec.prequantized or spec.checkpoint_dtype == "mxfp4"
    return bool((model.config or {}).get("quantization_config"))


def checkpoint_of(model: Model) -> str:
    """The folder or Hub id that from_pretrained takes, as far as that is known."""
    if model.origin:
        return model.origin
    return model.spec.hub_id if model.spec and model.spec.hub_id and model.name == model.spec.name else model.name
