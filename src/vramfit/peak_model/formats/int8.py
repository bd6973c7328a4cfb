"""bitsandbytes' LLM.int8() on CUDA: what a weight holds, and what multiplying by it allocates."""

from collections.abc import Sequence
from functools import partial

from vramfit.memory.lifetimes import keep_alive
from vramfit.memory.timeline import OUTLIERS, Shape
from vramfit.peak_model.core import ops
from vramfit.peak_model.core.tape import Edge, Storage, Tape, Tensor
from vramfit.peak_model.formats.record import Quantized, WeightFormat
from vramfit.run.checkpoint import is_prequantized


def _store(tape: Tape, name: str, shape: Shape) -> list[Storage]:
    """Bnb8bitQuantize sends the weight back to the host, and it returns as fp16."""
    with keep_alive(not is_prequantized(tape.job) and tape.hold(f"{name} weight before quantization", shape, "fp16")):
        scales = tape.hold(f"{name} scales", shape[:1], "fp32", "weights")
        return [scales, tape.hold(f"{name} weight", shape, "int8", "weights")]


def _dequantize(tape: Tape, weight: Quantized) -> Tensor:
    """int8_vectorwise_dequant multiplies twice."""
    label = f"{weight.name} dequantized weight"
    with keep_alive(tape.hold(label, weight.shape, "fp32")):
        return tape.new(label, weight.shape, "fp32", "temporaries")


def _linear(label: str, x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """MatMul8bitLt."""
    tape, dtype, shape = x.tape, x.dtype, (*x.shape[:-1], weight.shape[0])
    weight.input_dtype = dtype

    def backward(edges: Sequence[Edge], gradient: Tensor) -> ops.Gradients:
        tape.multiplies(dtype, *gradient.shape, weight.shape[1])
        with keep_alive(tape.hold(f"{weight.name} dequantized weight", weight.shape, dtype)):
            return [tape.gradient(edges[0]).alias()]

    with tape.grad_mode(False), keep_alive(_quantize_rows(ops.cast(x, "fp16"))):
        outliers = _outlier_columns(x, weight, shape)
        with keep_alive(tape.hold(label, shape, "int32")):
            output = ops.cast(tape.new(label, shape, "fp16"), dtype)
    tape.multiplies("fp16", *shape, weight.shape[1])
    output.node = tape.record([x], backward)
    if output.node:
        output.node.kept = x.storage, outliers
    return output


def _outlier_columns(x: Tensor, weight: Quantized, output_shape: Shape) -> Storage:
    """int8_mixed_scaled_mm multiplies them apart. The data decides how many there are, and at worst it is all."""
    hold = partial(x.tape.hold, place=OUTLIERS)
    columns = hold("outlier columns of an int8 layer's input", x.shape, x.dtype)
    # int8_vectorwise_dequant multiplies twice.
    with keep_alive(
        [hold("outlier columns of an int8 weight", weight.shape, each) for each in ("int8", "fp32", "fp32")]
    ):
        hold("int8 product with its outliers", output_shape, x.dtype)
        return columns


def _quantize_rows(x: Tensor) -> list[Storage]:
    """int8_vectorwise_quant, which also looks for outliers."""
    tape = x.tape
    quantized = [tape.hold("input scales", x.shape[:-1], "fp32"), tape.hold("quantized input", x.shape, "int8")]
    with keep_alive(tape.hold("input magnitudes", x.shape, "fp16")):
        tape.hold("input outliers", x.shape, "bool")
        return quantized


FORMAT = WeightFormat(store=_store, dequantize=_dequantize, linear=_linear, bias_follows_input=True)
