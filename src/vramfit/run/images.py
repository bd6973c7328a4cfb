"""The options of images, and the tokens and masks that images bring."""

from vramfit.errors import VramfitError
from vramfit.models.media import has_tower
from vramfit.models.pictures import has_modelled_tower, largest_side, picture_of
from vramfit.options.draft import Draft
from vramfit.options.workload import Workload


def image_tokens(job: Workload) -> int:
    """The tokens that images take up in each sequence."""
    tower = job.model.spec and job.model.spec.vision_tower
    return job.run.images * picture_of(tower, job.run.image_size).tokens if tower and job.run.images else 0


def images_need_mask(job: Workload) -> bool:
    spec = job.model.spec
    if not (spec and spec.vision_tower):
        return False
    if spec.vision_tower.kind == "gemma4_unified":  # it builds the mask for text alone too
        return spec.images_look_ahead
    return bool(job.run.images) and (spec.images_look_ahead or spec.vision_tower.kind == "siglip")


def resolve_images(draft: Draft) -> None:
    run, model = draft.run, draft.model
    tower = model.spec and model.spec.vision_tower
    draft.default(images=1 if run.image_size or run.train_vision else 0)
    if not run.images:
        run.image_size = None
        run.train_vision = run.train_vision if tower else None
        return
    if not (tower and has_modelled_tower(model)):
        cause = "has no vision tower" if not has_tower(model) else "has a vision tower that is not modelled"
        raise VramfitError(f"{model.name} {cause}, so images cannot be counted. For text alone, use --images 0.")
    if run.image_size is None and (side := largest_side(tower)):
        run.image_size = f"{side}x{side}"
        draft.notes.append(
            f"Nothing bounds the images, so each is counted at the processor's largest, {side}×{side}. "
            "If yours are smaller, give --image-size."
        )
