"""Attention as a benchmark's case."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import unified_attn as ua

from ...dtypes import itemsize
from ...integers import ceil_div
from ..accuracy import on_host, relative_error
from . import peers
from .contest import BACKWARD, BOTH, FORWARD, OURS, Contest, Entry
from .machines import Machine
from .probes import PROBED_ROWS, only_in_rows
from .workload import HOLES, Workload

_COMPARED_KEYS = 512


@dataclass(frozen=True)
class Attention(Workload):
    directions: tuple[str, ...] = (FORWARD, BACKWARD)
    variants: tuple[tuple[str, Any], ...] = ()  # an option and its value, for each further contender of ours
    cuda_peers: tuple[str, ...] = (peers.CUDNN, peers.FLASH, peers.EFFICIENT)
    with_peers: bool = True
    memory_bound: bool = False

    def array(self, machine: Machine, name: str) -> Any:
        """q, k, v or dout, as [B, H, T, D]."""
        heads, tokens = (self.kv_heads, self.kv_len) if name in ("k", "v") else (self.heads, self.q_len)
        if self.layout == "bhtd":
            return machine.normal((self.batch, heads, tokens, self.dim), self.dtype)
        return machine.normal((self.batch, tokens, heads, self.dim), self.dtype).swapaxes(1, 2)

    def contests(self, machine: Machine) -> Iterator[Contest]:
        inputs = _Inputs(self, machine)
        lazy = machine.library.name == "mlx"  # its backward pass cannot be had without the forward
        for direction in dict.fromkeys(BOTH if lazy and name == BACKWARD else name for name in self.directions):
            read = 2 * self.batch * (self.heads * self.q_len + self.kv_heads * self.kv_len) * self.dim
            yield Contest(
                direction,
                inputs.entries(direction),
                () if direction == FORWARD else (inputs.dout,),
                functools.partial(inputs.error, direction),
                functools.partial(inputs.kernel, direction),
                self.flops() * {FORWARD: 1, BACKWARD: 2.5, BOTH: 3.5}[direction],
                read * itemsize(self.dtype) if self.memory_bound else 0,
            )


class _Inputs:
    def __init__(self, case: Attention, machine: Machine) -> None:
        self.case, self.machine = case, machine
        *self.qkv, self.dout = (case.array(machine, name) for name in ("q", "k", "v", "dout"))
        self.options: dict[str, Any] = {"causal": case.causal}
        if case.padded or case.holes:
            keys, library = np.arange(case.kv_len), machine.library
            if case.holes:
                mask = HOLES[case.holes](np.arange(case.q_len)[:, None], keys)
            else:
                mask = keys < case.key_counts().reshape(-1, 1, 1, 1)
            if case.additive:
                bias = np.where(mask, np.float32(0), np.float32(-np.inf))
                self.options["bias"] = library.astype(library.from_numpy(bias), case.dtype)
            else:
                self.options["mask"] = library.from_numpy(mask)
        if case.bias:
            self.options["bias"] = machine.normal((1, case.heads, case.q_len, case.kv_len), case.dtype)
        if case.dropout:
            self.options |= {"dropout": case.dropout, "seed": 1}
        if case.window:
            self.options["window"] = (case.window - 1, 0)
        sums = np.array([0, *itertools.accumulate(case.lengths)], np.int32)
        self.packing = [machine.library.from_numpy(sums)] * 2 if case.lengths else []

        # The oracle gets a few rows, spread over the sequence, of the last KV head of the last sequences.
        # It numbers rows, heads and sequences from 0, so with dropout it gets the first of each.
        step, group = max(case.q_len // PROBED_ROWS, 1), case.heads // case.kv_heads
        self.rows: slice
        self.rows, sequences, heads, kv_heads = (
            np.s_[:PROBED_ROWS, :1, :group, :1]
            if case.dropout
            else np.s_[(case.q_len - 1) % step :: step, -max(_COMPARED_KEYS // case.kv_len, 1) :, -group:, -1:]
        )
        self.q_part, self.kv_part = (sequences, heads, self.rows), (sequences, kv_heads)

    def _call(self, op: str, *arrays: Any, **options: Any) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        """Our op with its arguments, in the packed form if the case is packed. Indexing would cost autograd a copy."""
        if self.packing:
            op, arrays = f"varlen_{op}", tuple(x.squeeze(0).swapaxes(0, 1) if x.ndim == 4 else x for x in arrays)
        return getattr(ua, op), [*arrays, *self.packing], {**self.options, **options, "backend": self.machine.backend}

    def _run(self, op: str, *arrays: Any, **options: Any) -> Any:
        function, args, options = self._call(op, *arrays, **options)
        results = function(*args, **options)
        if not self.packing:
            return results

        def unpacked(x: Any) -> Any:
            return x.swapaxes(0, 1)[None] if getattr(x, "ndim", 0) == 3 else x

        return tuple(map(unpacked, results)) if isinstance(results, tuple) else unpacked(results)

    def kernel(self, direction: str) -> str:
        op, arrays = "attention", self.qkv
        if direction != FORWARD:
            op, arrays = "attention_backward", [self.dout, *self.qkv, *self._run(op, *self.qkv, return_lse=True)]
        function, args, options = self._call(op, *arrays)
        return ua.plan(function, *args, **options).kernel

    def _ours(self, direction: str, options: dict[str, Any]) -> Callable[..., Any]:
        forward = functools.partial(self._run, "attention", **options)
        if direction == FORWARD:
            function, args, keywords = self._call("attention", *self.qkv, **options)
            return (
                functools.partial(forward, *self.qkv)
                if self.packing
                else functools.partial(function, *args, **keywords)
            )
        if by_autograd := self.machine.gradients(forward, self.qkv, direction == BOTH):
            return by_autograd
        kept = None if direction == BOTH else forward(*self.qkv, return_lse=True)
        return lambda dout: self._run(
            "attention_backward", dout, *self.qkv, *(kept or forward(*self.qkv, return_lse=True)), **options
        )

    def _peer(self, direction: str, make: peers.AttentionPeer) -> Callable[..., Any]:
        forward = make(self.case, self.options, self.machine)
        if direction == FORWARD:
            return functools.partial(forward, *self.qkv)
        if by_autograd := self.machine.gradients(forward, self.qkv, direction == BOTH):
            return by_autograd
        raise NotImplementedError(f"{self.machine.library.name} has no autograd")

    def entries(self, direction: str) -> dict[str, Entry]:
        ours: dict[str, dict[str, Any]] = {OURS: {}}
        ours |= {
            f"{OURS}, {name}={value}": {name: value}
            for name, value in self.case.variants
            if (name, direction) != ("deterministic", FORWARD)
        }
        others = peers.for_attention(self.case.cuda_peers, self.machine) if self.case.with_peers else {}
        if direction == FORWARD:
            others.pop(peers.FLASH_3_REPEATABLE, None)
        entries: dict[str, Entry] = {name: functools.partial(self._ours, direction, x) for name, x in ours.items()}
        return entries | {name: functools.partial(self._peer, direction, make) for name, make in others.items()}

    @functools.cached_property
    def _expected(self) -> list[Any]:
        """The oracle's out, and its dq, dk and dv for a dout that is zero but for the probed rows."""
        case, (q, k, v) = self.case, self.qkv
        arrays = [on_host(x) for x in (q[self.q_part], k[self.kv_part], v[self.kv_part])]
        queries, keys = np.arange(case.q_len)[self.rows, None], np.arange(case.kv_len)
        mask = keys < case.key_counts()[self.kv_part[0]].reshape(-1, 1, 1, 1)
        if case.causal:
            mask = mask & case.visible(queries, keys)
        if case.holes:
            mask = mask & HOLES[case.holes](queries, keys)
        if case.lengths:
            sequence = np.repeat(np.arange(len(case.lengths)), case.lengths)
            mask = mask & (sequence[queries] == sequence[keys])
        options = {name: self.options[name] for name in ("dropout", "seed") if case.dropout} | {"mask": mask}
        if case.bias:
            options["bias"] = on_host(self.options["bias"][:, self.q_part[1], self.rows])
        out, lse = ua.oracle.attention(*arrays, return_lse=True, **options)
        if case.directions == (FORWARD,):
            return [out]
        q, k, v = arrays
        return [out, *ua.oracle.attention_backward(on_host(self.dout[self.q_part]), q, k, v, out, lse, **options)[:3]]

    def error(self, direction: str, name: str, call: Callable[..., Any]) -> float | None:
        library, case = self.machine.library, self.case
        if direction == FORWARD:
            results, expected = [call()[self.q_part]], self._expected[:1]
        else:
            dq, *dkv = call(only_in_rows(library, self.dout, self.rows, case.q_len))[:3]
            keys = np.s_[:, :, :: ceil_div(case.kv_len, _COMPARED_KEYS)]
            results = [dq[self.q_part], *(x[self.kv_part][keys] for x in dkv)]
            expected = [self._expected[1], *(x[keys] for x in self._expected[2:])]
        # A peer drops other weights than the oracle does.
        return None if case.dropout and not name.startswith(OURS) else relative_error(results, expected)
