"""Results in words, for the terminal and the HTML page alike."""

from vramfit.data.lengths import Summary
from vramfit.memory.moments import LiveTensors
from vramfit.memory.timeline import WINDOWS
from vramfit.options.declared import Run
from vramfit.options.objectives import OBJECTIVES
from vramfit.result import Estimate, Plan
from vramfit.run.job import Job
from vramfit.units import GIB, format_bytes

LOADING = WINDOWS[0]
# Each named peak: the phase of the run that it lies in, and its window in a few words.
PEAKS = {
    "quantization": ("loading", "loading the model"),
    "forward": ("forward", "forward through the layers"),
    "central_activation": ("loss", "output head and loss"),
    "central_autograd": ("loss", "backward through the loss"),
    "backward_top": ("backward", "top layer"),
    "backward_middle": ("backward", "middle layers"),
    "backward_bottom_mid": ("backward", "bottom layer, first part"),
    "backward_bottom_late": ("backward", "bottom layer, the rest"),
    "end_of_batch_autograd": ("backward", "embedding"),
    "optimizer_step": ("update", "clipping and the update"),
    "evaluation": ("eval", "evaluation"),
    "generation": ("generation", "sampling completions"),
}
_MOMENTS = {
    "loading": "while loading",
    "generation": "while generating",
    "forward": "in the forward pass",
    "loss": "at the loss",
    "backward": "in the backward pass",
    "update": "at the optimizer's update",
    "eval": "in evaluation",
}
SPILLING = "A run just over the card may not fail: the driver spills it into host memory, and it crawls."
METHODS = {"qlora": "QLoRA", "lora": "LoRA", "full": "Full training"}


def count(number: int) -> str:
    for unit, letter in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if number >= 0.9995 * unit:
            return f"{number / unit:.3g}{letter}" if number < 999 * unit else f"{number / unit:,.0f}{letter}"
    return str(number)


def percent(share: float) -> str:
    return f"{share:,.1%}" if share < 9.995 else f"{share:,.0%}"


def tensor(each: LiveTensors) -> str:
    """A tensor in words, such as: logits, 2 × 2048 × 128256, fp32."""
    return f"{each.label}, {' × '.join(map(str, each.shape)) or 'scalar'}, {each.dtype}"


def copies(each: LiveTensors) -> str:
    return f" ({each.count:,} of them)" if each.count > 1 else ""


def targets(run: Run) -> str:
    """The parts of the model that get adapters."""
    parts = {"embed": run.lora_embed, "attn": run.lora_attn, "mlp": run.lora_mlp}
    return "+".join(name for name, on in parts.items() if on) or " ".join(run.lora_targets or ())


def method(run: Run) -> str:
    return "8-bit LoRA" if run.quant in ("int8", "fp8") or run.quant_bits == 8 else METHODS[run.method]


def adapters(run: Run) -> str:
    return f"rank {run.lora_r} on {targets(run)}" if run.lora_r else ""


def configuration(estimate: Estimate) -> str:
    run, objective = estimate.run, OBJECTIVES[estimate.run.task]
    length = max(run.sequence_len, estimate.workings.point.length if run.images else 0)  # images are never cut
    shape = f"batch {run.batch_size:,} × {length:,} tokens"
    shape += f" with {run.images:,} image{'s' * (run.images > 1)}" if run.images else ""
    shape += f" of {run.image_size.replace('x', '×')}" if run.images and run.image_size else ""
    shape += f", targets of {run.target_len:,}" if run.target_len else ""
    head = {"mlm": "masked-LM head", "classification": f"classification head, {run.num_labels} labels"}.get(run.head)
    sharding = f"{run.strategy} on {run.gpus:,} GPU{'s' * (run.gpus > 1)}" if run.strategy != "single" else ""
    sharding += f", each sequence shared by {run.context_parallel}" * (run.context_parallel > 1)
    return ", ".join(
        filter(
            None, (method(run), "" if objective.supervised else objective.title, head, adapters(run), shape, sharding)
        )
    )


def subject(estimate: Estimate | Plan, job: Job) -> str:
    capacity = job.capacity
    if capacity.origin == "simulated" and capacity.free_bytes:
        return f"{estimate.model} in {format_bytes(capacity.free_bytes)}"
    return f"{estimate.model} on {capacity.card}" if capacity.card else estimate.model


