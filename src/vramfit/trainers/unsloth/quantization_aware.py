"""The worst case of each qat_scheme, after _prepare_model_for_qat."""

from dataclasses import replace

from vramfit.documents.keys import Keys
from vramfit.doubt import Worst
from vramfit.options.workload import Workload
from vramfit.trainers.common.worst_cases import quantization_aware

_WEIGHTS_ONLY = ("int4", "int8")
_LINEARS_ONLY = (*_WEIGHTS_ONLY, "fp8-int4", "fp8-fp8", "nvfp4", "mxfp8")
_FOR_PHONES = ("int8-int4", "phone-deployment")


def _untied(job: Workload) -> Workload:
    assert job.model.spec
    return replace(job, model=replace(job.model, spec=replace(job.model.spec, tied_embeddings=False)))


def worst_of_scheme(keys: Keys) -> Worst:
    """Fused LoRA gives way to peft's where inputs are fake-quantized, and a fake-quantized table leaves the head."""
    scheme = keys.values["qat_scheme"]
    embeddings = scheme not in _LINEARS_ONLY
    return replace(
        quantization_aware(embeddings=embeddings, to_integers=scheme in _FOR_PHONES),
        options={} if scheme in _WEIGHTS_ONLY else {"lora_kernels": False},
        change=_untied if embeddings else None,
    )
