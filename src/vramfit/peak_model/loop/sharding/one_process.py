"""One process on several cards: layers split by a device_map, or torch.nn.DataParallel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vramfit.memory.lifetimes import briefly
from vramfit.peak_model.core.dims import product
from vramfit.peak_model.core.tape import Storage, Tensor
from vramfit.peak_model.layers.cards import moved
from vramfit.peak_model.loop.sharding.replica import Replica

_WINDOW = "end_of_batch_autograd"


class Split(Replica):
    """The layers move their own inputs. The model's AlignDevicesHook sends its output back to the batch's card."""

    def load(self, from_pretrained: Callable[[], None]) -> None:
        from_pretrained()
        self.tape.card = 0

    @contextmanager
    def forward(self) -> Iterator[None]:
        with super().forward():
            yield
        self.tape.card = 0

    def upcast(self, logits: Tensor) -> Tensor:
        return super().upcast(moved(logits, 0))


class DataParallel(Replica):
    """The first card, which holds all that the others do, and also gathers their outputs and sums their gradients."""

    _held: list[Storage] | None = None

    def upcast(self, logits: Tensor) -> Tensor:
        """The loss was taken on each card, so the gathered logits get no gradient."""
        rows, *rest = logits.shape
        return self.tape.new(f"{logits.label} from every GPU", (product(self.gpus, rows), *rest), logits.dtype)

    def gathered(self, cache: list[Storage]) -> list[Storage]:
        tape, copies = self.tape, []
        for each in cache:
            tape.begin("central_activation", each.layers)
            kind = each.kind
            copies.append(
                tape.hold(f"{kind.label} from every GPU", (self.gpus, *kind.shape), kind.dtype, kind.category)
            )
        tape.begin("central_activation")
        return copies

    def before_backward(self) -> None:
        """Broadcast's backward runs last, so no gradient is added to an earlier micro-step's until all exist."""
        if self.last_micro_step and self.tape.run.grad_accum > 1:
            self._held = self._like_gradients("waiting to be summed", "central_autograd")

    def after_backward(self) -> None:
        briefly(self._like_gradients("summed over the GPUs", _WINDOW))
        self._held = None

    def _like_gradients(self, words: str, window: str) -> list[Storage]:
        return [
            self.tape.hold(f"{each.label} gradient, {words}", each.shape, each.dtype, "gradients")
            for weights in self.network.each(window)
            for each in weights.trainable()
        ]
