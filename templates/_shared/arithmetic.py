"""The functions that heuristics and launch code may call."""

ITEMSIZES = {
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "complex64": 8,
}


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def bit_length(n: int) -> int:
    return n.bit_length()


def itemsize(dtype: object) -> int:
    """The bytes of one element, given a dtype's name or Triton's dtype."""
    if isinstance(dtype, str):
        return ITEMSIZES[dtype]
    return int(dtype.primitive_bitwidth) // 8  # type: ignore[attr-defined]
