"""A model on a GPU of its own, or whole on each under DDP. Sharding overrides the moments where it steps in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from vramfit.memory.lifetimes import briefly
from vramfit.memory.timeline import WINDOWS
from vramfit.options.declared import ONE_PROCESS
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Edge, Node, Storage, Tensor
from vramfit.peak_model.layers.network import Group, LayerFunction, Network, checkpointed
from vramfit.peak_model.loop.optimizers import WINDOW as SAVING
from vramfit.peak_model.loop.optimizers import optimizer_step, state_of, uses_bitsandbytes
from vramfit.peak_model.loop.sharding.flats import LOADING, flats_of


class Replica:
    def __init__(self, network: Network) -> None:
        self.network, self.tape = network, network.tape
        self.gpus = self.tape.run.gpus
        self.lasting: list[object] = []
        self.judge: Network | None = None  # GRPO's reward model
        self.last_micro_step = True

    def load(self, from_pretrained: Callable[[], None]) -> None:
        from_pretrained()

    def resume(self) -> None:
        """Read a checkpoint, after loading and before the first step.

        Trainer reads the optimizer's state into host RAM, or with several GPUs straight onto the card.
        bitsandbytes then copies all of it. The state that remains is that of any later step.
        """
        network, tape = self.network, self.tape
        self._read_weights(WINDOWS[0])
        with tape.changed(
            place="host" if self.gpus == 1 or tape.run.strategy in ONE_PROCESS else "device", prefix="checkpoint's "
        ):
            state = [
                state_of(tape, weights, each)
                for _ in range(2 if uses_bitsandbytes(tape.run) else 1)
                for weights in network.each(WINDOWS[0])
                for each in weights.trainable()
            ]
            briefly(state)

    def save(self) -> None:
        """Write a checkpoint, between two steps. Whole weights go to the file from where they lie."""

    def load_best_model(self) -> None:
        """Read a checkpoint after the last step, beside the optimizer's state."""
        self._read_weights(SAVING)

    def _read_weights(self, window: str) -> None:
        """peft's load_adapter reads onto the card, and Trainer reads a whole model into host RAM."""
        place = "host" if self.tape.run.method == "full" else "device"
        held = []
        for weights in self.network.each(window):
            self.tape.card = 0
            for each in weights.trainable():
                held.append(self.tape.hold(f"checkpoint's {each.label}", each.shape, each.dtype, place=place))
        briefly(held)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Around one call of the model."""
        autocast = self.tape.run.autocast
        with self.tape.autocasting(None if autocast == "none" else autocast):
            yield

    def generating(self, window: str) -> AbstractContextManager[None]:
        """Around transformers' generate."""
        return self.forward()

    def gather_for_vllm(self, window: str) -> object:
        """Make the weights whole as VLLMGeneration.sync_weights does. Returns what is held until the last is sent."""
        return None

    def upcast(self, logits: Tensor) -> Tensor:
        """Under mixed precision, accelerate wraps the model in convert_outputs_to_fp32."""
        run = self.tape.run
        return logits if run.autocast == "none" or self.tape.trainer.bare_loop else ops.cast(logits, "fp32")

    def gathered(self, cache: list[Storage]) -> list[Storage]:
        """The keys and values as the trainer gets them."""
        return cache

    def before_backward(self) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def optimizer_step(self) -> list[Storage]:
        """Returns the optimizer's state."""
        return optimizer_step(self.network)


class HookedReplica(Replica):
    """One whose engine also steps in around each layer.

    A recorded layer stands for several, so nothing that a hook holds may outlive its layer unless every layer
    keeps its like. What a neighbour hands over is therefore held anew by the layer that receives it.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        network.run_layer = self.run_layer
        self._unfinished: Group | None = None

    def before_layer(self, layer: Group) -> object:
        """Returns what is held until the layer's forward ends."""
        return None

    def after_layers(self) -> None:
        pass

    def before_layer_backward(self, layer: Group) -> None:
        pass

    def after_layer_backward(self, layer: Group) -> None:
        pass

    def after_backward(self) -> None:
        self._finish_layer()

    def load_best_model(self) -> None:
        """An engine that loads its shards in place adds nothing."""

    def neighbour(self, layer: Group, step: int) -> Group | None:
        """The layers that FSDP folds together have neighbours with the same modules."""
        return next((each for each in self.network.layers if layer.layers[0] + step in each.layers), None)

    def run_layer(self, layer: Group, function: LayerFunction, x: Tensor) -> Tensor:
        held = self.before_layer(layer)
        entry = on_backward(x, lambda _: self._finish_layer())
        output = checkpointed(layer, function, entry)
        window, layers = self.tape.region
        if isinstance(entry.node, Node) and entry is not x:
            entry.node.region = ("backward_bottom_late" if window == "backward_bottom_mid" else window, layers)
        del held
        output = on_backward(output, lambda _: self._start_layer(layer))
        if layer is self.network.layers[-1]:
            self.after_layers()
        return output

    def _start_layer(self, layer: Group) -> None:
        self._finish_layer()
        self._unfinished = layer
        self.before_layer_backward(layer)

    def _finish_layer(self) -> None:
        """A layer whose input needs no gradient has no hook, and is finished when the backward pass is."""
        layer, self._unfinished = self._unfinished, None
        if layer:
            self.after_layer_backward(layer)


def on_backward(x: Tensor, hook: Callable[[Tensor], None]) -> Tensor:
    def backward(edges: Sequence[Edge], gradient: Tensor) -> ops.Gradients:
        hook(gradient)
        return [gradient]

    node = x.tape.record([x], backward)
    if node is None:
        return x
    output = x.alias()
    output.node, output.is_view = node, x.is_view
    return output


class Ddp(Replica):
    def load(self, from_pretrained: Callable[[], None]) -> None:
        """The Reducer's buckets last for the whole run; Trainer leaves gradient_as_bucket_view off."""
        from_pretrained()
        for group in self.network.groups(LOADING):
            flats = flats_of(self.tape, "layer" if group.layers else "outer", group.modules.values())
            self.lasting += [flat.whole("DDP's gradient buckets", "gradients") for flat in flats if flat.trained]
