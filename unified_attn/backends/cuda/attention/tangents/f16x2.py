"""The passes before float32's kernels on wgmma (`cuda/attention/tangents/f16x2_rows.cuh`)."""

from ..common.arguments import F16X2_INPUTS
from ..passes.to_f16x2 import add_head_notes, add_pass, new_f16x2_array
from .builder import TangentBuilder


def add_conversions(builder: TangentBuilder) -> None:
    """One for the operands and one for their tangents. A head falls back if f16x2 cannot hold any one of them."""
    arrays = {name: new_f16x2_array(builder, name) for name in ("q", "k", "v", *["dout"] * builder.problem.backward)}
    add_head_notes(builder)
    add_pass(builder, F16X2_INPUTS(**arrays), notes_channels=True)

    if moving := [name for name in "qkv" if f"t{name}" in builder.tangents]:
        arrays |= {f"t{name}": new_f16x2_array(builder, name) for name in moving}
        # The pass takes three arrays, so one that has no tangent is converted again.
        sources = {name: f"t{name}" if name in moving else name for name in "qkv"}
        inputs = F16X2_INPUTS(**{name: arrays[source] for name, source in sources.items()})
        add_pass(builder, inputs, notes_channels=False, **{name: builder.params[f"t{name}"] for name in moving})

    for name, array in arrays.items():
        builder.params |= {f"{name}_parts": array["parts"].address, f"{name}_notes": array["descales"].address}
