"""The options that belong to DeepSpeed's ZeRO."""

from vramfit.errors import VramfitError
from vramfit.models.model import is_saved_quantized
from vramfit.options.declared import flag
from vramfit.options.draft import Draft

# DeepSpeed's defaults.
ZERO_SIZES = {
    "zero_bucket_size": 500_000_000,
    "zero_sub_group_size": 1_000_000_000,
    "zero_persistence_threshold": 100_000,
    "zero_prefetch_size": 50_000_000,
    "zero_max_live": 1_000_000_000,
    "zero_reuse_distance": 1_000_000_000,
}


def resolve_zero(draft: Draft) -> None:
    run = draft.run
    if not run["strategy"].startswith("zero"):
        if given := [name for name in run if name.startswith("zero_") and run[name] is not None]:
            raise VramfitError(f"{flag(given[0])} applies to --strategy zero0 to zero3. Drop it.")
        return
    draft.default(**ZERO_SIZES, zero_overlap=run["strategy"] == "zero3")
    if run["strategy"] == "zero3":
        draft.default(efficient_loading=True, saving="full")
        # get_init_context leaves out zero.Init wherever there is a quantizer, even one that only dequantizes.
        if run["method"] == "qlora" or is_saved_quantized(draft.model):
            run["efficient_loading"] = False
