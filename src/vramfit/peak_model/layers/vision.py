"""From pixels to tokens: a vision tower, its projector, and the place of their output among the words."""

from collections.abc import Callable
from functools import partial

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Dim, Shape
from vramfit.models.pictures import picture_of
from vramfit.models.spec import ModelSpec
from vramfit.models.weights.towers import tower_spec
from vramfit.options.declared import FLASH
from vramfit.peak_model.core import ops, selection
from vramfit.peak_model.core.autograd import require_gradient
from vramfit.peak_model.core.dims import product
from vramfit.peak_model.core.kernels import Kernels
from vramfit.peak_model.core.tape import Tensor
from vramfit.peak_model.layers.attention.rotary import rotary_tables
from vramfit.peak_model.layers.classic_blocks import BLOCKS
from vramfit.peak_model.layers.network import Group, Network, checkpointed
from vramfit.peak_model.layers.norms import normalize, normalize_unscaled
from vramfit.peak_model.layers.parameters import parameter_of
from vramfit.peak_model.layers.positions import Mask, Positions
from vramfit.peak_model.layers.projections import embed, project

_TOKENS, _PATCHES = "image tokens", "patch embedding"
_BACKWARD = "end_of_batch_autograd"  # the window of all that lies below the layers of text
_CORNERS = 4  # of the table's cells that each patch's position is interpolated between


