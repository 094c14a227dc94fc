"""Gathers the strides of a kernel's views in one array, which saves a buffer for each view but one.

A launch does it, since MLX tells an array's strides to nothing but a kernel.
"""

from collections.abc import Iterable

from .plan import LANES, Array, Kernel, Step
from .shader import STRIDES

_GATHER = Kernel("strides.metal", "gather_strides")


def with_gathering(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The steps, and before each that reads gathered strides, the one that writes them."""
    return tuple(x for step in steps for x in ((_gathering(step), step) if step.shader.gathers_strides else (step,)))


def _gathering(step: Step) -> Step:
    inputs = {member.name: x for member, x in zip(step.shader.inputs, step.inputs, strict=True) if isinstance(x, Array)}
    views = {member.name: inputs[member.name] for member in step.shader.views}
    calls = "".join(f"  copy_strides(args, {number}, args.{name});\n" for number, name in enumerate(views))
    return _GATHER.step(
        constants={},
        views=views,
        outputs={"gathered": inputs[STRIDES]},
        scalars={},
        groups=(1, 1, 1),
        threads=LANES,
        appendix=f"UA_INLINE void copy_all_strides(const thread Arguments& args) {{\n{calls}}}",
    )
