"""ZeRO stage 3, after deepspeed/runtime/zero/stage3.py and partitioned_param_coordinator.py.

Every module that runs prefetches some more, and what will be needed again soon is kept. So the gathered weights
rise to their limit early in the forward pass, and stay there until late in the backward one.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import Dim, Point, Shape
from vramfit.peak_model.core.dims import blocks_of, count_at, largest, smallest, total
from vramfit.peak_model.core.tape import Leaf, Storage
from vramfit.peak_model.layers.network import Group, Network, leaf_of
from vramfit.peak_model.loop.optimizers import WINDOW
from vramfit.peak_model.loop.sharding.flats import LOADING, Flat, compute_in, flats_of, hold_unsharded_parts, modules_in
from vramfit.peak_model.loop.sharding.zero import Zero
from vramfit.units import ITEM_BYTES


@cache
def _count_of(elements: int | Dim, size: int | Dim) -> Callable[[Point], int]:
    return lambda point: -(-count_at((elements,), point) // count_at((size,), point))


@cache
def _rest_of(elements: int | Dim, size: int | Dim, whole_ones: int) -> Dim:
    return Dim(lambda point: count_at((elements,), point) - whole_ones * count_at((size,), point))


@cache
def _elements_by_size(shapes: tuple[Shape, ...], threshold: int, *, small: bool) -> Dim:
    """The elements of the tensors that have up to `threshold` each, or of those that have more."""
    counts = Counter(shapes).items()

    def at(point: Point) -> int:
        sizes = ((count_at(shape, point), count) for shape, count in counts)
        return sum(size * count for size, count in sizes if (size <= threshold) == small)

    return Dim(at)


class Zero3(Zero):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.units: dict[Group, list[Flat]] = {}
        self._gathered: Storage | None = None
        self._persistent: Storage | None = None
        self._may_fill = False  # the running layer has had no gradient yet

    def load(self, from_pretrained: Callable[[], None]) -> None:
        """zero.Init makes each weight whole on the card, and keeps a shard of it."""
        network, tape, run, trained = self.network, self.tape, self.tape.run, self.trained
        with tape.unrecorded():
            from_pretrained()
        compute_in(network, self.dtype)
        if not run.efficient_loading:  # the engine moves the whole module to the card, and then shards it
            self.model_in_host_ram("loaded in host RAM", run.gpus_per_node)
            flats = flats_of(tape, "model", modules_in(network))
            scales = [hold_unsharded_parts(network, group) for group in network.groups(LOADING)]
            wholes = [flat.whole("before sharding", "weights") for flat in flats]
            tape.hold("largest weight's shard", (blocks_of((self._weights.largest,), self.gpus),), self.dtype)
            del wholes, scales
        names = {network.before: "embedding", network.after: "head"}
        for group in network.groups(LOADING):
            self.lasting += hold_unsharded_parts(network, group)
            self.units[group] = flats_of(tape, names.get(group, "layer"), group.modules.values())
            for flat in self.units[group]:
                whole = tape.hold("weight before sharding", (flat.largest,), flat.dtype)
                with tape.changed(place="host" if run.cpu_offload == "all" else "device"):
                    self.lasting.append(flat.shard("this GPU's shard", flat.category))
                del whole
        self.collect_trained()
        if not trained.trained:
            return
        for each in trained.trained:
            leaf_of(each).on_gradient = partial(self._on_gradient, each.shape)
        self.lasting.append(tape.hold("gradient bucket", (self.bucket,), self.reduce_dtype, "gradients"))
        with self.where_optimizer_lives():
            self.lasting += [trained.shard("fp32 master shard", "optimizer", "fp32")]
            self.lasting += [trained.shard("gradient shard", "gradients", self.accum_dtype)]
            self.lasting += [trained.shard("gradient shard", "gradients", "fp32")] if self.offloads else []

    @cached_property
    def _weights(self) -> Flat:
        """Every parameter, in elements of the model's dtype, in which packed 4-bit weights are stored too."""
        everything = Flat(self.tape, "weights", self.dtype)
        for flat in flats_of(self.tape, "model", modules_in(self.network)):
            per_element = ITEM_BYTES[self.dtype] // ITEM_BYTES[flat.dtype]
            everything.shapes += [(blocks_of(shape, per_element),) for shape in flat.shapes]
        return everything

    def _elements(self, *, persistent: bool) -> Dim:
        threshold = self.tape.run.zero_persistence_threshold
        return _elements_by_size(tuple(self._weights.shapes), threshold, small=persistent)

    def _gather(self) -> Storage:
        """The prefetcher stops once its limit is passed, so it can be over by one fetch.

        A weight that is some way below the head is used again after twice that way. Experts are fetched together.
        """
        run = self.tape.run
        assert run.zero_max_live is not None and run.zero_reuse_distance is not None
        limit = max(run.zero_max_live if run.zero_prefetch_size else 0, run.zero_reuse_distance // 2)
        together = self.units[self.network.layers[-1]] if self.network.spec.num_experts else []
        fetch = largest((self._weights.largest,), *((flat.elements,) for flat in together))
        elements = smallest((self._elements(persistent=False),), (total((limit,), (fetch,)),))
        if self.gpus == 1 and run.cpu_offload != "all":  # _no_gather_coalesced views the only shard
            elements = 0
        return self.tape.hold("gathered and prefetched weights", (elements,), self.dtype, "weights")

    def _unpack_prefetched(self) -> None:
        """Weights arrive in one flat buffer, out of which AllGatherCoalescedHandle copies each."""
        run = self.tape.run
        if size := min(run.zero_prefetch_size or 0, run.zero_max_live or 0):
            with self.side_stream("all-gather"):
                elements = smallest((size,), (self._elements(persistent=False),))
                self.tape.hold("prefetched weights, flat", (elements,), self.dtype)

    @contextmanager
    def forward(self) -> Iterator[None]:
        awaits_backward = self.tape.grad_enabled or self._gathered
        with self.side_stream("all-gather"):
            self._persistent = self._persistent or self.tape.hold(
                "persistent weights, gathered", (self._elements(persistent=True),), self.dtype, "weights"
            )
            self._gathered = self._gathered or self._gather()
        with super().forward():
            yield
        if not awaits_backward:
            self._gathered = None

    def _gather_all(self, window: str) -> list[Storage]:
        """GatheredParameters on the whole model, which makes one tensor for each weight."""
        return [
            self.tape.hold("whole model, gathered", shape, flat.dtype, "weights")
            for group in self.network.groups(window)
            for flat in self.units[group]
            for shape in flat.shapes
        ]

    @contextmanager
    def generating(self, window: str) -> Iterator[None]:
        """unwrap_model_for_generation also takes off the hooks that prefetch."""
        gathers = self.tape.run.gather_for_generation or self.tape.behaviours.grpo_starts_vllm_on_a_device
        with keep_alive(gathers and self._gather_all(window)), super().forward() if gathers else self.forward():
            yield

    def gather_for_vllm(self, window: str) -> object:
        """One weight goes at a time, unless adapters are merged with the whole model gathered."""
        behaviours = self.tape.behaviours
        merges_whole = self.tape.run.method != "full" and behaviours.grpo_gathers_model_to_merge
        if merges_whole or behaviours.grpo_starts_vllm_on_a_device or self.tape.trainer.has_own_grpo:
            return self._gather_all(window)
        return self.tape.hold("weight for vLLM, gathered", (self._weights.largest,), self.dtype)

    def after_layers(self) -> None:
        self._unpack_prefetched()

    def bucket_copies(self) -> tuple[str, str]:
        return self.dtype, self.reduce_dtype

    def before_layer_backward(self, layer: Group) -> None:
        self._may_fill = True

    def _on_gradient(self, shape: Shape, leaf: Leaf) -> None:
        """The bucket may fill up in any layer, and is taken to do so at the layer's first gradient."""
        if self._may_fill:
            self._may_fill = False
            self._unpack_prefetched()
            self.copy_bucket(only_if_filled=True)
        self.convert_if_oversized(shape)
        leaf.grad = None

    def after_backward(self) -> None:
        super().after_backward()
        self._gathered = None
        self.copy_bucket()

    def optimizer_step(self) -> list[Storage]:
        """One sub-group after another, so the temporaries are a sub-group's."""
        tape, trained = self.tape, self.trained
        assert tape.run.zero_sub_group_size
        tape.enter(WINDOW)
        self._persistent = None  # _partition_all_parameters
        largest_shard = blocks_of((trained.largest,), self.gpus)
        tape.hold("gradient in fp64, for its norm", (largest_shard,), "fp64")
        size = largest((tape.run.zero_sub_group_size,), (largest_shard,))
        whole_ones = tape.when(_count_of(trained.share, size)) - 1
        sizes = [*[size] * whole_ones, _rest_of(trained.share, size, whole_ones)]
        return [state for elements in sizes for state in self.update(elements, [], self.accum_dtype)]

    def save(self) -> None:
        """_zero3_consolidated_16bit_state_dict gathers a module at a time, and the first process keeps them all."""
        self._persistent = None
        if self.tape.run.saving == "full":
            self.tape.hold("weight in a state dict", (self._weights.largest,), self.dtype)
            self.model_in_host_ram("in a checkpoint", 1)

    def read_checkpoint(self) -> None:
        self.read_optimizer_checkpoint()
