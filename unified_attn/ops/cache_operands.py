"""The operands of paged and quantized keys and values."""

import math

from ..dtypes import accumulator, is_integer
from ..problems import GROUP_SIZES, MAX_POSITION, Shape
from .heads import Heads
from .operands import Operands, per_batch, reshaper
from .quantized import shape_of

_SCALES = ("k_scales", "k_biases", "v_scales", "v_biases")


def read_data(operands: Operands, name: str, format: str) -> Shape:
    """Of a quantized k or v. Returns the shape of its values."""
    spec = operands.stored(name, f"{name}.data")
    scales, biases = (operands.shape(x) if operands.has(x) else None for x in (f"{name}_scales", f"{name}_biases"))
    shape, library = shape_of(name, format, spec.shape, spec.dtype, scales, biases), operands.library
    if spec.dtype == "float8_e4m3fn":
        operands.then(name, lambda x: library.view(x, "uint8"))
    return shape


def stored_as(operands: Operands, name: str, values: Heads) -> Heads:
    """The axes of an array that has some elements for each head and token of `values`."""
    width = operands.shape(name)[-1]
    return values._replace(dim=width // values.heads if values.form == "packed" else width)


def read_scales(operands: Operands, format: str, k: Heads, v: Heads, dtype: str) -> None:
    library = operands.library
    found = {name: operands.numbers(name) for name in _SCALES if operands.has(name)}
    kept = dtype if all(spec.dtype == dtype for spec, _ in found.values()) else accumulator(dtype)
    for name, (spec, on_host) in found.items():
        values = k if name[0] == "k" else v
        operands.convert(name, spec, on_host, kept)
        if format == "fp8":
            _read_broadcast(operands, name, spec.shape, values)
            continue
        groups = stored_as(operands, name, values)
        if groups.shape != spec.shape or values.dim not in [groups.dim * size for size in GROUP_SIZES]:
            raise ValueError(f"the groups of {name[0]} must each lie within one head, of head dim {values.dim}")
        operands.then(name, groups.view(library))


def _read_broadcast(operands: Operands, name: str, shape: Shape, values: Heads) -> None:
    """To `[N|1, Hkv|1, T|1, 1]`."""
    library, padded = operands.library, (1,) * (len(values.shape) - len(shape)) + shape
    if values.form == "packed":
        scales = Heads("packed", padded[:-2], 1, padded[-2], 1)
    else:
        scales = Heads.of(name, padded, "bthd" if values.form == "bthd" else "bhtd")
    operands.then(name, reshaper(library, shape, padded))
    if scales.batch != 1 and scales.lead != values.lead:  # broadcast along only some of the batch axes
        scales = scales._replace(lead=values.lead)
        operands.then(name, lambda x: library.broadcast_to(x, scales.shape))
    operands.then(name, scales.view(library))


def read_block_table(operands: Operands, lead: Shape, pages: Heads) -> int:
    """Returns the number of keys that a row of it stands for. No value is checked: unused ones may be anything."""
    library = operands.library
    spec, on_host = operands.small("block_table")
    if not is_integer(spec.dtype) and 0 not in spec.shape:
        raise TypeError(f"block_table must hold integers, got dtype {spec.dtype}")
    if not spec.shape or spec.shape not in per_batch(lead, spec.shape[-1]):
        raise ValueError(f"block_table must have a row for each of {math.prod(lead)} sequences, got shape {spec.shape}")
    keys = spec.shape[-1] * pages.tokens
    if keys > MAX_POSITION:
        raise ValueError(f"a row of block_table must stand for at most {MAX_POSITION} keys, got {keys}")
    if spec.dtype != "int32":  # a wider value must not wrap around into range
        if on_host:
            operands.then("block_table", lambda x: x.astype("int64").clip(0, 2**31 - 1))
        else:
            operands.then("block_table", lambda x: library.clip(library.astype(x, "int64"), 0, 2**31 - 1))
    operands.convert("block_table", spec, on_host, "int32")
    operands.then("block_table", reshaper(library, spec.shape, (math.prod(lead), spec.shape[-1])), library.dense)
    return keys
