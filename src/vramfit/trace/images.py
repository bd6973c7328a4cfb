"""The tensors that a processor adds to a batch for its images."""

from typing import Any

import torch

from vramfit.models.pictures import picture_of
from vramfit.run.images import image_tokens
from vramfit.run.job import Job
from vramfit.trace.fake.device import Device
from vramfit.trace.fake.storage import is_known


def image_inputs(job: Job, ids: torch.Tensor, config: Any) -> dict[str, torch.Tensor]:
    """`ids` get the images' tokens in place, from their second position on."""
    run, tower = job.run, job.model.spec and job.model.spec.vision_tower
    assert tower and run.images
    picture, rows, length = picture_of(tower, run.image_size), len(ids), ids.shape[1]
    count, kinds = rows * run.images, torch.zeros_like(ids)
    gap = 1 if image_tokens(job) + run.images < length else 0  # between two images
    for start in range(0, run.images * (picture.tokens + gap), picture.tokens + gap):
        kinds[:, start + gap : start + gap + picture.tokens] = 1
    ids[kinds.bool()] = config.image_token_id
    sides = picture.rows * tower.patch_size, picture.columns * tower.patch_size
    if tower.kind.startswith("qwen"):
        grid = torch.tensor([[1, picture.rows, picture.columns]] * count)
        pixels = torch.empty(count * picture.patches, tower.patch_dim)
        return {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": kinds}
    if tower.most_tokens:
        places = torch.cartesian_prod(torch.arange(picture.columns), torch.arange(picture.rows)).repeat(count, 1, 1)
        pixels = torch.empty(count, picture.patches, tower.patch_dim)
        return {"pixel_values": pixels, "image_position_ids": places, "mm_token_type_ids": kinds}
    if tower.kind == "smolvlm":
        return {"pixel_values": torch.empty(rows, run.images * picture.tiles, tower.num_channels, *sides)}
    pixels = torch.empty(count, tower.num_channels, *sides)
    return {"pixel_values": pixels} | (
        {"image_sizes": torch.tensor([sides] * count)} if tower.kind == "pixtral" else {"token_type_ids": kinds}
    )


def take_images_for_real(device: Device) -> None:
    """SmolVLM drops the tiles that are all zeros, as padding. A trace has no pixels, and keeps every tile."""

    def differs(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if args[0].dim() != 1 or is_known(args[0]):
            return device.compute(op, args, kwargs)
        return device.adopt(torch.ones(args[0].shape, dtype=torch.bool), "ne")

    device.kernels["ne"] = differs
