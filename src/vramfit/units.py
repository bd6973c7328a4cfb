"""Sizes in bytes, and the names and widths of element types."""

KIB = 2**10
MIB = 2**20
GIB = 2**30

TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
ITEM_BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "bf16": 2,
    "fp16": 2,
    "fp32": 4,
    "int32": 4,
    "int64": 8,
    "fp64": 8,
}


def format_bytes(size: float) -> str:
    for unit, name in ((2**40, "TiB"), (GIB, "GiB")):
        if abs(size) >= unit:
            return f"{size / unit:,.2f} {name}"
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
