"""Attention's tangent and second derivative as a benchmark's case, beside the passes that they are measured in."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import unified_attn as ua

from ... import bindings
from ...ops.attention import describe_attention
from ...ops.attention_op import ATTENTION_TANGENT, BACKWARD_TANGENT, tangent_call
from ...oracle import _Attention
from ...oracle_tangents import Tangents
from ..accuracy import on_host, relative_error
from .contest import BOTH, FORWARD, OURS, Contest, Entry
from .machines import Machine
from .probes import only_in_rows, probed_rows

TANGENT, SECOND = "output and tangent", "second derivative"
DENSE = "dense formula"


@dataclass(frozen=True)
class Derivatives:
    batch: int
    heads: int
    tokens: int
    dim: int
    dtype: str = "bfloat16"
    directions: tuple[str, ...] = (FORWARD, TANGENT, BOTH, SECOND)
    with_peers: bool = True

    def __str__(self) -> str:
        return f"derivatives B{self.batch} H{self.heads} T{self.tokens} D{self.dim} {self.dtype}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        inputs = _Inputs(self, machine)
        ours = functools.partial(ua.attention, backend=machine.backend)
        for direction in self.directions:
            entries: dict[str, Entry] = {OURS: functools.partial(inputs.call, direction, ours)}
            if self.with_peers and direction in (TANGENT, SECOND) and machine.library.name == "torch":
                entries[DENSE] = functools.partial(inputs.call, direction, _dense)
            yield Contest(
                direction,
                entries,
                (inputs.dout,),
                functools.partial(inputs.error, direction),
                functools.partial(inputs.kernel, direction),
                tolerances=2 if direction in (TANGENT, SECOND) else 1,
            )


def _dense(q: Any, k: Any, v: Any) -> Any:
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v


class _Inputs:
    def __init__(self, case: Derivatives, machine: Machine) -> None:
        self.case, self.machine = case, machine
        arrays = [machine.normal((case.batch, case.heads, case.tokens, case.dim), case.dtype) for _ in range(7)]
        self.qkv, self.tangents, self.dout = arrays[:3], arrays[3:6], arrays[6]
        self.rows = probed_rows(case.tokens)

    def call(self, direction: str, attend: Callable[..., Any]) -> Callable[[Any], Sequence[Any]]:
        """From `dout`, which the first two directions do not read."""
        xp, name, qkv, tangents = self.machine.xp, self.machine.library.name, self.qkv, self.tangents
        if direction == FORWARD:
            return lambda _: [attend(*qkv)]
        if name not in ("torch", "mlx"):
            raise ua.UnsupportedError("it needs PyTorch or MLX")
        if direction == TANGENT and name == "torch":
            return lambda _: xp.func.jvp(attend, tuple(qkv), tuple(tangents))
        if direction == TANGENT:
            return lambda _: [x[0] for x in xp.jvp(attend, qkv, tangents)]
        if name == "mlx":

            def gradients(dout: Any, *arrays: Any) -> Any:
                return xp.vjp(attend, list(arrays), [dout])[1]

            if direction == BOTH:
                return lambda dout: gradients(dout, *qkv)
            return lambda dout: xp.vjp(functools.partial(gradients, dout), qkv, tangents)[1]
        leaves = [x.detach().requires_grad_() for x in qkv]

        def by_autograd(dout: Any) -> Any:
            first = xp.autograd.grad(attend(*leaves), leaves, dout, create_graph=direction == SECOND)
            return xp.autograd.grad(first, leaves, tangents) if direction == SECOND else first

        return by_autograd

    def kernel(self, direction: str) -> str:
        """Of the last pass that the direction takes."""
        backend = self.machine.backend
        if direction == FORWARD:
            return ua.plan(ua.attention, *self.qkv, backend=backend).kernel
        if direction == BOTH:
            results = ua.attention(*self.qkv, return_lse=True, backend=backend)
            return ua.plan(ua.attention_backward, self.dout, *self.qkv, *results, backend=backend).kernel
        op, dout = (ATTENTION_TANGENT, None) if direction == TANGENT else (BACKWARD_TANGENT, self.dout)
        _, operands, options, _, _ = describe_attention(*self.qkv)
        call = tangent_call(operands, options, dict(enumerate(self.tangents)), dout)
        return bindings.prepare(op, *call, backend).launch.kernel

    def error(self, direction: str, name: str, call: Callable[..., Any]) -> float:
        """Of the last head: in the probed rows, and for a dout that is zero in all others."""
        rows = self.rows
        results = call(only_in_rows(self.machine.library, self.dout, rows, self.case.tokens))
        found = [on_host(x[-1, -1:]) for x in results]
        q, k, v, tq, tk, tv, dout = (on_host(x[-1, -1:]) for x in (*self.qkv, *self.tangents, self.dout))
        attention = _Attention(q[:, rows], k)
        moved = Tangents(attention, v, tq[:, rows], tk, tv)
        if direction in (FORWARD, TANGENT):
            return relative_error([x[:, rows] for x in found], [attention.output(v), moved.tout][: len(found)])
        expected: Sequence[Any] = attention.gradients(dout[:, rows], v, None)[:3]
        if direction == SECOND:
            expected = tuple(map(moved.of_gradients(dout[:, rows]).get, ("tdq", "tdk", "tdv")))
        return relative_error([found[0][:, rows], *found[1:]], expected)
