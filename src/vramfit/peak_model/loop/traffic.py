"""What a step sends between the GPUs and to the host, and what its update reads and writes."""

from vramfit.options.declared import SHARDS_WEIGHTS, WITHOUT_ENGINE
from vramfit.peak_model.layers.network import Network
from vramfit.peak_model.loop.sharding.flats import Flat, flats_of, ways_of
from vramfit.units import ITEM_BYTES

# An update reads a gradient to clip it and again to use it, and reads and writes the weight and two moments.
_UPDATE_PASSES = 2 + 2 * 3


def record_traffic(network: Network) -> None:
    recorder = network.tape.recorder
    recorder.enter(recorder.window)
    for group in (*network.towers, network.before, *network.layers, network.after):
        for flat in flats_of(network.tape, "model", group.modules.values()):
            _record(flat, len(group.layers) or 1)
    recorder.phase = None


def _record(flat: Flat, copies: int) -> None:
    """A ring passes all but one GPU's share of a tensor through each link. An all-reduce is two rings."""
    run, recorder, elements = flat.tape.run, flat.tape.recorder, flat.elements
    share = copies / (1 if run.strategy in (*WITHOUT_ENGINE, "zero0") else ways_of(run))
    ring = copies * (1 - 1 / run.gpus) * (run.strategy != "split")
    size = elements, ITEM_BYTES[flat.dtype]
    recorder.phase = "pass"
    if run.strategy in SHARDS_WEIGHTS:
        gathers = 1 if run.fsdp_reshard is False else 2  # for the forward pass, and again for the backward one
        recorder.work("link", *size, times=gathers * ring)
        recorder.work("host", *size, times=gathers * share * (run.cpu_offload == "all"))
    if not flat.trained:
        return
    recorder.phase = "pass" if run.sync_each_batch or run.strategy in ("zero2", "zero3") else "last pass"
    rings = 1 if run.strategy in SHARDS_WEIGHTS else 2
    recorder.work("link", elements, ITEM_BYTES[run.reduce_dtype or flat.dtype], times=rings * ring)
    recorder.work("host", *size, times=share * (run.cpu_offload != "none"))
    recorder.phase = "update"
    recorder.work("link", *size, times=ring * (run.strategy in ("zero1", "zero2")))
    if run.cpu_offload == "none":
        recorder.work("memory", *size, times=_UPDATE_PASSES * share)
    else:
        recorder.work("cpu", elements, times=copies)