class _Pass:
    """One run of the tower over a batch's images."""

    def __init__(self, network: Network, rows: int | Dim) -> None:
        assert network.spec.vision_tower and network.tape.run.images
        self.network, self.tape, self.tower = network, network.tape, network.spec.vision_tower
        self.spec, self.outer = tower_spec(self.tower), network.vision[0]
        self.picture = picture_of(self.tower, self.tape.run.image_size)
        self.tiles = product(rows, network.tape.run.images * self.picture.tiles)
        self.kept: list[Tensor] = []  # for the model's output
        self.taps: list[Tensor] = []

    def shape(self, width: int, *, merged: bool = False) -> Shape:
        """Qwen and Pixtral join the patches of all images into one row."""
        count = self.picture.tokens_per_tile if merged else self.picture.patches
        joined = self.tower.kind.startswith("qwen") or self.tower.kind == "pixtral"
        return (1, product(self.tiles, count), width) if joined else (self.tiles, count, width)

    def norm(self, role: str, x: Tensor, kind: str | None = None) -> Tensor:
        return normalize(self.spec, self.outer[role], x, kind)

    def patches(self, pixels: Tensor) -> Tensor:
        weights = self.outer["patch_embed"]
        weight = weights.weight
        rows = ops.cast(pixels, weight.dtype) if weight else pixels
        hidden = project(weights, rows, _PATCHES)
        return self.as_input(hidden) if self.tower.kind in ("siglip", "pixtral", "qwen2", "qwen2_5") else hidden

    def as_input(self, x: Tensor) -> Tensor:
        """Checkpointing makes the output of each part's input embedding need a gradient."""
        run, behaviours = self.tape.run, self.tape.behaviours
        hooked = run.checkpointing and behaviours.checkpointing_makes_inputs_require_grad
        return require_gradient(x) if hooked else x

    def layers(self, inputs: Tensor, mask: Tensor | None = None, *, keep_all: bool = False) -> Tensor:
        tape, hidden = self.tape, inputs
        rotary = rotary_tables(self.spec, inputs, inputs.shape[1]) if self.spec.positions == "rotary" else None
        for layer in self.network.vision[1:]:
            tape.begin("forward", layer.layers, backward=_BACKWARD)
            segments = self._segments(layer)
            positions = Positions(Mask(mask, False, False, segments=segments), None, rotary=rotary)
            self.kept += [hidden] * keep_all
            is_trained = any(weights.trainable() for weights in layer.modules.values())
            if is_trained and tape.run.checkpointing and tape.trainer.checkpoints_force_gradients:
                require_gradient(hidden)
            hidden = checkpointed(layer, partial(_layer, self.spec, layer, positions), hidden)
            if layer.layers[0] in self.tower.taps:
                self.taps.append(_merge(self, hidden, f"{self.tower.taps.index(layer.layers[0])}."))
        tape.begin("forward", backward=_BACKWARD)
        return hidden

    def _segments(self, layer: Group) -> tuple[Dim, int] | None:
        """How many pieces of the one row attend apart, and the patches of each."""
        if not (
            self.tower.kind.startswith("qwen") or (self.tower.kind == "pixtral" and self.tape.run.attention in FLASH)
        ):
            return None
        patches = self.picture.patches
        if self.tower.window and layer.layers[0] not in self.tower.full_layers:
            size = min(patches, (self.tower.window // self.tower.patch_size) ** 2)
            return product(self.tiles, -(-patches // size)), size
        return self.tiles, patches


def _layer(spec: ModelSpec, layer: Group, positions: Positions, x: Tensor) -> Tensor:
    x.tape.region = (_BACKWARD, layer.layers)
    with x.tape.changed(kernels=Kernels(), prefix="vision "):
        return BLOCKS[spec.block](spec, layer, positions, x, None)


def _siglip_layers(run: _Pass, pixels: Tensor) -> Tensor:
    hidden = run.patches(pixels)
    rows = hidden.shape[0] if run.tower.kind == "smolvlm" else 1
    places = run.tape.new("patch positions", (rows, run.picture.patches), "int64")
    hidden = ops.add(_PATCHES, hidden, embed(run.outer["position_embed"], places))
    hidden = run.norm("final_norm", run.layers(run.as_input(hidden) if run.tower.kind == "smolvlm" else hidden))
    run.kept.append(hidden)
    return hidden


def _siglip(run: _Pass, pixels: Tensor) -> Tensor:
    """Gemma3MultiModalProjector pools the patches."""
    grid = ops.clone(_siglip_layers(run, pixels))
    pooled = run.tape.apply(
        _TOKENS, run.shape(run.tower.model_dim, merged=True), grid.dtype, [grid], selection.zeros_for, [grid]
    )
    weight = ops.transposed(parameter_of(run.outer["out"]))
    return ops.cast(ops.linear(_TOKENS, run.norm("norm", pooled, "rms_gemma"), weight), grid.dtype)


def _regrouped(run: _Pass) -> Shape:
    return run.shape(run.tower.model_dim * run.tower.merge**2, merged=True)


def _smolvlm(run: _Pass, pixels: Tensor) -> Tensor:
    weight = run.outer["patch_embed"].weight
    hidden = _siglip_layers(run, ops.clone(ops.cast(pixels, weight.dtype if weight else pixels.dtype)))
    return project(run.outer["out"], selection.copied(_TOKENS, ops.clone(hidden), _regrouped(run)), _TOKENS)


def _pixtral(run: _Pass, pixels: Tensor) -> Tensor:
    """One mask keeps the images apart. The model asks for every layer's output, and takes the last."""
    patches = run.patches(pixels)
    hidden = run.norm("embed_norm", ops.clone(patches))
    square = (1, 1, hidden.shape[1], hidden.shape[1])
    mask = None if run.tape.run.attention in FLASH else run.tape.new("vision mask", square, hidden.dtype)
    hidden = run.layers(hidden, mask, keep_all=True)
    run.kept.append(hidden)
    del patches, mask
    hidden = run.norm("norm", hidden)
    hidden = project(run.outer["merge"], ops.clone(selection.copied(_TOKENS, hidden, _regrouped(run))))
    return project(run.outer["out"], ops.saving_input(_TOKENS, project(run.outer["inner"], hidden)), _TOKENS)


def _merge(run: _Pass, x: Tensor, tap: str = "") -> Tensor:
    """Qwen's PatchMerger."""
    hidden = ops.view(run.norm(f"{tap}norm", x), _regrouped(run))
    return project(
        run.outer[f"{tap}out"], ops.saving_input(_TOKENS, project(run.outer[f"{tap}inner"], hidden)), _TOKENS
    )


def _qwen(run: _Pass, pixels: Tensor) -> Tensor:
    weight = run.outer["patch_embed"].weight
    pixels = ops.cast(pixels, weight.dtype) if weight else pixels  # get_image_features keeps this copy throughout
    tape, hidden, places = run.tape, run.patches(pixels), None
    if run.tower.position_rows:
        corners = tape.new("patch positions", (hidden.shape[1], _CORNERS), "int64")
        shares = tape.new("shares of patch positions", (*corners.shape, 1), "fp32")
        places = ops.multiply("position embedding", embed(run.outer["position_embed"], corners), shares)
        places = selection.copied("position embedding", places, hidden.shape)
        hidden = ops.add(_PATCHES, hidden, ops.cast(places, hidden.dtype))
    if run.tower.window:
        hidden = selection.copied("patches by window", hidden, hidden.shape)
    hidden = run.layers(hidden)
    run.kept.append(hidden)
    with keep_alive(places):
        tokens = _merge(run, hidden)
        return selection.copied(_TOKENS, tokens, tokens.shape) if run.tower.window else tokens


def _by_one_hot(places: Tensor, table: Tensor) -> Tensor:
    """Both axes' embeddings, side by side, from a product with one-hot rows as long as the table."""
    tape, (axes, rows, width) = places.tape, table.shape
    one_hot = tape.new("one-hot patch positions", (*places.shape, axes, rows), "int64")
    one_hot = tape.new(one_hot.label, one_hot.shape, table.dtype)
    shape, saved = (*places.shape, product(axes, width)), [one_hot] if table.node else []
    return tape.apply("position embedding", shape, table.dtype, [table], selection.zeros_for, saved)


def _gemma4(run: _Pass, pixels: Tensor) -> Tensor:
    """Every image is padded to the same number of patches."""
    tape, table = run.tape, parameter_of(run.outer["position_embed"])
    hidden = run.patches(ops.scale("centred pixels", pixels))
    places = tape.new("patch positions", hidden.shape[:2], "int64")
    if tape.history.tower_positions_are_one_hot:
        axes = ops.split(_by_one_hot(places, table), [run.tower.model_dim] * 2)
    else:
        axes = [ops.embedding("position embedding", places, ops.narrow(table, table.shape[1:])) for _ in range(2)]
    inputs = ops.add(_PATCHES, hidden, ops.scale("position embedding", ops.add("position embedding", *axes)))
    del hidden, axes
    square = (inputs.shape[0], 1, run.picture.patches, run.picture.patches)
    mask = tape.new("vision mask", square, inputs.dtype if tape.run.attention == "eager" else "bool")
    hidden = run.layers(inputs, None if tape.run.attention in FLASH else mask)
    del mask
    shares = tape.new("share of each patch in each token", run.shape(run.picture.patches, merged=True), "fp32")
    pooled = ops.matrix_product(
        _TOKENS, shares, ops.cast(ops.scale(_PATCHES, hidden), "fp32"), run.shape(run.tower.model_dim, merged=True)
    )
    run.kept.append(ops.cast(ops.scale(_TOKENS, ops.cast(pooled, "fp32")), inputs.dtype))
    del hidden, shares, pooled, inputs
    return project(run.outer["out"], normalize_unscaled(run.kept[-1]), _TOKENS)


def _gemma4_unified(run: _Pass, pixels: Tensor) -> Tensor:
    """It has no layers: each large patch is projected straight to a token."""
    table = parameter_of(run.outer["position_embed"])
    hidden = run.norm(
        "embed_norm", run.patches(run.norm("patch_norm", ops.cast(pixels, table.dtype), "layer")), "layer"
    )
    places = selection.rows_of(
        "position embedding", table, run.tape.new("patch positions", (*hidden.shape[:2], 2), "int64")
    )
    places = selection.copied("position embedding", ops.scale("position embedding", places), hidden.shape)
    run.kept.append(run.norm("final_norm", ops.add(_PATCHES, hidden, places), "layer"))
    return project(run.outer["out"], normalize_unscaled(run.kept[-1]), _TOKENS)


_TOWERS: dict[str, Callable[[_Pass, Tensor], Tensor]] = {
    "siglip": _siglip,
    "smolvlm": _smolvlm,
    "pixtral": _pixtral,
    **dict.fromkeys(("qwen2", "qwen2_5", "qwen3"), _qwen),
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
}


def with_images(network: Network, words: Tensor, held: list[Tensor], seen: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The embeddings with the images' tokens scattered among them, and the tokens for the first layers.

    `held` receives what the model's forward keeps bound, and `seen` what its output does.
    """
    run = _Pass(network, network.tape.rows)
    tower = run.tower
    # The collator's tensor, which `batch_of` counts.
    with run.tape.unrecorded():
        pixels = run.tape.new("pixels", run.shape(tower.patch_dim), "fp32")
    tokens = _TOWERS[tower.kind](run, pixels)
    if network.spec.rotary_by_row and network.position_offsets is None:
        network.position_offsets = run.tape.hold("offsets of positions", (run.tape.rows,), "int64")
    seen += [*run.kept, tokens, *run.taps]
    joined = ops.cast(tokens if tower.kind == "siglip" else ops.clone(tokens), words.dtype)
    taps = [ops.clone(each) for each in run.taps]
    held += [joined, *seen]
    return run.tape.apply(
        "embeddings with images", words.shape, words.dtype, [words, joined], selection.zeros_for
    ), taps


def with_tap(hidden: Tensor, tokens: Tensor) -> Tensor:
    """_deepstack_process adds to the images' places, in a copy of the hidden states."""
    output = hidden.tape.apply(hidden.label, hidden.shape, hidden.dtype, [hidden, tokens], selection.zeros_for)
    with keep_alive([hidden.tape.hold("hidden states of images", tokens.shape, hidden.dtype) for _ in range(2)]):
        return output