def parameters(estimate: Estimate) -> str:
    return f"{count(estimate.parameters)} parameters, {count(estimate.trainable_parameters)} of them trained"


def moment(peak_name: str) -> str:
    return _MOMENTS[PEAKS[peak_name][0]]


def loading_fails(estimate: Estimate) -> bool:
    return estimate.capacity_bytes is not None and estimate.peaks[LOADING] > estimate.capacity_bytes


def spills(estimate: Estimate) -> bool:
    """Windows lends host RAM to the GPU, so only a run far over the card surely fails."""
    is_near = estimate.peak_bytes < 2 * (estimate.capacity_bytes or 0)
    return estimate.run.platform == "windows" and estimate.verdict == "oom" and is_near


def peak_of_capacity(estimate: Estimate) -> str:
    peak, free = format_bytes(estimate.peak_bytes), format_bytes(estimate.capacity_bytes or 0)
    share = percent(estimate.utilization or 0)
    return f"The peak is {peak} of {free} ({share}), {moment(estimate.peak_name)}{_at_worst(estimate)}."


def tensors_and_cache(estimate: Estimate) -> str:
    """All that takes room on the card."""
    outside = estimate.driver_bytes + (estimate.paged_bytes if estimate.run.platform == "windows" else 0)
    parts = [f"{gibibytes(estimate.peak_bytes)} of tensors"]
    parts += [f"{gibibytes(outside)} outside PyTorch"] * bool(outside)
    parts += [f"{gibibytes(estimate.cache_bytes or 0)} of allocator cache"] * bool(estimate.cache_bytes)
    listed = f"{', '.join(parts[:-1])} and {parts[-1]}," if parts[1:] else parts[0]
    return f"{listed} in {gibibytes(estimate.capacity_bytes or 0)}{_at_worst(estimate)}."


def _at_worst(estimate: Estimate) -> str:
    worst = gibibytes(estimate.worst_case_bytes or estimate.peak_bytes)
    if worst == gibibytes(estimate.peak_bytes) or not estimate.workings.survives:
        return ""
    causes = list(dict.fromkeys(doubt.worst.since for doubt in estimate.workings.assumed if doubt.worst))
    since = f", since {causes[0]}{', among other doubts' * bool(causes[1:])}" if estimate.verdict == "fits" else ""
    return f"; {worst} at worst{since}"


def only_if_shorter(estimate: Estimate) -> tuple[str, str]:
    """The verdict of a run that has a `longest_fitting_len`."""
    most = max(
        estimate.peak_bytes + (estimate.cache_bytes or 0) + estimate.driver_bytes, estimate.worst_case_bytes or 0
    )
    capacity, doubted = estimate.capacity_bytes or 0, most == estimate.worst_case_bytes != estimate.peak_bytes
    when = "At worst" if doubted else f"At the full {estimate.run.sequence_len:,}"
    spare = f", and {estimate.run.headroom:.0%} must stay free" * (most <= capacity)
    return (
        f"Fits only if no sample is over {estimate.longest_fitting_len:,} tokens.",
        f"{when} it needs {most / GIB:,.1f} of {capacity / GIB:,.1f} GiB{spare}. Check yours with --dataset.",
    )


def verdict(estimate: Estimate) -> tuple[str, str]:
    """A headline, and the numbers behind it."""
    peak, capacity = format_bytes(estimate.peak_bytes), estimate.capacity_bytes
    if capacity is None:
        return "No verdict.", f"The peak is {peak}, {moment(estimate.peak_name)}. To compare it, add --gpu NAME."
    free, headroom = format_bytes(capacity), f"{100 * estimate.run.headroom:g}%"
    where = peak_of_capacity(estimate)
    if estimate.verdict == "fits":
        return "Fits.", where
    if estimate.workings.obstacle:
        return "Does not fit.", estimate.workings.obstacle
    if estimate.workings.is_undivided:
        return "Not certain.", f"Undivided, it peaks at {peak}, and a card has {free}. Divided, it may fit."
    if estimate.workings.survives:
        return "Not certain.", f"{where} That would fit, but the estimate could be too low."
    if estimate.verdict == "tight":
        return "Too tight.", f"{tensors_and_cache(estimate)} That leaves less than the {headroom} headroom."
    if loading_fails(estimate):
        return "Does not fit.", (
            f"Loading alone needs {format_bytes(estimate.peaks[LOADING])}, and {free} is free. "
            "No batch size or length changes that."
        )
    request = f"{format_bytes(estimate.failed_allocation_bytes or 0)} for {estimate.failed_allocation}"
    failure = f"The request that fails is {request}, {moment(estimate.failed_in or estimate.peak_name)}."
    if estimate.peak_bytes > capacity:
        over = format_bytes(estimate.peak_bytes - capacity)
        excess = f"The peak is {peak}, {moment(estimate.peak_name)}: {over} over the {free} free."
        return "Does not fit.", f"{excess} {failure}"
    outside = estimate.driver_bytes + (estimate.paged_bytes if estimate.run.platform == "windows" else 0)
    if estimate.peak_bytes + outside > capacity:
        return "Does not fit.", f"{where} Another {format_bytes(outside)} lies outside PyTorch's allocator. {failure}"
    return "Does not fit.", f"{tensors_and_cache(estimate)} The cache is lost to fragmentation. {failure}"


