"""DistributedDataParallel: every GPU holds everything, and a second copy of the gradients."""

from collections.abc import Callable

from vramfit.peak_model.sharding.flats import LOADING, flats_of
from vramfit.peak_model.sharding.replica import Replica


class Ddp(Replica):
    def load(self, from_pretrained: Callable[[], None]) -> None:
        """The Reducer's buckets last for the whole run; Trainer leaves gradient_as_bucket_view off."""
        from_pretrained()
        network, tape = self.network, self.tape
        for group in (*network.unused, network.before, *network.layers, network.after):
            if group not in network.layers:
                tape.enter(LOADING)
            tape.enter(LOADING, group.layers)
            flats = flats_of(tape, "layer" if group.layers else "outer", group.modules.values())
            self.lasting += [flat.whole("DDP's gradient buckets", "gradients") for flat in flats if flat.trained]