def capacity(job: Job) -> str:
    """Where the capacity came from."""
    found = job.capacity
    if found.free_bytes is None:
        return "None: no GPU is visible. Kernels follow an A100's."
    free = f"{format_bytes(found.free_bytes)} free"
    if found.origin == "measured":
        others = format_bytes(found.held_by_others_bytes)
        source = f"{free}, measured on this {found.card}"
        source += f"; other processes hold {others}" if found.held_by_others_bytes else ""
    elif found.origin == "table":
        source = f"{free} on an idle {found.card}, after its {found.architecture.runtime.context} context"
        if found.known_card and not found.known_card.is_observed:
            source += " (derived from its advertised size, to err low; --vram gives the real figure)"
    else:
        source = f"{free}, simulated, with {found.card or 'A100'} kernels"
    return f"{source}; {100 * job.run.headroom:g}% headroom."


def elsewhere(estimate: Estimate) -> str:
    """Memory that the peak does not count."""
    paged_to = "stays on the card" if estimate.run.platform == "windows" else "can move to host RAM"
    parts = (
        (estimate.paged_bytes, f"of paged optimizer state, which {paged_to}"),
        (estimate.driver_bytes, "on the card outside PyTorch's allocator"),
        (estimate.node_host_bytes, "of host RAM" + " on each node" * (estimate.run.gpus > estimate.run.gpus_per_node)),
    )
    return "; ".join(f"{format_bytes(size)} {what}" for size, what in parts if size)


def empty_plan(miss: Estimate) -> str:
    """The headline of a plan without rows."""
    return "Nothing is certain to fit." if miss.workings.survives else "Nothing fits."


def nothing_fits(miss: Estimate) -> str:
    """The nearest miss of a plan, and by how much."""
    if loading_fails(miss):
        return verdict(miss)[1]
    return f"The nearest miss is {configuration(miss)}. {verdict(miss)[1]}"


def duration(seconds: float) -> str:
    """To two digits, which is all that a predicted time is good for."""
    units = ((3 * 86400, 86400, "days"), (5400, 3600, "h"), (90, 60, "min"), (0, 1, "s"))
    size, unit = next((size, unit) for least, size, unit in units if seconds >= least)
    return f"about {roughly(seconds / size)} {unit}"


def roughly(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.10g}"


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else format_bytes(size)


def time_and_cost(estimate: Estimate) -> str:
    if estimate.step_seconds is None or estimate.tokens_per_second is None:
        return ""
    words = f"{duration(estimate.step_seconds)} an update, {roughly(estimate.tokens_per_second)} tokens a second"
    if estimate.run_seconds:
        epochs = estimate.run.epochs
        words += f"; {duration(estimate.run_seconds)} for {epochs:g} epoch{'s' * (epochs != 1)}"
    return words + (f", costing about {money(estimate.cost)}" if estimate.cost else "")


def data(summary: Summary) -> str:
    return (
        f"{summary.samples:,} samples: median {summary.median_len:,} tokens, 99% within {summary.p99_len:,}, "
        f"longest {summary.longest_len:,}"
    )


def cut_off(summary: Summary) -> str:
    share = summary.truncated_share
    return "0%" if not share else "<0.1%" if share < 0.001 else f"{share:.1%}"


def money(amount: float) -> str:
    """In the currency of the user's price."""
    return f"{float(f'{amount:.2g}'):.2f}" if 0.01 <= amount < 10 else roughly(amount)
